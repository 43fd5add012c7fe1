import json

import pytest
from certificates import issue_certificate
from cluster import API_TOKEN, TOOLS_DIRECTORY, run_api_server
from program import wait_until

from manual import inputs


def prepare(session):
    if not TOOLS_DIRECTORY.exists():
        pytest.skip("`make test` installs the deployment tools")
    directory = session.directory
    inputs.link_repository_paths(directory, "deploy")
    address = session.enter_context(run_api_server(directory))
    cluster = {"server": f"https://{address}", "certificate-authority": str(directory / "api.crt")}
    configuration = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": API_TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").write_text(json.dumps(configuration))
    issue_certificate(directory, "slideaug")
    session.run_shell(
        f"export PATH={TOOLS_DIRECTORY}:$PATH KUBECONFIG=$PWD/kubeconfig\n"
        "mv slideaug.crt cert.pem; mv slideaug.key key.pem; echo 0123456789abcdef >token"
    )
    wait_until(lambda: session.run_shell("kubectl get namespace default -o name || true"), 120)


def check(session):
    deployments = json.loads(session.run_shell("kubectl get deployments -o json"))["items"]
    [container] = deployments[0]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "slideaug:cpu"
    secret_names = session.run_shell("kubectl get secrets -o name").split()
    assert {"secret/slideaug-tls", "secret/slideaug-token"} <= set(secret_names)

"""The chart, the dashboard and the alerts, tested with real Helm, Kubernetes and Prometheus."""

import json
import os
import re
import shutil
import ssl
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from certificates import issue_certificate
from cluster import API_TOKEN, TOOLS_DIRECTORY, run_api_server
from program import (
    PROGRAM,
    REPOSITORY_ROOT,
    Process,
    Server,
    reserve_address,
    run_expecting_failure,
    run_program,
    run_tool,
    run_unchecked,
    wait_until,
)

yaml = pytest.importorskip("yaml")

HELM = TOOLS_DIRECTORY / "helm"
CHART_DIRECTORY = REPOSITORY_ROOT / "deploy/slideaug"
SECURE_VALUES = "image=slideaug:cpu,tls.secret=tls,tokenSecret=token"
ALL_FEATURE_VALUES = (
    f"{SECURE_VALUES},tls.clientCertificates=true,autoscaling.enabled=true,monitoring.enabled=true,"
    "monitoring.labels.release=x,models.persistentVolumeClaim.claimName=m,"
    "data.persistentVolumeClaim.claimName=d"
)

pytestmark = pytest.mark.skipif(
    not TOOLS_DIRECTORY.exists(), reason="`make test` installs the deployment tools"
)


def send_http_request(url, body=None, headers=(), ssl_context=None):
    """Returns the status code and the body. The code is 0 if the connection fails."""
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=ssl_context)
    )
    try:
        with opener.open(urllib.request.Request(url, body, dict(headers)), timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def render_chart(values):
    """Maps each resource kind to its manifest."""
    text = run_tool(HELM, "template", "lab", CHART_DIRECTORY, "--set", values)
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text)}


def get_pod_spec(manifests):
    return manifests["Deployment"]["spec"]["template"]["spec"]


def test_chart_passes_lint_and_requires_tls_and_credentials():
    run_tool(HELM, "lint", "--strict", CHART_DIRECTORY, "--set", ALL_FEATURE_VALUES)
    for values in ("image=i", "image=i,tls.secret=tls", "image=i,tokenSecret=token"):
        run_expecting_failure("template", "lab", CHART_DIRECTORY, "--set", values, program=HELM)
    [container] = get_pod_spec(render_chart(f"{SECURE_VALUES},gpus=2"))["containers"]
    assert container["resources"]["limits"] == {"memory": "8Gi", "nvidia.com/gpu": 2}
    assert "--device=cuda:0,cuda:1" in container["args"]
    assert "--insecure" not in container["args"]


@pytest.fixture
def post_manifest(tmp_path):
    """A function that posts a manifest to a real API server, and returns the code and the body."""
    headers = {"Authorization": f"Bearer {API_TOKEN}", "Content-Type": "application/json"}

    def send_manifest(manifest, is_namespaced=True, is_dry_run=False):
        resource = manifest["kind"].lower().replace("policy", "policie") + "s"
        group = ("apis/" if "/" in manifest["apiVersion"] else "api/") + manifest["apiVersion"]
        namespace = "namespaces/lab/" if is_namespaced else ""
        query = "fieldValidation=Strict" + ("&dryRun=All" if is_dry_run else "")
        url = f"https://{api_address}/{group}/{namespace}{resource}?{query}"
        return send_http_request(url, json.dumps(manifest).encode(), headers, ssl_context)

    with run_api_server(tmp_path) as api_address:
        ssl_context = ssl.create_default_context(cafile=tmp_path / "api.crt")
        metadata = {"name": "lab", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        wait_until(lambda: send_manifest(namespace, is_namespaced=False)[0] == 201, 120)
        yield send_manifest


def create_schemaless_definition(kind):
    """Defines a Prometheus Operator resource of which the API server validates only metadata."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def test_api_server_accepts_chart(post_manifest):
    for kind in ("ServiceMonitor", "PrometheusRule"):
        assert post_manifest(create_schemaless_definition(kind), is_namespaced=False)[0] == 201
    for values, expected_count in ((ALL_FEATURE_VALUES, 8), ("image=i,insecure=true,gpus=0", 4)):
        manifests = render_chart(values)
        assert len(manifests) == expected_count
        pod_spec = get_pod_spec(manifests)
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": pod_spec}
        for manifest in [*manifests.values(), pod]:
            wait_until(lambda manifest=manifest: post_manifest(manifest, is_dry_run=True)[0] != 404)
            status_code, body = post_manifest(manifest, is_dry_run=True)
            assert status_code == 201, body
    # A misspelled field shows that validation is strict.
    pod_spec["containers"][0]["livenessProbe"]["grpc"]["prot"] = 1
    assert post_manifest(pod)[0] == 400


def test_server_runs_with_chart_arguments(models_directory, tmp_path):
    """Uses a read-only root and a private network, so the chart's paths and ports are available."""
    [container] = get_pod_spec(render_chart(f"{ALL_FEATURE_VALUES},gpus=0"))["containers"]
    issue_certificate(tmp_path, "ca")
    issue_certificate(tmp_path, "tls", "ca")
    (tmp_path / "token").write_text("0123456789abcdef")
    sandbox_flags = ["--unshare-all", "--die-with-parent", "--uid", 10001]
    sandbox_flags += ["--proc", "/proc", "--dev", "/dev"]
    for mount in container["volumeMounts"]:
        source_directory = models_directory if mount["name"] in ("models", "data") else tmp_path
        bind_flag = "--ro-bind" if mount.get("readOnly") else "--bind"
        sandbox_flags += [bind_flag, source_directory, mount["mountPath"]]
    # These come last, because a volume at /tmp would hide a repository below /tmp.
    system_directories = ("/usr", "/lib", "/lib64", "/bin", "/etc", "/sys")
    for path in (*system_directories, REPOSITORY_ROOT, PROGRAM.parents[1]):
        sandbox_flags += ["--ro-bind-try", path, path]
    bwrap = TOOLS_DIRECTORY / "bwrap"
    if run_unchecked(*sandbox_flags, "true", program=bwrap).returncode:
        pytest.skip("user namespaces are unavailable")
    script = """"$0" "$@" &
        "$0" augment bag.npy --remote --out /home/slideaug/out.npy --server 127.0.0.1:50051 \
          --tls-name tls --tls-ca /tls/ca.crt --tls-cert /tls/tls.crt --tls-key /tls/tls.key \
          --token-file /token/token
    """
    for probe_name in ("startupProbe", "readinessProbe", "livenessProbe"):
        probe = container[probe_name]["grpc"]
        request = json.dumps({"service": probe.get("service", "")})
        method = "grpc.health.v1.Health/Check"
        script += f"grpcurl -plaintext -d '{request}' 127.0.0.1:{probe['port']} {method}\n"
    command = ("sh", "-ec", script + "kill $!; wait $!", PROGRAM, *container["args"])
    stdout = run_tool(bwrap, *sandbox_flags, "--remount-ro", "/", *command, timeout_seconds=120)
    assert "augmented 3000 of 3000 rows" in stdout
    assert stdout.count('"SERVING"') == 3


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_alerts_fire_on_expected_conditions():
    run_tool("promtool", "test", "rules", REPOSITORY_ROOT / "tests/alerts.yaml")


def test_compose_files_use_loopback_and_existing_paths(tmp_path):
    docker_directory = REPOSITORY_ROOT / "docker"
    flags = ("-f", docker_directory / "compose.yaml", "-f", docker_directory / "compose.cuda.yaml")
    variables = {"MODELS": str(tmp_path), "SLIDEAUG_TOKEN": "t", "GRAFANA_PASSWORD": "p"}
    text = run_tool(
        TOOLS_DIRECTORY / "docker-compose", *flags, "config", env=os.environ | variables
    )
    for service in yaml.safe_load(text)["services"].values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service["ports"])
        bind_mounts = [volume for volume in service["volumes"] if volume["type"] == "bind"]
        assert all(Path(mount["source"]).exists() for mount in bind_mounts)


def test_every_dashboard_query_returns_data(models_directory, tmp_path):
    config = yaml.safe_load((REPOSITORY_ROOT / "docker/prometheus.yaml").read_text())
    panels = json.loads((CHART_DIRECTORY / "files/dashboard.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m")
        for panel in panels
        for target in panel["targets"]
    ]
    # tests/alerts.yaml uses synthetic series, so the alerts' metric names are checked here.
    alert_rules = (CHART_DIRECTORY / "files/alerts.yaml").read_text()
    queries += set(re.findall(r"slideaug_\w+", alert_rules))
    prometheus_address = reserve_address()
    prometheus_flags = (
        f"--config.file={tmp_path}/config.yaml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={prometheus_address}",
    )

    def has_data(query):
        url = f"http://{prometheus_address}/api/v1/query?query={urllib.parse.quote(query)}"
        status_code, body = send_http_request(url)
        return status_code == 200 and any(
            series["value"][1] != "NaN" for series in json.loads(body)["data"]["result"]
        )

    def send_requests_and_check_queries():
        command = ("bench", "--server", server.address, "--model")
        flags = ("--seconds", 0.2, "--rounds", 1)
        run_program(*command, "bags", *flags)
        run_program(*command, "tiles", *flags, "--tiles", 1, "--content-size", 128)
        run_expecting_failure(*command, "bags", "--strength", 2)
        return all(map(has_data, queries))

    with Server(models_directory) as server:
        config["global"]["scrape_interval"] = "1s"
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [server.metrics_address]
        (tmp_path / "alerts.yaml").write_text(alert_rules)
        (tmp_path / "config.yaml").write_text(yaml.dump(config))
        with Process(*prometheus_flags, program=TOOLS_DIRECTORY / "prometheus"):
            wait_until(lambda: has_data("slideaug_ready"))
            wait_until(send_requests_and_check_queries)
            assert not has_data("slideaug_no_such_metric")

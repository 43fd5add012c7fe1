"""A real Kubernetes API server on loopback. It has no nodes, so it runs no pods."""

from contextlib import contextmanager

from certificates import issue_certificate
from program import REPOSITORY_ROOT, Process, reserve_address

TOOLS_DIRECTORY = REPOSITORY_ROOT / ".env/ops/bin"
API_TOKEN = "secret"


@contextmanager
def run_api_server(directory):
    """Yields the address before the server is ready. Its certificate is api.crt in `directory`."""
    issue_certificate(directory, "api")
    key_path = directory / "api.key"
    etcd_address, peer_address, api_address = (reserve_address() for _ in range(3))
    (directory / "tokens").write_text(f"{API_TOKEN},test,test,system:masters")
    etcd_flags = (
        f"--data-dir={directory}/etcd",
        f"--listen-client-urls=http://{etcd_address}",
        f"--advertise-client-urls=http://{etcd_address}",
        f"--listen-peer-urls=http://{peer_address}",
    )
    api_server_flags = (
        f"--etcd-servers=http://{etcd_address}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={api_address.split(':')[1]}",
        f"--tls-cert-file={directory}/api.crt",
        f"--tls-private-key-file={key_path}",
        f"--token-auth-file={directory}/tokens",
        f"--service-account-key-file={key_path}",
        f"--service-account-signing-key-file={key_path}",
        "--service-account-issuer=test",
        "--service-cluster-ip-range=192.0.2.0/24",
        "--disable-admission-plugins=ServiceAccount",
    )
    with (
        Process(*etcd_flags, program=TOOLS_DIRECTORY / "etcd"),
        Process(*api_server_flags, program=TOOLS_DIRECTORY / "kube-apiserver"),
    ):
        yield api_address

"""TLS, tokens and client certificates, on a real server process."""

import json
import os
import shutil

import pytest
from certificates import issue_certificate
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

TOKEN = "0123456789abcdef"


@pytest.fixture
def ca_flags(tmp_path):
    """Issues the authorities `ca` and `untrusted` in tmp_path. The flags trust only `ca`."""
    issue_certificate(tmp_path, "ca")
    issue_certificate(tmp_path, "untrusted")
    return "--tls-ca", tmp_path / "ca.crt"


@pytest.fixture
def token_flags(tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    return "--token-file", tmp_path / "token"


def test_token_requires_tls_and_trusted_server(models_directory, tmp_path, ca_flags, token_flags):
    tls_flags = issue_certificate(tmp_path, "server", "ca")
    with Server(models_directory, *tls_flags, *token_flags) as server:
        file_flags = (models_directory / "bag.npy", "--out", tmp_path / "out.npy")
        command = ("augment", *file_flags, "--server", server.address)
        run_program(*command, *ca_flags, *token_flags)
        run_program(*command, *ca_flags, *token_flags, "--tls-name", "server")
        assert "requires a token" in run_expecting_failure(*command, *ca_flags)
        # Verification errors are not retried, so they arrive before the 60 s of --retry-for.
        for flags, expected_error in (
            (("--tls-ca", tmp_path / "untrusted.crt"), "certificate"),
            ((*ca_flags, "--tls-name", "other-host"), "name"),
        ):
            message = run_expecting_failure(*command, *token_flags, *flags, timeout_seconds=30)
            assert expected_error in message.lower()
        assert "no response" in run_expecting_failure(*command, *token_flags, "--retry-for", 0)

        if shutil.which("grpcurl"):
            header = {"elementType": "ELEMENT_TYPE_FLOAT32", "width": 24, "rows": 1, "strength": 0}
            row_base64 = "AQID" * 32
            requests = json.dumps({"header": header}) + json.dumps({"rows": row_base64})
            flags = ("-cacert", ca_flags[1], "-H", f"authorization: Bearer {TOKEN}", "-d", requests)
            method = "slideaug.v1.Augmentation/AugmentBag"
            assert row_base64 in run_tool("grpcurl", *flags, server.address, method)


def test_client_certificate_authenticates_caller(models_directory, tmp_path, ca_flags):
    tls_flags = (*issue_certificate(tmp_path, "server", "ca"), "--tls-client-ca", ca_flags[1])
    with Server(models_directory, *tls_flags, "--data-root", models_directory) as server:
        server_flags = ("--server", server.address, *ca_flags, "--retry-for", 0)
        command = ("augment", "bag.npy", "--remote", "--out", tmp_path / "out.npy", *server_flags)
        run_expecting_failure(*command)
        run_expecting_failure(*command, *issue_certificate(tmp_path, "client", "untrusted"))
        assert not (tmp_path / "out.npy").exists()
        run_program(*command, *issue_certificate(tmp_path, "trainer", "ca"))


def test_renewed_certificate_is_reloaded_without_restart(models_directory, tmp_path, ca_flags):
    with Server(models_directory, *issue_certificate(tmp_path, "server", "untrusted")) as server:
        command = ("inspect", "--server", server.address, *ca_flags, "--retry-for", 0)
        run_expecting_failure(*command)
        issue_certificate(tmp_path, "server", "ca")
        wait_until(lambda: run_unchecked(*command).returncode == 0)


@pytest.mark.usefixtures("ca_flags")
def test_unsafe_or_invalid_settings_are_rejected(tmp_path, token_flags):
    def get_startup_error(*flags):
        return run_expecting_failure("serve", "--models", tmp_path, *flags)

    tls_flags = issue_certificate(tmp_path, "server", "ca")
    secure_flags = (*tls_flags, *token_flags)
    # If validation wrongly passes, this invalid model stops the server before it listens.
    (tmp_path / "invalid.safetensors").touch()
    for flags in ((), tls_flags, token_flags, ("--public-monitoring",)):
        assert "is reachable from other hosts" in get_startup_error("--listen", "0.0.0.0:0", *flags)
    assert "invalid.safetensors" in get_startup_error("--listen", "0.0.0.0:0", *secure_flags)
    for flag in ("--metrics", "--health"):
        assert "--public-monitoring" in get_startup_error(flag, "0.0.0.0:0", *secure_flags)
    message = get_startup_error(*tls_flags[:2], "--tls-key", tmp_path / "untrusted.key")
    assert "must be the unencrypted PEM private key of the certificate" in message
    message = get_startup_error(*tls_flags, "--tls-client-ca", tmp_path / "token")
    assert "does not contain a PEM certificate" in message
    assert "needs a token or client" in get_startup_error(*tls_flags, "--data-root", tmp_path)


def test_slurm_script_starts_server(models_directory, tmp_path):
    script_path, session_directory = REPOSITORY_ROOT / "docker/serve.sbatch", tmp_path / "a session"
    host, port = reserve_address().split(":")
    environment = os.environ | {"HOST": host, "PORT": port, "SLIDEAUG": str(PROGRAM)}
    with Process(models_directory, session_directory, program=script_path, env=environment) as job:
        wait_until(job.read_stdout)
        assert "bags" in run_tool("xargs", "-a", session_directory / "flags", PROGRAM, "inspect")
        assert session_directory.stat().st_mode & 0o077 == 0

"""A real server process under normal use."""

import hashlib
import json
import shutil
import signal

import numpy as np
import pytest
from program import Server, augment_rows, run_expecting_failure, run_program, run_tool

ROWS = 4 * np.random.default_rng(0).random((1000, 24), np.float32)


def test_local_and_remote_results_match_for_same_seed(models_directory, server):
    local_rows = augment_rows(ROWS, "--model", models_directory / "bags.safetensors", "--seed", 9)
    remote_rows = augment_rows(ROWS, "--server", server.address, "--model", "bags", "--seed", 9)
    assert np.linalg.norm(local_rows - remote_rows) < 0.01 * np.linalg.norm(local_rows - ROWS)


def test_inspect_reports_model_digest(models_directory, server):
    model_path = models_directory / "bags.safetensors"
    digest = hashlib.sha256(model_path.read_bytes()).hexdigest()
    assert f"digest: {digest}" in run_program("inspect", model_path)
    assert f"digest: {digest}" in run_program("inspect", "--server", server.address, "bags")
    message = run_expecting_failure("inspect", "--server", server.address, "lung")
    assert "no model named 'lung'" in message


def test_metrics_count_requests_and_sigterm_exits_cleanly(models_directory, tmp_path):
    with Server(models_directory) as server:
        augment_rows(ROWS, "--server", server.address)
        command = ("augment", models_directory / "bag.npy", "--out", tmp_path / "out.npy")
        run_expecting_failure(*command, "--server", server.address, "--strength", 2)
        run_program("inspect", "--server", server.address)
        metrics = server.scrape_metrics()
        assert metrics["slideaug_rows_total", "bags"] == len(ROWS)
        assert metrics["slideaug_requests_total", "AugmentBag", "INVALID_ARGUMENT"] == 1
        assert metrics["slideaug_compute_seconds_count", "AugmentBag"] >= 1
        assert metrics["slideaug_buffered_bytes",] == 0
        server.process.terminate()
        assert server.wait_for_exit(10) == 0


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_health_and_reflection_services_respond(server):
    def run_grpcurl(method):
        return run_tool("grpcurl", "-plaintext", server.address, method)

    assert "slideaug.v1.Augmentation" in run_grpcurl("list")
    assert json.loads(run_grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    models = json.loads(run_grpcurl("slideaug.v1.Augmentation/ListModels"))["models"]
    assert [model["name"] for model in models] == ["bags", "tiles"]


def test_suspended_or_absent_server_fails_call_without_output(models_directory, tmp_path):
    command = ("augment", models_directory / "bag.npy", "--out", tmp_path / "out.npy")
    with Server(models_directory) as server:
        server.process.send_signal(signal.SIGSTOP)
        message = run_expecting_failure(*command, "--server", server.address, "--timeout", 1)
        assert "no progress for 1s" in message
    address = f"unix:{tmp_path}/socket"
    message = run_expecting_failure(*command, "--server", address, "--retry-for", 0.1)
    assert f"no response from server {address}" in message
    assert not list(tmp_path.iterdir())


def test_truncated_model_prevents_startup(models_directory, tmp_path):
    model_bytes = (models_directory / "bags.safetensors").read_bytes()
    (tmp_path / "partial.safetensors").write_bytes(model_bytes[:-9])
    message = run_expecting_failure("serve", "--models", tmp_path, "--listen", "127.0.0.1:0")
    assert "partial.safetensors: the file is truncated" in message

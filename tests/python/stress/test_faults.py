"""Real servers under signals, restarts, memory exhaustion, device faults and invalid requests."""

import json
import os
import resource
import signal
import struct
import subprocess
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from cohorts import create_cohort, get_cohort_flags, read_report_table
from PIL import Image
from program import (
    PROGRAM,
    TRAINER,
    Process,
    Server,
    reserve_address,
    run_expecting_failure,
    run_program,
    run_trainer,
    run_unchecked,
    wait_for_address,
    wait_until,
)
from raw_client import (
    augment_chunk,
    finish_call,
    is_serving,
    open_channel,
    start_bag_call,
    start_call,
    start_repeated_bag_call,
    start_tile_call,
)
from raw_region import Region
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

# tests/faults defines the signals that trigger each fault.
FAULT_INJECTION_ENVIRONMENT = os.environ | {
    "LD_PRELOAD": str(PROGRAM.with_name("libslideaug_faults.so"))
}
TOKEN = "0123456789abcdef"
OUT_OF_MEMORY_ERROR = "out of memory; retry later"


def count_results(server):
    """Returns the number of rows and tiles that the server has returned."""
    return sum(
        value
        for (name, *_), value in server.scrape_metrics().items()
        if name in ("slideaug_rows_total", "slideaug_tiles_total")
    )


def test_sigterm_during_loading_exits_immediately(wide_models_directory, tmp_path):
    for index in range(300):
        Image.new("RGB", (300, 300), (index % 256, 0, 0)).save(tmp_path / f"{index}.png")
    flags = ("--listen", "127.0.0.1:0", "--health", "127.0.0.1:0", "--styles", tmp_path)
    with Process("serve", "--models", wide_models_directory, *flags) as server:
        health_address = wait_for_address(server, "health")
        assert is_serving(health_address, "liveness")
        assert not is_serving(health_address)
        server.process.terminate()
        assert server.wait_for_exit(10) == 0
        assert "listening" not in server.read_stdout()


@pytest.mark.sanitizer
def test_sigterm_drains_active_streams_and_cancels_stalled_streams(wide_models_directory, chunk):
    with (
        Server(wide_models_directory, "--health", "127.0.0.1:0", "--grace", 5) as server,
        Region(open_channel(server.address)) as region,
    ):
        assert is_serving(server.health_address)
        active_call = start_repeated_bag_call(open_channel(server.address), chunk, 20)
        stalled_call = start_repeated_bag_call(open_channel(server.address), chunk, 5000)
        shared_call = region.start_repeated_bag_call(chunk, 20, {"skip_distribution_check": True})
        next(active_call)
        next(shared_call)
        next(stalled_call)
        server.process.terminate()
        wait_until(lambda: not is_serving(server.health_address))
        assert is_serving(server.health_address, "liveness")
        assert finish_call(active_call) == finish_call(shared_call) == "OK"
        late_call = start_repeated_bag_call(open_channel(server.address), chunk, 1)
        assert finish_call(late_call) in ("UNAVAILABLE", "CANCELLED")
        assert server.wait_for_exit(10) == 0
        assert finish_call(stalled_call) != "OK"


@pytest.fixture(params=["bag", "grpc-bag", "tiles", "remote-bag", "remote-slide"])
def slow_command(request, tmp_path, monkeypatch):
    """A command whose inputs are in tmp_path/in, and take a server thread over a second."""
    monkeypatch.setenv("SLIDEAUG_TOKEN", TOKEN)
    rng, input_directory = np.random.default_rng(0), tmp_path / "in"
    input_directory.mkdir()
    if request.param.endswith("bag"):
        np.save(input_directory / "a.npy", rng.random((6000, 1536), np.float32))
        is_remote = request.param == "remote-bag"
        input_flags = ("a.npy", "--remote") if is_remote else (input_directory / "a.npy",)
        input_flags += ("--no-shared-memory",) * (request.param == "grpc-bag")
        return ("augment", *input_flags, "--strength", 1, "--seed", 0)
    tiles = rng.integers(256, size=(100, 256, 256, 3), dtype=np.uint8)
    if request.param == "tiles":
        for index, tile in enumerate(tiles):
            Image.fromarray(tile).save(input_directory / f"{index}.bmp")
        return ("stylize", input_directory, "--seed", 0)
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite(input_directory / "a.tiff", np.hstack(tiles), tile=(256, 256))
    return ("stylize", "a.tiff", "--remote", "--slide-mpp", 0.5, "--min-tissue", 0, "--seed", 0)


@pytest.mark.sanitizer
def test_call_resumes_after_late_start_and_restart(wide_models_directory, slow_command, tmp_path):
    address = reserve_address()
    flags = ("--data-root", tmp_path / "in", "--threads", 1)

    def run_command(output_directory):
        output_directory.mkdir()
        if slow_command[0] == "augment":
            run_program(*slow_command, "--server", address, "--out", output_directory / "a.npy")
            return np.load(output_directory / "a.npy")
        run_program(*slow_command, "--server", address, "--out", output_directory)
        return np.stack([Image.open(path) for path in sorted(output_directory.iterdir())]) / 255

    with ThreadPoolExecutor() as executor:
        interrupted_call = executor.submit(run_command, tmp_path / "interrupted")
        with Server(wide_models_directory, *flags, listen=address) as first_server:
            wait_until(lambda: count_results(first_server) > 4)
        with Server(wide_models_directory, *flags, listen=address) as second_server:
            actual, resumed_count = interrupted_call.result(), count_results(second_server)
            expected = run_command(tmp_path / "uninterrupted")
            metrics = second_server.scrape_metrics()
    np.testing.assert_allclose(actual, expected, atol=0.005)
    assert 0 < resumed_count < len(actual)
    if slow_command[0] == "augment":
        is_shared = not {"--remote", "--no-shared-memory"} & set(slow_command)
        assert (metrics["slideaug_transport_requests_total", "shared_memory"] > 0) == is_shared


def test_call_does_not_resume_with_different_model(wide_models_directory, chunk, tmp_path):
    model_path = wide_models_directory / "m.safetensors"
    weights = load_file(model_path)
    weights["gain"] = weights["gain"] / 2
    save_file(weights, tmp_path / model_path.name, safe_open(model_path, "np").metadata())
    np.save(tmp_path / "in.npy", np.tile(chunk, (100, 1)))
    address = reserve_address()
    flags = ("--out", tmp_path / "out.npy", "--server", address, "--strength", 1)
    with ThreadPoolExecutor() as executor:
        call = executor.submit(run_expecting_failure, "augment", tmp_path / "in.npy", *flags)
        with Server(wide_models_directory, listen=address) as first_server:
            wait_until(lambda: count_results(first_server) > 0)
        with Server(tmp_path, listen=address):
            assert "different models named m" in call.result()
    assert not (tmp_path / "out.npy").exists()


def test_trainer_results_are_independent_of_replica_changes(models_directory, tmp_path):
    create_cohort(tmp_path, patient_count=100)
    addresses = [reserve_address() for _ in range(3)]
    flags = ("--folds", 2, "--epochs", 40, "--patience", 40, "--threads", 1)
    flags += ("--augment", "augdiff")
    command = ("mil", *get_cohort_flags(tmp_path), *flags, "--server", ",".join(addresses))
    with (
        Server(models_directory, listen=addresses[0]) as first_server,
        Process(*command, "--out", tmp_path / "interrupted", program=TRAINER) as trainer,
        ExitStack() as stack,
    ):
        wait_until(lambda: count_results(first_server) > 0)
        # The trainer is suspended so that it cannot finish while the replicas start.
        trainer.process.send_signal(signal.SIGSTOP)
        added_servers = [
            stack.enter_context(Server(models_directory, listen=address))
            for address in addresses[1:]
        ]
        trainer.process.send_signal(signal.SIGCONT)
        wait_until(lambda: all(count_results(server) > 0 for server in added_servers))
        first_server.process.kill()
        assert trainer.process.poll() is None
        assert trainer.wait_for_exit() == 0
        run_trainer(*command, "--out", tmp_path / "uninterrupted")
    actual, expected = (
        read_report_table(tmp_path / name / "predictions.csv").p_a
        for name in ("interrupted", "uninterrupted")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.sanitizer
def test_concurrent_calls_are_isolated_from_nan_and_large_values(wide_models_directory, chunk):
    with Server(wide_models_directory, "--threads", 1, "--log", "none") as server:
        channel = open_channel(server.address)
        expected = augment_chunk(channel, chunk[:16])
        for _ in range(20):
            concurrent_calls = [
                start_repeated_bag_call(
                    channel, chunk[:9] * scale, 3, {"skip_distribution_check": True}
                )
                for scale in (np.nan, 1e4, 1)
            ]
            np.testing.assert_allclose(augment_chunk(channel, chunk[:16]), expected, atol=1e-3)
            assert list(map(finish_call, concurrent_calls)) == ["INVALID_ARGUMENT", "OK", "OK"]


def read_tile_errors(call):
    """Returns each tile's error message, which is empty on success."""
    accepted, *responses = call
    assert accepted.HasField("accepted")
    return [response.tile.error.message for response in responses]


def test_out_of_memory_splits_batches_or_fails_tiles(wide_models_directory, chunk):
    def stylize_two_tiles():
        return read_tile_errors(start_tile_call(channel, 512, 2))

    with Server(wide_models_directory, env=FAULT_INJECTION_ENVIRONMENT) as server:
        channel = open_channel(server.address)
        expected = augment_chunk(channel, chunk)
        server.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: stylize_two_tiles() == [OUT_OF_MEMORY_ERROR] * 2)
        np.testing.assert_allclose(augment_chunk(channel, chunk), expected, atol=1e-3)
        server.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: stylize_two_tiles() == ["", ""])
        assert is_serving(server.address)


def test_memory_limit_fails_one_call_and_next_call_succeeds(models_directory, tmp_path):
    def stylize_tile(content_size):
        return read_tile_errors(start_tile_call(channel, 64, 1, {"content_size": content_size}))

    Image.new("RGB", (64, 64), "red").save(tmp_path / "style.png")
    with Server(models_directory, "--styles", tmp_path, "--device", "cpu") as server:
        channel = open_channel(server.address)
        assert stylize_tile(128) == [""]
        limit_bytes = 1024 * server.read_process_status("VmData") + (100 << 20)
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
        assert stylize_tile(2048) == [OUT_OF_MEMORY_ERROR]
        assert stylize_tile(128) == [""]


@pytest.mark.parametrize(
    ("fault_signal", "expected_error"),
    [(signal.SIGUSR2, "has failed"), (signal.SIGURG, "has hung")],
    ids=["failed", "hung"],
)
def test_device_fault_fails_readiness_and_then_exits(
    wide_models_directory, chunk, fault_signal, expected_error
):
    flags = ("--health", "127.0.0.1:0", "--batch-timeout", 3)
    with Server(wide_models_directory, *flags, env=FAULT_INJECTION_ENVIRONMENT) as server:
        # An open stream keeps the server draining while the test checks its health.
        header = {"strength": 0}
        stalled_call = start_repeated_bag_call(open_channel(server.address), chunk, 5000, header)
        next(stalled_call)
        server.process.send_signal(fault_signal)
        call = start_repeated_bag_call(open_channel(server.address), chunk, 50)
        wait_until(lambda: not is_serving(server.health_address))
        assert finish_call(call) in ("UNAVAILABLE", "CANCELLED")
        assert server.wait_for_exit(20) == 1
        assert expected_error in server.read_stderr()


def create_oversized_png():
    """Returns the first bytes of a 30,000 x 30,000 PNG, without allocating its pixels."""

    def encode_chunk(kind, data):
        checksum = zlib.crc32(kind + data)
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)

    header = struct.pack(">IIBBBBB", 30_000, 30_000, 8, 0, 0, 0, 0)
    first_rows = zlib.compress(bytes(100 * 30_001))
    return b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", first_rows)


@pytest.mark.sanitizer
def test_invalid_requests_report_cause_and_log_omits_slide_names(
    wide_models_directory, chunk, tmp_path
):
    (tmp_path / "secret-link.npy").symlink_to(wide_models_directory / "bag.npy")
    flags = ("--data-root", tmp_path, "--log", "all")
    environment = os.environ | {"SLIDEAUG_TOKEN": TOKEN}
    metadata = [("authorization", f"Bearer {TOKEN}"), ("x-request-id", "secret-slide")]

    def start_empty_call(row_count):
        return start_bag_call(channel, [], row_count, 1536, metadata=metadata)

    def start_chunk_call(header=(), metadata=metadata):
        return start_repeated_bag_call(channel, chunk, 1, header, metadata=metadata)

    def start_file_call(path):
        return start_call(channel, "AugmentBag", {"file": {"path": path}}, [], metadata=metadata)

    with Server(wide_models_directory, *flags, env=environment) as server:
        channel = open_channel(server.address)
        failing_calls = [
            (start_empty_call(1), "ended with 1 fewer rows"),
            (start_empty_call(2**62), "rows and first_row must be in"),
            (start_chunk_call({"element_type": 0}), "element_type must be"),
            (start_file_call("../secret.npy"), "outside the data root"),
            (start_file_call("secret-link.npy"), "outside the data root"),
            (start_chunk_call(metadata=None), "requires a token"),
            (
                start_chunk_call(metadata=[("authorization", "Bearer secret")]),
                "the token is invalid",
            ),
        ]
        for call, expected_error in failing_calls:
            with pytest.raises(grpc.RpcError, match=expected_error):
                list(call)
        request = {"tile": {"image": {"encoding": "ENCODING_PNG", "data": create_oversized_png()}}}
        tile_call = start_call(channel, "StylizeTile", {}, [request], metadata=metadata)
        assert "pixels" in read_tile_errors(tile_call)[0]
        assert finish_call(start_chunk_call()) == "OK"
        server.process.terminate()
        server.wait_for_exit(30)
        log = server.read_stderr()
    records = {record["request_id"]: record for record in map(json.loads, log.splitlines())}
    assert len(records) == 9
    assert "secret" not in log
    for call, _ in failing_calls:
        request_id = dict(call.trailing_metadata())["x-request-id"]
        assert records[request_id]["code"] == call.code().name


def test_full_log_pipe_blocks_neither_calls_nor_shutdown(wide_models_directory):
    flags = ("--log", "all", "--grace", 0)
    with Server(wide_models_directory, *flags, stderr=subprocess.PIPE) as server:
        channel = open_channel(server.address)
        for _ in range(800):
            assert finish_call(start_bag_call(channel, [], 0, 1536, timeout=20)) == "OK"
        server.process.terminate()
        server.wait_for_exit(15)


@pytest.fixture
def large_write_command(wide_models_directory, chunk, tmp_path):
    """A command that writes 98 MB to tmp_path/out/new.h5. Teardown verifies its input file."""
    rows = np.tile(chunk, (100, 1))
    np.save(tmp_path / "in.npy", rows)
    (tmp_path / "out").mkdir()
    flags = ("--model", wide_models_directory / "m.safetensors", "--strength", 0)
    yield ("augment", tmp_path / "in.npy", "--out", tmp_path / "out/new.h5", *flags)
    np.testing.assert_array_equal(np.load(tmp_path / "in.npy"), rows)


def test_full_disk_leaves_no_output(large_write_command, tmp_path):
    # The script prints the command's exit status, and then the contents of the small file system.
    script = 'mount -t tmpfs -o size=120m - "$0" || exit 77; "$@"; echo $?; ls -A "$0"'
    shell_command = ("sh", "-c", script, tmp_path / "out", PROGRAM, *large_write_command)
    result = run_unchecked("-rm", *shell_command, program="unshare")
    if result.returncode != 0:
        pytest.skip("user namespaces are unavailable")
    assert result.stdout.splitlines()[-1] == "1"
    assert "new.h5" in result.stderr


def test_kill_during_write_leaves_no_output(large_write_command, tmp_path):
    output_directory = tmp_path / "out"
    with Process(*large_write_command) as writer:
        while writer.process.poll() is None and not any(output_directory.iterdir()):
            time.sleep(0.001)
        writer.process.kill()
        assert writer.wait_for_exit(10) == -signal.SIGKILL
    assert all(path.name.startswith(".") for path in output_directory.iterdir())

"""A real server under large bags, overload, stalled clients and cancellations."""

import itertools
import os
import random
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from program import (
    Process,
    Server,
    augment_rows,
    run_concurrently,
    run_program,
    run_unchecked,
    wait_until,
)
from raw_client import (
    augment_chunk,
    finish_call,
    open_channel,
    start_bag_call,
    start_repeated_bag_call,
    start_tile_call,
)
from raw_region import Region

ROW_BYTES = 1536 * 4
ACTIVE_BAG_REQUESTS = ("slideaug_active_requests", "AugmentBag")
RETURNED_ROWS = ("slideaug_rows_total", "m")


def is_idle(server):
    return not any(
        value
        for (name, *_), value in server.scrape_metrics().items()
        if name in ("slideaug_active_requests", "slideaug_buffered_bytes", "slideaug_shared_bytes")
    )


def assert_memory_is_independent_of_input_size(server, send_bags, warm_up_row_count, row_count):
    """Compares the peak memory after `send_bags(warm_up_row_count)` and `send_bags(row_count)`.

    `send_bags` returns the byte count that it sent. The warm-up fills every bounded queue, so a
    server that retained its input or its output would then grow by the difference in byte counts.
    """
    warm_up_input_bytes = send_bags(warm_up_row_count)
    warm_peak_bytes = server.read_peak_memory_bytes()
    additional_input_bytes = send_bags(row_count) - warm_up_input_bytes
    peak_bytes = server.read_peak_memory_bytes()
    print(f"peak memory {warm_peak_bytes / 1e6:.0f} MB after warm-up, then {peak_bytes / 1e6:.0f}")
    assert peak_bytes - warm_peak_bytes < additional_input_bytes / 3
    assert peak_bytes < 1.5e9


def test_concurrent_large_bags_return_every_row_in_bounded_memory(
    wide_models_directory, chunk, is_long_run
):
    # The indices in the first feature are far outside the model's distribution.
    header = {"strength": 0.05, "skip_distribution_check": True}

    def create_indexed_chunk(first_row_index):
        rows = chunk.copy()
        rows[:, 0] = np.arange(first_row_index, first_row_index + len(chunk))
        return rows

    def send_bag(row_count):
        chunks = map(create_indexed_chunk, range(0, row_count, len(chunk)))
        channel = open_channel(server.address)
        row_indices = [
            np.frombuffer(response.chunk.rows, np.float32)[::1536].copy()
            for response in start_bag_call(channel, chunks, row_count, 1536, header)
        ]
        np.testing.assert_array_equal(np.concatenate(row_indices), np.arange(row_count))
        return row_count * ROW_BYTES

    def send_four_bags(row_count):
        return sum(run_concurrently(send_bag, [row_count] * 4))

    with Server(wide_models_directory, "--threads", 2) as server:
        row_count = 400_000 if is_long_run else 28_000
        assert_memory_is_independent_of_input_size(server, send_four_bags, 4000, row_count)


def test_large_bag_from_cpp_client_uses_bounded_memory(
    wide_models_directory, transport_flags, is_long_run
):
    def send_bag(row_count):
        flags = ("--rows", row_count, "--strength", 0.05, "--rounds", 1, "--seconds", 0.01)
        run_program("bench", "--model", "m", "--server", server.address, *flags, *transport_flags)
        assert server.scrape_metrics()[RETURNED_ROWS] >= row_count
        return row_count * ROW_BYTES

    with Server(wide_models_directory, "--device", "cpu", "--threads", 2) as server:
        row_count = 400_000 if is_long_run else 100_000
        assert_memory_is_independent_of_input_size(server, send_bag, 12_000, row_count)


def test_overload_is_rejected_quickly_and_goodput_is_sustained(
    wide_models_directory, chunk, is_long_run
):
    rejection_latencies = []

    def probe_server():
        start_time, call = time.monotonic(), start_repeated_bag_call(channel, chunk[:1], 1)
        if finish_call(call) != "OK":
            rejection_latencies.append(time.monotonic() - start_time)
            assert call.code().name == "RESOURCE_EXHAUSTED"
            assert int(dict(call.trailing_metadata())["grpc-retry-pushback-ms"]) > 0

    def measure_goodput(client_count):
        """Returns the rows per second that C++ clients get. A raw client probes for rejections."""
        flags = ("--model", "m", "--rows", 2560, "--connections", 1, "--clients", client_count)
        with Process("bench", "--server", server.address, *flags, "--seconds", 1000):
            wait_until(lambda: server.scrape_metrics()[ACTIVE_BAG_REQUESTS] == 4)
            time.sleep(2 if is_long_run else client_count / 40)  # The clients are still starting.
            start_time, initial_row_count = time.monotonic(), server.scrape_metrics()[RETURNED_ROWS]
            while time.monotonic() < start_time + (8 if is_long_run else 1):
                probe_server()
                time.sleep(0.1)
            row_count = server.scrape_metrics()[RETURNED_ROWS] - initial_row_count
            goodput = row_count / (time.monotonic() - start_time)
        wait_until(lambda: is_idle(server))
        return goodput

    with Server(wide_models_directory, "--max-streams", 4, "--log", "none") as server:
        channel = open_channel(server.address)
        # The two loads alternate, because the available CPU time drifts.
        round_count = 7 if is_long_run else 3
        goodputs = [(measure_goodput(40), measure_goodput(4)) for _ in range(round_count)]
    overloaded, baseline = np.transpose(goodputs)
    assert rejection_latencies
    median_latency = np.median(rejection_latencies)
    print(
        f"goodput ratios {np.round(overloaded / baseline, 2)}; rejected in {median_latency:.3f} s"
    )
    assert median_latency < 0.25
    # Parallel tests can only lower a rate, so the maxima are comparable even on a busy machine.
    assert overloaded.max() > 0.5 * baseline.max()
    if is_long_run:
        assert np.median(overloaded / baseline) > 0.9


@pytest.mark.parametrize(
    ("limit_flag", "limit", "client_count"),
    [("--max-streams", 1, 6), ("--max-rate", 2, 2), ("--buffer", "16MiB", 6)],
)
@pytest.mark.sanitizer
def test_client_retries_until_server_has_capacity(
    wide_models_directory, chunk, limit_flag, limit, client_count
):
    def augment_bag(rows):
        return augment_rows(rows, "--server", server.address, "--seed", 0)

    with Server(wide_models_directory, limit_flag, limit, "--log", "none") as server:
        results = run_concurrently(augment_bag, [np.tile(chunk, (16, 1))] * client_count)
        metrics = server.scrape_metrics()
    assert metrics["slideaug_requests_total", "AugmentBag", "RESOURCE_EXHAUSTED"] > 0
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], atol=1e-3)


def test_stalled_readers_expire_in_bounded_memory_while_healthy_client_proceeds(
    wide_models_directory, chunk
):
    def have_stalled_calls_expired():
        assert augment_chunk(healthy_channel, chunk).any()
        expired_requests = ("slideaug_requests_total", "AugmentBag", "DEADLINE_EXCEEDED")
        return server.scrape_metrics().get(expired_requests) == len(stalled_calls)

    flags = ("--threads", 2, "--idle-timeout", 8, "--log", "none")
    with Server(wide_models_directory, *flags) as server, ExitStack() as stack:
        stalled_calls = [
            start_repeated_bag_call(open_channel(server.address), chunk, 5000, {"strength": 0})
            for _ in range(32)
        ]
        # These clients send part of a bag through shared memory, and then stall.
        stall = threading.Event()
        stack.callback(stall.set)
        for caller in "abcd":
            region = stack.enter_context(Region(open_channel(server.address), caller))
            ranges = itertools.chain([(0, ROW_BYTES)], iter(stall.wait, True))
            stalled_calls.append(region.start_bag_call(ranges, 2, 1536))
        healthy_channel = open_channel(server.address)
        wait_until(have_stalled_calls_expired, 120)
        wait_until(lambda: is_idle(server))
        print(f"peak memory {server.read_peak_memory_bytes() / 1e6:.0f} MB")
        assert server.read_peak_memory_bytes() < 1.5e9  # The stalled calls offer 157 GB.
        assert "OK" not in map(finish_call, stalled_calls)


def abort_random_call(channel, chunk, rng):
    """Starts a call that is cancelled or times out at a random stage, and returns its code."""
    has_deadline = rng.random() < 0.5
    options = {"timeout": rng.uniform(0, 0.01)} if has_deadline else {}
    if rng.random() < 0.7:
        call = start_repeated_bag_call(channel, chunk[: rng.choice([1, 16, 160])], 4, **options)
    else:
        call = start_tile_call(channel, 64, 4, {"view": rng.choice(["style", "stain"])}, **options)
    if not has_deadline:
        for _ in itertools.islice(call, rng.randrange(4)):
            pass
        call.cancel()
    return finish_call(call)


@pytest.mark.sanitizer
def test_cancellations_and_deadlines_release_all_resources(
    wide_models_directory, chunk, is_long_run
):
    def abort_calls(seed):
        channel, rng = open_channel(server.address), random.Random(seed)
        call_count = 2500 if is_long_run else 100
        return Counter(abort_random_call(channel, chunk, rng) for _ in range(call_count))

    with Server(wide_models_directory, "--log", "none") as server:
        expected = augment_chunk(open_channel(server.address), chunk)
        code_counts = sum(run_concurrently(abort_calls, range(4)), Counter())
        print(dict(code_counts))
        assert set(code_counts) - {"OK"} == {"CANCELLED", "DEADLINE_EXCEEDED"}
        wait_until(lambda: is_idle(server))
        np.testing.assert_array_equal(augment_chunk(open_channel(server.address), chunk), expected)
        server.process.terminate()
        assert server.wait_for_exit(60) == 0


@pytest.mark.parametrize("client_signal", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
def test_client_disconnect_releases_stream(wide_models_directory, client_signal):
    def have_both_clients_started():
        metrics = server.scrape_metrics()
        return metrics[ACTIVE_BAG_REQUESTS] == 2 and metrics["slideaug_shared_bytes", "host"] > 0

    flags = ("--model", "m", "--rows", 50_000, "--strength", 1, "--connections", 1)
    with (
        Server(wide_models_directory) as server,
        Process("bench", "--server", server.address, *flags) as shared_client,
        Process("bench", "--server", server.address, *flags, "--no-shared-memory") as grpc_client,
    ):
        wait_until(have_both_clients_started)
        for client in (shared_client, grpc_client):
            client.process.send_signal(client_signal)
        print(f"released after {wait_until(lambda: is_idle(server), 45):.1f} s")


def test_small_bag_is_not_starved_by_large_bags_or_slow_tiles(wide_models_directory, chunk):
    def read_in_background(call):
        executor.submit(finish_call, call)
        cleanup.callback(call.cancel)

    def count_bag_batches():
        return server.scrape_metrics()["slideaug_compute_seconds_count", "AugmentBag"]

    with (
        Server(wide_models_directory, "--threads", 1, "--log", "none") as server,
        ThreadPoolExecutor(13) as executor,
        ExitStack() as cleanup,
    ):
        for index in range(6):
            channel = open_channel(server.address)
            read_in_background(start_repeated_bag_call(channel, chunk, 10_000, {"strength": 1}))
            region = cleanup.enter_context(Region(open_channel(server.address), str(index)))
            read_in_background(region.start_repeated_bag_call(chunk, 10_000, {"strength": 1}))
        read_in_background(start_tile_call(open_channel(server.address), 1024, 1000))
        wait_until(lambda: server.scrape_metrics()["slideaug_queued_batches",] > 24)
        channel, initial_batch_count = open_channel(server.address), count_bag_batches()
        for _ in range(20):
            augment_chunk(channel, chunk[:10])
        other_batch_count = (count_bag_batches() - initial_batch_count) / 20 - 1
    print(f"{other_batch_count:.1f} other batches per small bag")
    # Plain round-robin scheduling gives 12. The scheduler's unit tests check the exact order.
    assert other_batch_count < 6


def test_caller_keeps_its_share_beside_caller_with_64_streams(wide_models_directory, chunk):
    def count_rows():
        return server.scrape_metrics()["slideaug_rows_total", "m"]

    with (
        Server(wide_models_directory, "--threads", 1, "--log", "none") as server,
        ThreadPoolExecutor(64) as executor,
        ExitStack() as cleanup,
    ):
        channel = open_channel(server.address)
        for _ in range(64):
            metadata = [("x-slideaug-caller", "many")]
            call = start_repeated_bag_call(channel, chunk, 10_000, metadata=metadata)
            executor.submit(finish_call, call)
            cleanup.callback(call.cancel)
        wait_until(lambda: count_rows() > 64 * len(chunk))
        initial_row_count, chunk_count = count_rows(), 100
        metadata = [("x-slideaug-caller", "single")]
        call = start_repeated_bag_call(channel, chunk, chunk_count, metadata=metadata)
        assert finish_call(call) == "OK"
        share = chunk_count * len(chunk) / (count_rows() - initial_row_count)
    print(f"the caller with one stream got {share:.0%} of the rows")
    # Scheduling by stream gives 1 / 65.
    assert share > 0.4


def test_thread_count_is_bounded_and_follows_cpu_quota(wide_models_directory, chunk, tmp_path):
    (tmp_path / "cpu.max").write_text("100000 100000")
    script = 'mount --bind "$0" /sys/fs/cgroup && exec "$@"'
    unshare_arguments = ("-rm", "sh", "-c", script, tmp_path)
    if (
        not shutil.which("unshare")
        or run_unchecked(*unshare_arguments, "true", program="unshare").returncode
    ):
        pytest.skip("user namespaces are unavailable")
    # OMP_NUM_THREADS would limit the thread count even if the server ignored the quota.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command_prefix = ("unshare", *unshare_arguments)
    with (
        Server(wide_models_directory, command_prefix=command_prefix, env=environment) as server,
        Server(wide_models_directory, "--threads", 1, env=environment) as one_thread_server,
        Server(wide_models_directory, "--threads", 8, env=environment) as eight_thread_server,
    ):
        idle_thread_count = server.read_process_status("Threads")
        assert abs(one_thread_server.read_process_status("Threads") - idle_thread_count) <= 1
        assert eight_thread_server.read_process_status("Threads") - idle_thread_count > 1
        channel, thread_counts = open_channel(server.address), []
        for _ in range(3):
            calls = [start_repeated_bag_call(channel, chunk[:4], 8) for _ in range(256)]
            assert set(map(finish_call, calls)) == {"OK"}
            thread_counts.append(server.read_process_status("Threads"))
            wait_until(lambda: is_idle(server))
    print(f"{idle_thread_count} threads when idle, and {thread_counts} with 256 streams")
    assert max(thread_counts) < idle_thread_count + 32


def test_memory_is_stable_under_sustained_mixed_load(wide_models_directory, chunk, is_long_run):
    resident_mib = []

    def run_iteration(channel, rng):
        rows, chunk_count = chunk[: rng.randint(1, 160)], rng.randint(1, 8)
        assert finish_call(start_repeated_bag_call(channel, rows, chunk_count)) == "OK"
        assert finish_call(start_tile_call(channel, rng.randint(32, 300), 1)) == "OK"
        with Region(channel, str(rng.random())) as region:
            assert region.augment_chunk(rows).any()
        nan_call = start_repeated_bag_call(channel, chunk[:3] * np.nan, 1)
        assert finish_call(nan_call) == "INVALID_ARGUMENT"
        abort_random_call(open_channel(server.address), chunk, rng)
        resident_mib.append(server.read_process_status("VmRSS") / 1024)

    def generate_load(seed):
        channel, rng = open_channel(server.address), random.Random(seed)
        if is_long_run:
            deadline = time.monotonic() + 1800
            while time.monotonic() < deadline:
                run_iteration(channel, rng)
                time.sleep(0.5)
        else:
            # A fixed count makes the size of a leak independent of the machine's speed.
            for _ in range(60):
                run_iteration(channel, rng)

    with Server(wide_models_directory, "--log", "none", "--connection-age", 20) as server:
        run_concurrently(generate_load, range(2))
        wait_until(lambda: is_idle(server))
    _, warm_mib, *_, final_mib = map(np.median, np.array_split(resident_mib, 6))
    print(f"{5 * len(resident_mib)} calls; {warm_mib:.0f} MiB after warm-up, then {final_mib:.0f}")
    # The short form sends about 170 MiB of rows between the two medians.
    assert final_mib - warm_mib < (0.05 * warm_mib if is_long_run else 80)

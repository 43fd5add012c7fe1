"""A real server whose clients on the same host fail, exceed limits or send invalid regions."""

import itertools
import os
import random
import signal
import tempfile
from collections import Counter
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from program import Process, Server, augment_rows, run_concurrently, wait_until
from raw_client import augment_chunk, finish_call, open_channel, start_call
from raw_region import REGION_BYTES, Region, connect_to_server, create_memfd, reserve_region

pytestmark = pytest.mark.sanitizer

WIDTH = 1536
ROW_BYTES = WIDTH * 4
SHARED_BYTES = ("slideaug_shared_bytes", "host")


def count_calls(server, transport):
    return server.scrape_metrics()["slideaug_transport_requests_total", transport]


def is_released(server):
    metrics = server.scrape_metrics()
    return metrics[SHARED_BYTES] == metrics["slideaug_buffered_bytes",] == 0


@pytest.fixture(scope="module")
def module_server(wide_models_directory):
    with Server(wide_models_directory, "--device", "cpu", "--log", "none") as server:
        yield server
        server.process.terminate()
        assert server.wait_for_exit(60) == 0


@pytest.fixture
def server(module_server, chunk):
    """Afterwards, the server must have released everything, and must serve another caller."""
    yield module_server
    wait_until(lambda: is_released(module_server))
    channel = open_channel(module_server.address)
    with Region(channel, "healthy") as region:
        actual = region.augment_chunk(chunk)
    np.testing.assert_allclose(actual, augment_chunk(channel, chunk), atol=1e-3)
    assert np.abs(actual - chunk).max() > 0.01


@pytest.fixture
def channel(server):
    return open_channel(server.address)


@pytest.mark.parametrize(
    ("create_file", "expected_error"),
    [
        (lambda: create_memfd(seals=0), "F_SEAL_SHRINK"),
        (tempfile.TemporaryFile, "F_SEAL_SHRINK"),
        (lambda: create_memfd(4096), f"({REGION_BYTES}) bytes; got 4096"),
    ],
    ids=["unsealed", "regular-file", "too-small"],
)
def test_invalid_region_is_refused(channel, create_file, expected_error):
    with Region(channel, file=create_file()) as region:
        assert expected_error in region.reply.error
        assert not region.reply.region_id
        assert region.socket.recv(1) == b""


def test_invalid_reservation_is_refused(channel):
    for fields, expected_error in [
        ({"host_id": "another host"}, "host_id"),
        ({"gpu_uuid": bytes(16)}, "gpu_uuid"),
        ({"byte_count": -REGION_BYTES}, "positive multiple"),
        ({"byte_count": 2**62}, "must be at most"),
    ]:
        with pytest.raises(grpc.RpcError, match=expected_error):
            reserve_region(channel, **fields)


def test_connections_without_a_ticket_delay_no_client(channel, chunk):
    reservation = reserve_region(channel)
    with ExitStack() as stack:
        connections = [stack.enter_context(connect_to_server(reservation)) for _ in range(100)]
        connections[-1].send(bytes(16))
        with Region(channel) as region:
            assert region.augment_chunk(chunk).any()
        assert connections[0].recv(1) == b""


@pytest.mark.parametrize(
    ("offset", "length"),
    [
        (-64, ROW_BYTES),
        (4, ROW_BYTES),
        (REGION_BYTES - 64, ROW_BYTES),
        (2**63 - 64, ROW_BYTES),
        (64, 2**63 - 1),
        (0, -ROW_BYTES),
        (0, 0),
        (0, ROW_BYTES + 4),
        (0, 2 * ROW_BYTES),
    ],
)
def test_invalid_range_fails_the_stream_and_revokes_the_region(channel, offset, length):
    with Region(channel) as region:
        call = region.start_bag_call([(offset, length)], 1, WIDTH)
        assert finish_call(call) == "INVALID_ARGUMENT"
        assert call.details().startswith("shared_rows must")
        assert region.socket.recv(1) == b""


def test_region_of_another_caller_is_not_accessed(channel, chunk):
    with Region(channel, "owner") as region:
        call = region.start_repeated_bag_call(chunk, 1, caller="other")
        assert not next(call).accepted.uses_region
        assert finish_call(call) == "FAILED_PRECONDITION"
        np.testing.assert_array_equal(region.map_array(chunk.shape), chunk)
        assert not np.array_equal(region.augment_chunk(chunk), chunk)


def test_region_cannot_shrink_and_may_be_rewritten_during_a_call(channel, chunk):
    expected = augment_chunk(channel, chunk[:16])
    with Region(channel) as region:
        call = region.start_repeated_bag_call(chunk, 20, {"skip_distribution_check": True})
        next(call)
        with pytest.raises(PermissionError):
            region.file.truncate(0)
        rows = region.map_array(chunk.shape)
        for value in (1e4, 0, np.nan):
            rows.fill(value)
            np.testing.assert_allclose(augment_chunk(channel, chunk[:16]), expected, atol=1e-3)
        assert finish_call(call) in ("OK", "INVALID_ARGUMENT", "OUT_OF_RANGE")


def test_cancellations_deadlines_and_closed_regions_release_all_resources(
    server, chunk, is_long_run
):
    def abort_call(channel, caller, rng):
        stage = rng.choice(["deadline", "cancel", "close"])
        options = {"timeout": rng.uniform(0, 0.01)} if stage == "deadline" else {}
        with Region(channel, caller) as region:
            call = region.start_repeated_bag_call(chunk[: rng.choice([1, 16, 160])], 4, **options)
            if stage != "deadline":
                for _ in itertools.islice(call, rng.randrange(1, 4)):
                    pass
            if stage == "cancel":
                call.cancel()
        return finish_call(call)

    def abort_calls(seed):
        channel, rng = open_channel(server.address), random.Random(seed)
        call_count = 2500 if is_long_run else 30
        return Counter(abort_call(channel, str(seed), rng) for _ in range(call_count))

    code_counts = sum(run_concurrently(abort_calls, range(4)), Counter())
    print(dict(code_counts))
    assert code_counts["CANCELLED"] > 0
    # A stream fails with FAILED_PRECONDITION if its region closes before its header arrives.
    assert set(code_counts) <= {"OK", "CANCELLED", "DEADLINE_EXCEEDED", "FAILED_PRECONDITION"}


def test_killed_client_releases_its_regions(server):
    flags = ("--model", "m", "--rows", 20_000, "--seconds", 100)
    with Process("bench", "--server", server.address, *flags) as client:
        wait_until(lambda: server.scrape_metrics()["slideaug_buffered_bytes",] > 0)
        assert server.scrape_metrics()[SHARED_BYTES] > 0
        client.process.send_signal(signal.SIGKILL)
        wait_until(lambda: is_released(server), 15)


def create_tile_request(tiles, **fields):
    tile_count, height, width, _ = tiles.shape
    return {
        "first_index": 5,
        "tile_count": tile_count,
        "width": width,
        "height": height,
        "element_type": "ELEMENT_TYPE_UINT8",
        "input": {"offset": 0, "length": tiles.nbytes},
        "output": {"offset": REGION_BYTES // 2, "length": tiles.nbytes},
        **fields,
    }


@pytest.fixture
def tiles():
    return np.random.default_rng(0).integers(256, size=(3, 32, 48, 3), dtype=np.uint8)


@pytest.mark.parametrize("header", [{"view": "stain"}, {"content_size": 32}], ids=["view", "style"])
def test_shared_tiles_equal_tiles_in_messages(channel, tiles, header):
    header = {**header, "randomness": {"seed": 0}}
    images = ({"width": 48, "height": 32, "data": tile.tobytes()} for tile in tiles)
    requests = [{"tile": {"index": i, "image": image}} for i, image in enumerate(images, 5)]
    _, *expected = start_call(channel, "StylizeTile", header, requests)
    with Region(channel) as region:
        region.map_array(tiles.shape, np.uint8)[:] = tiles
        requests = [requests[0], {"shared_tiles": create_tile_request(tiles)}, requests[1]]
        _, first, shared, last = region.start_call("StylizeTile", header, requests)
        actual = region.map_array(tiles.shape, np.uint8, REGION_BYTES // 2)
    assert [first, last] == expected[:2]
    assert actual.tobytes() == b"".join(response.tile.image.data for response in expected)
    result = shared.shared_tiles
    assert (result.first_index, result.tile_count, result.width, result.height) == (5, 3, 48, 32)
    assert result.parameters == [value for each in expected for value in each.tile.parameters]


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"tile_count": 0}, "tile_count must be"),
        ({"width": 2**31 - 1}, "input.length must be"),
        ({"element_type": 0}, "element_type must be"),
        ({"output": {"offset": 64, "length": 13824}}, "must not overlap"),
        ({"output": {"offset": REGION_BYTES, "length": 13824}}, "output must be"),
        ({"output": {"offset": 1 << 20, "length": 13827}}, "size of the results"),
    ],
)
def test_invalid_shared_tiles_fail_the_stream(channel, tiles, fields, expected_error):
    requests = [{"shared_tiles": create_tile_request(tiles, **fields)}]
    with Region(channel) as region, pytest.raises(grpc.RpcError, match=expected_error):
        list(region.start_call("StylizeTile", {"view": "stain"}, requests))


def test_client_falls_back_to_grpc_at_the_quota(wide_models_directory, chunk):
    def augment_bag(*flags):
        return augment_rows(chunk, "--server", server.address, "--seed", 0, *flags)

    with Server(wide_models_directory, "--shared-memory", "32MiB") as server, ExitStack() as stack:
        channel = open_channel(server.address)
        expected = augment_bag()
        wait_until(lambda: is_released(server))
        # `augment` first validates its options with an empty bag, which needs no region.
        assert count_calls(server, "grpc") == count_calls(server, "shared_memory") == 1
        for caller in "abcd":
            for _ in range(4):
                stack.enter_context(Region(channel, caller))
            with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
                reserve_region(channel, caller)
        assert server.scrape_metrics()[SHARED_BYTES] == 32 << 20
        np.testing.assert_allclose(augment_bag(), expected, atol=1e-3)
        stack.close()
        wait_until(lambda: is_released(server))
        np.testing.assert_allclose(augment_bag("--no-shared-memory"), expected, atol=1e-3)
        wait_until(lambda: count_calls(server, "grpc") == 5)
        assert count_calls(server, "shared_memory") == 1


def test_server_can_disable_shared_memory_and_requires_its_token(wide_models_directory):
    environment = os.environ | {"SLIDEAUG_TOKEN": "0123456789abcdef"}
    with Server(wide_models_directory, "--shared-memory", 0, env=environment) as server:
        with pytest.raises(grpc.RpcError, match="requires a token"):
            reserve_region(open_channel(server.address))
        flags = ("--model", "m", "--rows", 100, "--seconds", 0.01)
        with Process("bench", "--server", server.address, *flags, env=environment) as client:
            assert client.wait_for_exit() == 0
        assert count_calls(server, "grpc") > 0
        assert count_calls(server, "shared_memory") == 0

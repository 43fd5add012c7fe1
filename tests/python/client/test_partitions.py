"""The Python client splits a large call across connections, as the C++ client does."""

import threading
from collections import Counter
from functools import partial

import numpy as np
import pytest
from fake_server import echo_rows, run_fake_server
from grpc import StatusCode
from program import wait_until
from slideaug import Client, Error

TIMEOUT_SECONDS = 30
ROWS_PER_MIB = 1024
ROWS = np.random.default_rng(0).random((16 * ROWS_PER_MIB + 1, 256), np.float32)


def wait_for_finished_streams(server, method):
    """Returns the number of successful streams, once none is active."""
    wait_until(lambda: server.scrape_metrics()["slideaug_active_requests", method] == 0)
    return server.scrape_metrics()[("slideaug_requests_total", *sorted((method, "OK")))]


def test_partitioned_bag_equals_unpartitioned_bag(client, server):
    bag = 4 * np.random.default_rng(0).random((45_001, 24))
    expected = Client(server.address, connections=1).augment_bag(bag, seed=1, strength=0.1)
    initial_stream_count = wait_for_finished_streams(server, "AugmentBag")
    initial_threads = set(threading.enumerate())
    assert client.augment_bag(bag, seed=1, strength=0.1, out=bag) is bag
    assert set(threading.enumerate()) <= initial_threads
    assert wait_for_finished_streams(server, "AugmentBag") == initial_stream_count + 4
    np.testing.assert_allclose(bag, expected, atol=1e-3)


def test_partitioned_tiles_equal_unpartitioned_tiles(client, server):
    tiles = np.random.default_rng(0).integers(0, 256, (11, 512, 512, 3), np.uint8)
    initial_stream_count = wait_for_finished_streams(server, "StylizeTile")
    result = client.stylize_tiles(tiles, view="hed")
    assert wait_for_finished_streams(server, "StylizeTile") == initial_stream_count + 4
    single_connection_client = Client(server.address, connections=1)
    expected = single_connection_client.stylize_tiles(tiles, view="hed", seed=client.accepted.seed)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("row_shift", [-50_000, 50_000])
def test_out_may_partially_overlap_bag(client, row_shift):
    storage = np.random.default_rng(0).random((200_000, 24))
    bag = storage[50_000:150_000]
    expected = bag.copy()
    out = storage[50_000 + row_shift : 150_000 + row_shift]
    np.testing.assert_array_equal(client.augment_bag(bag, strength=0, out=out), expected)


@pytest.mark.parametrize(
    ("row_count", "client_options", "expected_count"),
    [
        (4 * ROWS_PER_MIB - 1, {}, 1),
        (4 * ROWS_PER_MIB, {}, 2),
        (len(ROWS), {}, 4),
        (len(ROWS), {"connections": 3}, 3),
        (len(ROWS), {"connections": 1}, 1),
    ],
)
def test_partitions_run_concurrently_on_separate_connections(
    row_count, client_options, expected_count
):
    barrier, peers = threading.Barrier(expected_count), []

    def handle_stream(header, data_requests, context):
        peers.append(context.peer())
        barrier.wait(TIMEOUT_SECONDS)
        yield {"accepted": {}}
        yield from echo_rows(header, data_requests)

    rows = ROWS[:row_count]
    with run_fake_server(handle_stream) as address:
        client = Client(address, **client_options)
        for _ in range(2):
            np.testing.assert_array_equal(client.augment_bag(rows), rows)
    # The second call reuses every connection of the first.
    assert list(Counter(peers).values()) == [2] * expected_count


@pytest.mark.parametrize(
    "second_model", [{"digest": "a"}, {"digest": "b"}, {"digest": "a", "styles": 1}]
)
def test_partitions_are_spread_over_replicas_only_if_consistent(second_model):
    first_model, replica_indices = {"digest": "a"}, []

    def handle_stream(replica_index, model, header, data_requests, context):
        replica_indices.append(replica_index)
        yield {"accepted": {"model": {"name": "m", **model}}}
        yield from echo_rows(header, data_requests)

    with (
        run_fake_server(partial(handle_stream, 0, first_model)) as first_address,
        run_fake_server(partial(handle_stream, 1, second_model)) as second_address,
    ):
        client = Client(f"{first_address},{second_address}")
        if second_model == first_model:
            np.testing.assert_array_equal(client.augment_bag(ROWS), ROWS)
            assert Counter(replica_indices) == {0: 4, 1: 4}
        else:
            with pytest.raises(Error, match="different models named m") as error_info:
                client.augment_bag(ROWS)
            assert error_info.value.code == "FAILED_PRECONDITION"


def test_error_in_one_partition_cancels_the_others():
    barrier, cancellations = threading.Barrier(4), []

    def handle_stream(header, data_requests, context):
        terminated = threading.Event()
        context.add_callback(terminated.set)
        yield {"accepted": {}}
        barrier.wait(TIMEOUT_SECONDS)
        if header.first_row + header.rows == len(ROWS):
            context.abort(StatusCode.INVALID_ARGUMENT, "injected error")
        cancellations.append(terminated.wait(TIMEOUT_SECONDS))

    with run_fake_server(handle_stream) as address:
        client = Client(address)
        with pytest.raises(Error, match="injected error") as error_info:
            client.augment_bag(ROWS)
        wait_until(lambda: len(cancellations) == 3)
    assert error_info.value.code == "INVALID_ARGUMENT"
    assert cancellations == [True] * 3

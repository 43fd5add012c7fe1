"""The Python client's same-host transport gives the results of gRPC, and falls back to it."""

import errno
import gc
import multiprocessing
import pickle
import signal
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from program import Server, reserve_address, run_concurrently
from regions import count_items, count_regions, list_mapped_regions, record_slots
from slideaug import Client, Error, _region, _same_host

# More than one pass around the ring.
ROWS = 4 * np.random.default_rng(0).random((60_001, 24))
SMALL_ROWS = ROWS[:1000]
TILES = np.random.default_rng(0).integers(0, 256, (90, 128, 151, 3), np.uint8)
OPTIONS = {"seed": 1, "strength": 0.05}  # One diffusion step.


@pytest.fixture
def slots(monkeypatch):
    return record_slots(monkeypatch)


@pytest.fixture(scope="module")
def grpc_client(server):
    return Client(server.address, shared_memory=False)


@pytest.fixture(scope="module")
def expected_rows(grpc_client):
    return grpc_client.augment_bag(ROWS, **OPTIONS)


def assert_rows_equal(actual, expected):
    """Batches depend on the chunks and on timing, and so does the rounding of a diffusion model."""
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("connections", [1, 3])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_bag_equals_grpc_result(server, expected_rows, slots, connections, is_in_place):
    bag = ROWS.copy()
    client = Client(server.address, connections=connections)
    result = client.augment_bag(bag, **OPTIONS, out=bag if is_in_place else None)
    assert count_items(slots) == len(ROWS)
    assert_rows_equal(result, expected_rows)
    assert np.array_equal(bag, ROWS) != is_in_place


def test_random_bags_return_unchanged_at_strength_zero(client, slots):
    rng, row_count = np.random.default_rng(0), 0
    for dtype in 5 * [torch.float16, torch.bfloat16, torch.float32, torch.float64]:
        bag = torch.from_numpy(rng.random((int(10 ** rng.uniform(3, 5.3)), 24))).to(dtype)
        assert torch.equal(client.augment_bag(bag, strength=0), bag)
        row_count += len(bag)
    assert count_items(slots) == row_count


def test_disabled_transport_uses_no_region(grpc_client, slots):
    grpc_client.augment_bag(ROWS, strength=0)
    grpc_client.stylize_tiles(TILES, view="original")
    assert slots == []
    with pytest.raises(TypeError, match="shared_memory must be True or False; got 'no'"):
        Client(shared_memory="no")


@pytest.mark.parametrize(
    ("tiles", "options"),
    [
        (TILES, {"view": "hed"}),
        (TILES[0], {"view": "composed"}),
        (TILES[:9], {"view": "blur", "output_size": 50}),
        (TILES[:9] / 255, {"view": "hed"}),
        (torch.tensor(TILES[:9]).permute(0, 3, 1, 2) / 255, {"view": "hed", "key": "a"}),
        (TILES[:3], {"styles": TILES[3], "content_size": 64}),
    ],
)
def test_tiles_equal_grpc_result(client, grpc_client, slots, tiles, options):
    result = client.stylize_tiles(tiles, seed=1, **options)
    assert count_items(slots) == (len(tiles) if tiles.ndim == 4 else 1)
    expected = grpc_client.stylize_tiles(tiles, seed=1, **options)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_region_is_reused_until_a_call_fails(client, slots):
    for _ in range(2):
        client.augment_bag(SMALL_ROWS, strength=0)
    assert count_regions(slots) == 1
    with pytest.raises(Error, match="row 1000 holds NaN"):
        client.augment_bag(np.vstack([SMALL_ROWS, SMALL_ROWS * np.nan]), strength=0)
    np.testing.assert_array_equal(client.augment_bag(SMALL_ROWS, strength=0), SMALL_ROWS)
    assert count_regions(slots) == 2


@pytest.mark.parametrize(("core_count", "expected_count"), [(2, 1), (16, 2)])
def test_stream_count_depends_on_cores(client, monkeypatch, core_count, expected_count):
    monkeypatch.setattr("slideaug._client.count_usable_cores", lambda: core_count)
    client.augment_bag(SMALL_ROWS, strength=0)
    assert len(client._create_partitions(ROWS)) == expected_count


def test_regions_are_unmapped_with_their_client(server):
    gc.collect()
    other_regions = list_mapped_regions()
    client = Client(server.address)
    result = client.augment_bag(ROWS, strength=0)
    assert list_mapped_regions() > other_regions
    del client
    assert list_mapped_regions() == other_regions
    np.testing.assert_array_equal(result, ROWS)


def test_concurrent_threads_receive_their_own_rows(client, slots):
    def check_round_trips(thread_index):
        for call_index in range(10):
            bag = ROWS[: 3000 * (1 + call_index)] + thread_index
            np.testing.assert_array_equal(client.augment_bag(bag, strength=0), bag)

    run_concurrently(check_round_trips, range(4))
    assert count_items(slots) == 4 * 3000 * 55


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_and_unpickled_clients_have_their_own_regions(client, slots):
    def check_child():
        assert list_mapped_regions() <= other_regions
        np.testing.assert_array_equal(client.augment_bag(SMALL_ROWS, strength=0), SMALL_ROWS)
        assert count_regions(slots) == 2

    other_regions = list_mapped_regions()
    client.augment_bag(SMALL_ROWS, strength=0)
    assert list_mapped_regions() - other_regions
    (child := multiprocessing.get_context("fork").Process(target=check_child)).start()
    child.join(60)
    assert child.exitcode == 0
    client.augment_bag(SMALL_ROWS, strength=0)
    assert count_regions(slots) == 1  # The child has not detached the parent's region.
    pickle.loads(pickle.dumps(client)).augment_bag(SMALL_ROWS, strength=0)
    assert count_regions(slots) == 2


def test_in_place_call_resumes_on_restarted_server(models_directory, expected_rows, monkeypatch):
    address = reserve_address()
    with ExitStack() as stack:
        first_server = stack.enter_context(Server(models_directory, listen=address))

        def restart_server(slot_index):
            if slot_index == 0:  # Later slots hold input, results or a mixture.
                first_server.process.kill()
                first_server.wait_for_exit()
                stack.enter_context(Server(models_directory, listen=address))

        slots, bag = record_slots(monkeypatch, restart_server), ROWS.copy()
        Client(address, connections=1).augment_bag(bag, **OPTIONS, out=bag)
    assert (count_regions(slots), count_items(slots)) == (2, len(ROWS))
    assert_rows_equal(bag, expected_rows)


def test_interrupted_call_does_not_affect_next_call(server, monkeypatch):
    def interrupt_call(slot_index):
        if slot_index == 1:
            raise KeyboardInterrupt

    slots, client = record_slots(monkeypatch, interrupt_call), Client(server.address, connections=1)
    with pytest.raises(KeyboardInterrupt):
        client.augment_bag(ROWS, **OPTIONS)
    np.testing.assert_array_equal(client.augment_bag(ROWS + 1, strength=0), ROWS + 1)
    assert count_regions(slots) == 2


def test_timed_out_call_does_not_affect_next_call(models_directory, slots):
    with Server(models_directory, "--log", "none") as server:
        client = Client(server.address, timeout=1)
        client.augment_bag(SMALL_ROWS, strength=0)
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(Error, match="no progress"):
            client.augment_bag(SMALL_ROWS, **OPTIONS)
        server.process.send_signal(signal.SIGCONT)
        np.testing.assert_array_equal(client.augment_bag(SMALL_ROWS, strength=0), SMALL_ROWS)
    assert count_regions(slots) == 2


def deny_system_call(*arguments):
    raise OSError(errno.EPERM, "denied")


def alter_attachment(alter):
    """Returns a replacement for Region.attach that calls `alter(region, reservation)` around it."""
    attach = _region.Region.attach

    def attach_region(region, reservation, timeout):
        alter(region, reservation)
        yield from attach(region, reservation, timeout)
        alter(region, reservation)

    return attach_region


@pytest.mark.parametrize(
    ("target", "name", "replacement"),
    [
        (_same_host, "read_host_id", lambda: "another host"),
        (_same_host, "is_local_peer", lambda connected_socket: False),
        (_region, "create_sealed_memfd", deny_system_call),
        (_region.Region, "attach", alter_attachment(lambda _, r: setattr(r, "proof", b"other"))),
        (_region.Region, "attach", alter_attachment(lambda _, r: setattr(r, "ticket", b"other"))),
        # As on another replica behind a proxy.
        (_region.Region, "attach", alter_attachment(lambda r, _: setattr(r, "region_id", b"1"))),
    ],
)
def test_unavailable_transport_falls_back_to_grpc(
    server, grpc_client, slots, monkeypatch, target, name, replacement
):
    monkeypatch.setattr(target, name, replacement)
    bag = SMALL_ROWS.copy()
    Client(server.address, retry_for=0).augment_bag(bag, **OPTIONS, out=bag)
    assert_rows_equal(bag, grpc_client.augment_bag(SMALL_ROWS, **OPTIONS))
    tiles = Client(server.address, retry_for=0).stylize_tiles(TILES[:2], view="hed", seed=1)
    np.testing.assert_array_equal(tiles, grpc_client.stylize_tiles(TILES[:2], view="hed", seed=1))
    assert slots == []


def test_calls_beyond_region_quota_use_grpc(models_directory, slots):
    with Server(models_directory, "--log", "none") as server:
        clients = [Client(server.address) for _ in range(40)]
        for client in clients:
            np.testing.assert_array_equal(client.augment_bag(SMALL_ROWS, strength=0), SMALL_ROWS)
    assert 0 < count_regions(slots) < len(clients)

"""The Python client's CUDA IPC transport, on a GPU and with a mock driver on host memory."""

import ctypes
import gc
import os
import shutil
import socket
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from program import run_tool
from regions import count_items, record_slots
from slideaug import Client, Prefetcher, _arrays, _client, _cuda_region, _region, _ring, _same_host
from slideaug._http2 import Http2Connection

ROWS = torch.from_numpy(4 * np.random.default_rng(0).random((30_001, 24), np.float32))
TILES = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (40, 3, 96, 128), np.uint8))
OPTIONS = {"seed": 1, "strength": 0.05}
MOCK_STREAM_HANDLE = 0x7F12_3456_7890


class CudaRegion(_cuda_region.CudaRegion):
    """Gives the server a memfd, and the mock driver a handle of it."""

    def __init__(self, byte_count, device_index):
        super().__init__(byte_count, device_index)
        assert self.gpu_uuid == 16 * b"\1"
        self.gpu_uuid = b""

    def _send_ticket(self, ticket):
        self._descriptor = _region.create_sealed_memfd(self.byte_count)
        socket.send_fds(self._socket, [ticket], [self._descriptor])

    def _open_memory(self, reply):
        reply.cuda_ipc_handle = struct.pack("qq48x", self._descriptor, self.byte_count)
        try:
            super()._open_memory(reply)
        finally:
            os.close(self._descriptor)


@pytest.fixture(scope="module")
def mock_driver_path(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("no gcc")
    path = tmp_path_factory.mktemp("driver") / "libmock_driver.so"
    run_tool("gcc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("mock_cuda_driver.c"))
    return str(path)


@pytest.fixture
def mock_driver(mock_driver_path, monkeypatch):
    """Makes the client treat CPU tensors as if they were on cuda:0. Yields the driver."""
    monkeypatch.setattr(_cuda_region, "DRIVER_LIBRARY", mock_driver_path)
    monkeypatch.setattr(_same_host, "CudaRegion", CudaRegion)
    monkeypatch.setattr(
        _arrays, "is_on_accepted_device", lambda _, accepts: accepts(torch.device("cuda:0"))
    )
    for module in (_client, _ring):
        monkeypatch.setattr(module, "get_gpu_index", lambda v: 0 if torch.is_tensor(v) else None)
    monkeypatch.setattr(_ring, "get_current_stream_handle", lambda _: MOCK_STREAM_HANDLE)
    driver = ctypes.CDLL(mock_driver_path)
    yield driver
    get_variable(driver, "fails_to_open").value = 0


def get_variable(driver, name):
    return ctypes.c_int.in_dll(driver, name)


@pytest.fixture
def region_device(request, device):
    """A device on which tensors take the CUDA IPC path. Its ring has two slots of 1 MiB."""
    if device == "cpu":
        request.getfixturevalue("mock_driver")
    request.getfixturevalue("monkeypatch").setattr(_ring, "MAX_GPU_REGION_BYTES", 2 << 20)
    return device


@pytest.fixture(scope="module")
def grpc_client(server):
    return Client(server.address, shared_memory=False)


def assert_rows_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-2)


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_bag_equals_grpc_result(
    client, grpc_client, region_device, monkeypatch, dtype, is_in_place
):
    slots, bag = record_slots(monkeypatch), ROWS.to(region_device, dtype, copy=True)
    expected = grpc_client.augment_bag(bag, **OPTIONS)
    result = client.augment_bag(bag, **OPTIONS, out=bag if is_in_place else None)
    assert count_items(slots, "CudaRegion") == len(ROWS)
    assert_rows_equal(result, expected)
    assert torch.equal(bag.cpu(), ROWS.to(dtype)) != is_in_place


def test_generated_seed_reproduces_result(client, region_device):
    bag = ROWS[:300].to(region_device)
    result = client.augment_bag(bag)
    assert_rows_equal(client.augment_bag(bag, seed=client.accepted.seed), result)


@pytest.mark.parametrize(("key", "region_type"), [("a", "CudaRegion"), ("", "HostRegion")])
def test_tiles_equal_grpc_result(client, grpc_client, region_device, monkeypatch, key, region_type):
    slots, tiles = record_slots(monkeypatch), TILES.to(region_device)
    result = client.stylize_tiles(tiles, view="hed", seed=1, key=key)
    assert count_items(slots, region_type) == len(TILES)
    expected = grpc_client.stylize_tiles(tiles, view="hed", seed=1, key=key)
    # A GPU may round differently from the host.
    torch.testing.assert_close(result, expected, rtol=0, atol=int(region_device == "cuda"))


def test_prefetcher_keeps_bags_on_device(client, region_device, monkeypatch):
    slots = record_slots(monkeypatch)
    bags = [ROWS[: 1000 * index].to(region_device) + index for index in range(1, 13)]
    torch.testing.assert_close(list(Prefetcher(bags, client, strength=0)), bags, rtol=0, atol=0)
    assert count_items(slots, "CudaRegion") == sum(map(len, bags))


def test_cuda_input_is_read_after_work_on_current_stream(client, has_gpu):
    if not has_gpu:
        pytest.skip("no GPU")
    expected = ROWS.cuda()
    bag = torch.zeros_like(expected)
    client.augment_bag(bag, strength=0)  # Attaches the region.
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        result = client.augment_bag(bag.copy_(expected), strength=0, key="a")
    assert torch.equal(result, expected)


def test_copies_follow_current_stream_and_handle_is_closed(server, mock_driver):
    gc.collect()
    open_handle_count = get_variable(mock_driver, "open_handle_count")
    initial_count, client = open_handle_count.value, Client(server.address)
    awaited_stream = ctypes.c_void_p.in_dll(mock_driver, "awaited_stream")
    awaited_stream.value = 0
    assert torch.equal(client.augment_bag(ROWS, strength=0), ROWS)
    assert awaited_stream.value == MOCK_STREAM_HANDLE
    assert open_handle_count.value == initial_count + 1
    del client
    assert open_handle_count.value == initial_count


@pytest.mark.parametrize("failure", ["driver", "handle", "server"])
def test_unavailable_ipc_falls_back_to_host_region(client, mock_driver, monkeypatch, failure):
    if failure == "driver":
        monkeypatch.setattr(_cuda_region, "DRIVER_LIBRARY", "libmissing_driver.so")
    elif failure == "handle":
        get_variable(mock_driver, "fails_to_open").value = 1
    else:  # The server does not have this GPU.
        monkeypatch.setattr(_same_host, "CudaRegion", _cuda_region.CudaRegion)
    slots = record_slots(monkeypatch)
    assert torch.equal(client.augment_bag(ROWS, strength=0), ROWS)
    assert count_items(slots) == len(ROWS)


def test_fallback_during_call_augments_each_row_once(client, grpc_client, mock_driver, monkeypatch):
    def lose_ipc(slot_index):
        if slot_index == 0:
            get_variable(mock_driver, "fails_to_open").value = 1
            monkeypatch.setattr(Http2Connection, "receive_into", fail_once)

    def fail_once(connection, destination):
        monkeypatch.setattr(Http2Connection, "receive_into", receive_into)
        raise ConnectionResetError

    receive_into = Http2Connection.receive_into
    monkeypatch.setattr(_ring, "MAX_GPU_REGION_BYTES", 2 << 20)
    slots, bag = record_slots(monkeypatch, lose_ipc), ROWS.clone()
    client.augment_bag(bag, **OPTIONS, out=bag)
    assert 0 < count_items(slots, "CudaRegion") == len(ROWS) - count_items(slots) < len(ROWS)
    assert_rows_equal(bag, grpc_client.augment_bag(ROWS, **OPTIONS))

"""A region in GPU memory, opened through the CUDA driver API. It needs no PyTorch extension."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from slideaug._region import Region, RegionUnavailableError
from slideaug.v1 import shared_memory_pb2

DRIVER_LIBRARY = "libcuda.so.1"
UUID_BYTES, IPC_HANDLE_BYTES = 16, 64
CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, CU_STREAM_NON_BLOCKING, CU_EVENT_DISABLE_TIMING = 1, 1, 2


class IpcMemoryHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * IPC_HANDLE_BYTES),)


# The parameter types of each function, as in cuda.h. These return without waiting for the GPU and
# keep the GIL, because taking it back from a training loop would cost more than the call.
NON_BLOCKING_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, c_void_p),
}
BLOCKING_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuIpcOpenMemHandle_v2": (POINTER(c_uint64), IpcMemoryHandle, c_uint),
    "cuIpcCloseMemHandle": (c_uint64,),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventDestroy_v2": (c_void_p,),
}


class CudaError(RuntimeError):
    """A function of the CUDA driver failed."""


class Gpu:
    """The primary context of one GPU, which PyTorch uses too and has already initialized."""

    def __init__(self, library_name: str, device_index: int) -> None:
        self._functions: dict[str, Callable[..., int]] = {}
        for library, signatures in (
            (ctypes.PyDLL(library_name), NON_BLOCKING_FUNCTIONS),
            (ctypes.CDLL(library_name), BLOCKING_FUNCTIONS),
        ):
            for name, parameter_types in signatures.items():
                self._functions[name] = function = library[name]
                function.argtypes = parameter_types
        device, uuid, self._context = c_int(), ctypes.create_string_buffer(UUID_BYTES), c_void_p()
        self.call_function("cuDeviceGet", byref(device), device_index)
        self.call_function("cuDeviceGetUuid_v2", uuid, device)
        self.call_function("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.uuid = uuid.raw

    def call_function(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            self._functions["cuGetErrorName"](status, byref(error_name := c_char_p()))
            raise CudaError(f"{name} failed with error {status}: {error_name.value!r}")

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """The thread may have no current context, or that of another GPU."""
        self.call_function("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.call_function("cuCtxPopCurrent_v2", byref(c_void_p()))


@cache
def open_gpu(library_name: str, device_index: int) -> Gpu:
    try:
        return Gpu(library_name, device_index)
    except (OSError, AttributeError, CudaError) as error:
        raise RegionUnavailableError(f"cannot use {library_name}: {error}") from error


class CudaRegion(Region):
    """Copies on a stream of its own, so that the caller's stream never waits for the server."""

    def __init__(self, byte_count: int, device_index: int) -> None:
        self._gpu = open_gpu(DRIVER_LIBRARY, device_index)
        self.gpu_uuid = self._gpu.uuid
        self._address, self._stream, self._event = c_uint64(), c_void_p(), c_void_p()
        super().__init__(byte_count)

    def wait_for_stream(self, stream_handle: int) -> None:
        """Orders all later copies after the work that the CUDA stream holds now."""
        with self._gpu.activate_context():
            self._gpu.call_function("cuEventRecord", self._event, stream_handle)
            self._gpu.call_function("cuStreamWaitEvent", self._stream, self._event, 0)

    def write(self, offset: int, source_address: int, byte_count: int) -> None:
        self._copy_bytes(self._address.value + offset, source_address, byte_count)

    def read(self, offset: int, destination_address: int, byte_count: int) -> None:
        self._copy_bytes(destination_address, self._address.value + offset, byte_count)

    def _copy_bytes(self, destination_address: int, source_address: int, byte_count: int) -> None:
        arguments = (destination_address, source_address, byte_count, self._stream)
        with self._gpu.activate_context():
            self._gpu.call_function("cuMemcpyDtoDAsync_v2", *arguments)
            self._gpu.call_function("cuStreamSynchronize", self._stream)

    def _send_ticket(self, ticket: bytes) -> None:
        self._socket.send(ticket)

    def _open_memory(self, reply: shared_memory_pb2.AttachedRegion) -> None:
        call_function = self._gpu.call_function
        try:
            handle = IpcMemoryHandle.from_buffer_copy(reply.cuda_ipc_handle)
            with self._gpu.activate_context():
                call_function("cuStreamCreate", byref(self._stream), CU_STREAM_NON_BLOCKING)
                call_function("cuEventCreate", byref(self._event), CU_EVENT_DISABLE_TIMING)
                flags = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
                call_function("cuIpcOpenMemHandle_v2", byref(self._address), handle, flags)
        except (CudaError, ValueError) as error:
            raise RegionUnavailableError(f"cannot open cuda_ipc_handle: {error}") from error

    def _close_memory(self, is_owner: bool) -> None:
        if not (is_owner and self._stream):  # A forked child must not call the driver.
            return
        with suppress(CudaError), self._gpu.activate_context():
            for name, handle in (
                ("cuStreamSynchronize", self._stream),  # An interrupted call may have left a copy.
                ("cuIpcCloseMemHandle", self._address),
                ("cuEventDestroy_v2", self._event),
                ("cuStreamDestroy_v2", self._stream),
            ):
                if handle:
                    self._gpu.call_function(name, handle)

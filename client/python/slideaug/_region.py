"""Attaches shared memory regions to a server. See proto/slideaug/v1/shared_memory.proto."""

import ctypes
import mmap
import os
import secrets
import select
import socket
import sys
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from slideaug._event_loop import Wait
from slideaug.v1 import shared_memory_pb2

if sys.platform == "linux":
    import fcntl

SOCKET_NAME_PREFIX = "slideaug-"
MAX_REPLY_BYTES = 4096
# Python exposes these constants only if the C library that it was built with had them.
MFD_CLOEXEC, MFD_ALLOW_SEALING, F_ADD_SEALS, F_SEAL_SHRINK, F_SEAL_GROW = 1, 2, 1033, 2, 4


class RegionUnavailableError(Exception):
    """No region can be used. The caller sends its data in messages instead."""


class RegionRejectedError(Exception):
    """The stream reached a server that does not have its region."""


def read_host_id() -> str:
    boot_id = network_namespace = ""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with suppress(OSError):
        network_namespace = str(Path("/proc/self/ns/net").readlink())
    return boot_id + network_namespace


class Region(ABC):
    """Memory that this process shares with one server. One stream at a time may use it.

    Addresses are those of the caller's memory, on the same device as the region.
    """

    gpu_uuid = b""

    def __init__(self, byte_count: int) -> None:
        self.byte_count = byte_count
        self.region_id = b""
        self._process_id = os.getpid()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        open_regions.add(self)

    def __del__(self) -> None:
        with suppress(AttributeError):  # The constructor failed, or the interpreter is exiting.
            self.close()

    @abstractmethod
    def write(self, offset: int, source_address: int, byte_count: int) -> None:
        """Returns once the server can read the bytes."""

    @abstractmethod
    def read(self, offset: int, destination_address: int, byte_count: int) -> None:
        """Returns once the destination holds the bytes."""

    @abstractmethod
    def _send_ticket(self, ticket: bytes) -> None: ...

    @abstractmethod
    def _open_memory(self, reply: shared_memory_pb2.AttachedRegion) -> None: ...

    @abstractmethod
    def _close_memory(self, is_owner: bool) -> None:
        """`is_owner` is false in a forked child."""

    def attach(
        self, reservation: shared_memory_pb2.ReserveRegionResponse, timeout: float
    ) -> Generator[Wait, None, None]:
        """Raises OSError or RegionUnavailableError on failure."""
        if not reservation.socket_name.startswith(SOCKET_NAME_PREFIX):
            raise RegionUnavailableError(
                f"socket_name must start with {SOCKET_NAME_PREFIX}; got {reservation.socket_name!r}"
            )
        self._socket.connect(f"\0{reservation.socket_name}")
        self._send_ticket(reservation.ticket)
        yield Wait(time.monotonic() + timeout, self._socket.fileno(), select.POLLIN)
        try:
            reply = shared_memory_pb2.AttachedRegion.FromString(self._socket.recv(MAX_REPLY_BYTES))
        except (BlockingIOError, DecodeError):
            raise RegionUnavailableError(f"no valid reply within {timeout} s") from None
        if not (reply.proof and secrets.compare_digest(reply.proof, reservation.proof)):
            raise RegionUnavailableError("the socket's peer did not send the reservation's proof")
        if not reply.region_id:
            raise RegionUnavailableError(reply.error)
        self._open_memory(reply)
        self.region_id = reply.region_id

    def is_attached(self) -> bool:
        """The socket becomes readable when the server detaches the region."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return not poller.poll(0)

    def close(self) -> None:
        """Detaches the region, unless this process only inherited it."""
        if self._socket.fileno() < 0:
            return
        is_owner = self._process_id == os.getpid()
        with self._socket:
            self._close_memory(is_owner)
            if is_owner:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)


class HostRegion(Region):
    """A sealed memfd."""

    _mapping: mmap.mmap | None = None

    def write(self, offset: int, source_address: int, byte_count: int) -> None:
        ctypes.memmove(self._address + offset, source_address, byte_count)  # Releases the GIL.

    def read(self, offset: int, destination_address: int, byte_count: int) -> None:
        ctypes.memmove(destination_address, self._address + offset, byte_count)

    def _send_ticket(self, ticket: bytes) -> None:
        descriptor = create_sealed_memfd(self.byte_count)
        try:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            self._mapping = mmap.mmap(descriptor, self.byte_count, flags)
            self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
            socket.send_fds(self._socket, [ticket], [descriptor])
        finally:
            os.close(descriptor)

    def _open_memory(self, reply: shared_memory_pb2.AttachedRegion) -> None:
        """The memfd is already mapped."""

    def _close_memory(self, is_owner: bool) -> None:
        if self._mapping is not None:
            self._mapping.close()
            del self._address


def create_sealed_memfd(byte_count: int) -> int:
    """Python builds for an old C library, such as conda's, have no os.memfd_create."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "memfd_create"):
        raise RegionUnavailableError("the C library has no memfd_create")
    if (descriptor := libc.memfd_create(b"slideaug", MFD_CLOEXEC | MFD_ALLOW_SEALING)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, byte_count)
        fcntl.fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW)
    except OSError:
        os.close(descriptor)
        raise
    return int(descriptor)


open_regions: weakref.WeakSet[Region] = weakref.WeakSet()


def close_inherited_regions() -> None:
    """A child must not keep its parent's regions mapped, or attached after the parent exits."""
    for region in list(open_regions):
        region.close()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=close_inherited_regions)

"""Decides whether a connection gets a shared memory region, and attaches one."""

import ipaddress
import logging
import socket
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from slideaug._cuda_region import CudaRegion
from slideaug._errors import Error
from slideaug._event_loop import Wait
from slideaug._region import HostRegion, Region, RegionUnavailableError, read_host_id
from slideaug.v1 import shared_memory_pb2

logger = logging.getLogger("slideaug")

ATTACH_TIMEOUT_SECONDS = 10
# How long no new region is requested after a failure. The C++ client uses these values too.
UNSUPPORTED_SUSPENSION_SECONDS, TRANSIENT_SUSPENSION_SECONDS = 60, 1
TRANSIENT_CODES = ("RESOURCE_EXHAUSTED", "UNAVAILABLE", "CANCELLED")

# Sends a serialized ReserveRegionRequest, and returns the serialized response.
ReserveFunction = Callable[[bytes], Generator[Wait, None, bytes]]


class RegionSpec(NamedTuple):
    gpu_index: int | None  # None for host memory.
    min_byte_count: int  # A multiple of 2 MiB.


def is_local_peer(connected_socket: socket.socket) -> bool:
    """Saves a remote client the request. The server makes the exact comparison."""
    if connected_socket.family == socket.AF_UNIX:
        return True
    peer_host = connected_socket.getpeername()[0]
    is_loopback = ipaddress.ip_address(peer_host).is_loopback
    return is_loopback or peer_host == connected_socket.getsockname()[0]


@dataclass
class RegionProvider:
    """Attaches regions for the connections of one process to one address. It is thread-safe."""

    # For each RegionSpec.gpu_index, time.monotonic() values until which the transport counts as
    # unsupported, and until which only the regions that are already attached are used.
    unsupported_until: dict[int | None, float] = field(default_factory=dict)
    exhausted_until: dict[int | None, float] = field(default_factory=dict)
    has_attached_host_region: bool = False

    def is_supported(self, gpu_index: int | None) -> bool:
        is_due = time.monotonic() >= self.unsupported_until.get(gpu_index, 0)
        return is_due and sys.platform == "linux"

    def suspend(self, gpu_index: int | None, reason: Exception) -> None:
        if isinstance(reason, Error) and reason.code in TRANSIENT_CODES:
            deadlines, duration = self.exhausted_until, TRANSIENT_SUSPENSION_SECONDS
        else:
            deadlines, duration = self.unsupported_until, UNSUPPORTED_SUSPENSION_SECONDS
        deadlines[gpu_index] = time.monotonic() + duration
        transport_name = "shared memory" if gpu_index is None else f"CUDA IPC on cuda:{gpu_index}"
        logger.debug("no %s for the next %d s: %s", transport_name, duration, reason)

    def attach_region(
        self, spec: RegionSpec, connected_socket: socket.socket, reserve_region: ReserveFunction
    ) -> Generator[Wait, None, Region | None]:
        """Returns None if the transport is unavailable. Raises only if the connection failed."""
        is_exhausted = time.monotonic() < self.exhausted_until.get(spec.gpu_index, 0)
        if is_exhausted or not self.is_supported(spec.gpu_index):
            return None
        try:
            if not is_local_peer(connected_socket):
                raise RegionUnavailableError("the server is on another host")
            region = yield from create_attached_region(spec, reserve_region)
            self.has_attached_host_region |= spec.gpu_index is None
            return region
        except OSError as error:  # A proxy may close the connection for this method only.
            self.suspend(spec.gpu_index, Error(str(error), "UNAVAILABLE"))
            raise
        except (RegionUnavailableError, Error) as error:
            if isinstance(error, Error) and error.code == "DEADLINE_EXCEEDED":
                raise
            self.suspend(spec.gpu_index, error)
            return None


@contextmanager
def convert_os_errors() -> Iterator[None]:
    """Otherwise the channel would treat them as failures of the connection, and retry."""
    try:
        yield
    except OSError as error:
        raise RegionUnavailableError(f"cannot attach a region: {error}") from error


def create_attached_region(
    spec: RegionSpec, reserve_region: ReserveFunction
) -> Generator[Wait, None, Region]:
    gpu_index, byte_count = spec
    with convert_os_errors():
        region = HostRegion(byte_count) if gpu_index is None else CudaRegion(byte_count, gpu_index)
    request = shared_memory_pb2.ReserveRegionRequest(
        host_id=read_host_id(), byte_count=byte_count, gpu_uuid=region.gpu_uuid
    )
    try:
        response = yield from reserve_region(request.SerializeToString())
        reservation = shared_memory_pb2.ReserveRegionResponse.FromString(response)
        with convert_os_errors():
            yield from region.attach(reservation, ATTACH_TIMEOUT_SECONDS)
    except BaseException:
        region.close()
        raise
    return region

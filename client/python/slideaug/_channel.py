"""Connects to the replicas of a server, pools the connections, and retries interrupted calls."""

import errno
import itertools
import logging
import os
import random
import re
import secrets
import select
import socket
import ssl
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from hpack import HPACKError
from hyperframe.exceptions import HyperframeError

from slideaug._errors import Error
from slideaug._event_loop import Task, Wait
from slideaug._http2 import Http2Connection, Requests, Response
from slideaug._proxy_errors import (
    MAX_RESETS_WITHOUT_RESULT,
    StreamResetError,
    create_repeated_reset_error,
)
from slideaug._region import Region, RegionRejectedError
from slideaug._same_host import RegionProvider, RegionSpec

T = TypeVar("T")

logger = logging.getLogger("slideaug")

CONNECT_TIMEOUT_SECONDS = 10
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS, MAX_BACKOFF_EXPONENT = 0.01, 2, 10
WARNING_FAILURE_COUNT = 8
CALLER_METADATA_KEY = "x-slideaug-caller"  # See proto/transport.h.

# A retry must not advance the global generator, whose state DataLoader workers may also share.
system_random = random.SystemRandom()

CALLER_PREFIX = secrets.token_hex(8)


def get_caller_id() -> str:
    """A forked child inherits the random prefix, so the process ID is appended."""
    return f"{CALLER_PREFIX}{os.getpid():016x}"


@dataclass(frozen=True)
class Tls:
    """TLS settings. `ca`, `cert` and `key` are paths of PEM files.

    Without `ca`, the system's certificate authorities are trusted. `name` is the expected name in
    the server's certificate, and defaults to the host of the address.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    name: str = ""

    def __post_init__(self) -> None:
        if self.key and not self.cert:
            raise ValueError(f"key requires cert; got only key={self.key!r}")


def create_ssl_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca)
    # Python 3.13's strict mode rejects certificates from `openssl req -x509`, which the C++ client
    # accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["h2"])
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key, password="")
    return context


def parse_hosts(address: str) -> list[tuple[str, int]]:
    """Returns the (host, port) pairs of a comma-separated list."""
    pattern = r" *(?:dns:///)?\[?([^/]+?)\]?:(\d+) *"
    matches = [re.fullmatch(pattern, entry) for entry in address.split(",")]
    if not all(matches):
        raise ValueError(f"address must be HOST:PORT or unix:PATH; got {address!r}")
    return [(match[1], int(match[2])) for match in matches if match]


def rotate_list(items: list[T], offset: int) -> list[T]:
    offset %= len(items)
    return items[offset:] + items[:offset]


def compute_backoff(retry_delay: float, failure_count: int) -> float:
    backoff = max(retry_delay, MIN_BACKOFF_SECONDS) * (
        1 << min(failure_count, MAX_BACKOFF_EXPONENT)
    )
    # Jitter keeps the clients of a failed replica from reconnecting simultaneously.
    return min(backoff, MAX_BACKOFF_SECONDS) * system_random.uniform(1, 1.5)


def connect_socket(
    new_socket: socket.socket, socket_address: Any, deadline: float
) -> Generator[Wait, None, None]:
    """Connects `new_socket` without blocking, so that a call's other streams keep running."""
    new_socket.setblocking(False)
    # Repeating connect() reports the result of the pending attempt.
    while (error_number := new_socket.connect_ex(socket_address)) not in (0, errno.EISCONN):
        if error_number not in (errno.EINPROGRESS, errno.EALREADY):
            raise OSError(error_number, os.strerror(error_number))
        if time.monotonic() >= deadline:
            raise TimeoutError("the connection attempt timed out")
        yield Wait(deadline, new_socket.fileno(), select.POLLOUT)


def run_tls_handshake(tls_socket: ssl.SSLSocket, deadline: float) -> Generator[Wait, None, None]:
    while time.monotonic() < deadline:
        try:
            return tls_socket.do_handshake()
        except ssl.SSLWantReadError:
            events = select.POLLIN
        except ssl.SSLWantWriteError:
            events = select.POLLOUT
        yield Wait(deadline, tls_socket.fileno(), events)
    raise TimeoutError("the TLS handshake timed out")


class Call(Protocol):
    """The requests and responses of one gRPC call, over any number of attempts."""

    method: str
    # If set, a retry sends no data until the server accepts the header, because an overloaded
    # server would have to receive the data only to discard it.
    has_header: bool
    region_spec: RegionSpec | None

    def create_requests(self, region: Region | None) -> Requests:
        """Starts an attempt, which must resume at the first missing result."""

    def locate_payload(self, head: memoryview, message_bytes: int) -> memoryview | None:
        """A PayloadLocator."""

    def handle_response(self, response: Response) -> bool:
        """Returns whether it was a result, which resets the backoff and the retry timeout.

        RegionRejectedError repeats the attempt without a region. No other exception is retried.
        """


@dataclass
class UnaryCall:
    method: str
    request: bytes
    response: bytes = b""
    has_header: bool = False
    region_spec: RegionSpec | None = None

    def create_requests(self, region: Region | None) -> Requests:
        yield [self.request]

    def locate_payload(self, head: memoryview, message_bytes: int) -> None:
        return None

    def handle_response(self, response: Response) -> bool:
        self.response = bytes(response.data)
        return False  # A retry restarts the call, so the response is not progress.


class Connection(Http2Connection):
    """Owns its regions, because a region is valid only on the replica that it was attached to."""

    def __init__(self, connected_socket: socket.socket, authority: str) -> None:
        super().__init__(connected_socket, authority)
        # By RegionSpec.gpu_index. A stream removes its region, and returns it only on success.
        self.regions: dict[int | None, Region] = {}

    def close(self) -> None:
        self.shutdown_socket()
        self.regions.clear()


@dataclass
class ConnectionPool:
    """The connections of one process. Each operation is atomic, so threads need no lock."""

    idle_connections: list[Connection] = field(default_factory=list)
    region_provider: RegionProvider = field(default_factory=RegionProvider)
    # A random start keeps the first connections of all processes from going to the same replica.
    round_robin_counter: Iterator[int] = field(
        default_factory=lambda: itertools.count(system_random.getrandbits(32))
    )


@dataclass
class Channel:
    """Runs calls on the replicas at `address`. It has no locks, so it is fork-safe."""

    address: str
    token: str = field(repr=False)
    tls: Tls | None
    stall_timeout: float
    retry_timeout: float
    # Keyed by process ID, because a forked child must not use its parent's sockets.
    pools: dict[int, ConnectionPool] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not (self.token.isascii() and self.token.isprintable()):
            raise ValueError("token must contain only printable ASCII characters")
        self.hosts = [] if self.address.startswith("unix:") else parse_hosts(self.address)
        if self.tls:
            # Reports an invalid PEM file now; later it would look like a connection failure.
            create_ssl_context(self.tls)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "pools": {}}

    def resolve_replicas(
        self, round_robin_index: int
    ) -> Iterator[tuple[str, socket.AddressFamily, Any]]:
        """Yields (host, family, socket address) for every replica, in round-robin order."""
        if not self.hosts:
            yield "localhost", socket.AF_UNIX, self.address.removeprefix("unix:")
            return
        for host, port in rotate_list(self.hosts, round_robin_index):
            with suppress(socket.gaierror):
                # Sorted, because a DNS server may shuffle its records.
                records = sorted(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
                records = rotate_list(records, round_robin_index // len(self.hosts))
                for family, *_, socket_address in records:
                    yield host, family, socket_address

    def open_connection(self, round_robin_index: int) -> Generator[Wait, None, Connection]:
        """Returns a connection to the first replica that accepts one."""
        connect_timeout = min(CONNECT_TIMEOUT_SECONDS, self.stall_timeout)
        last_error = OSError("cannot resolve the host name")
        for host, family, socket_address in self.resolve_replicas(round_robin_index):
            with socket.socket(family) as new_socket:
                try:
                    deadline = time.monotonic() + connect_timeout
                    yield from connect_socket(new_socket, socket_address, deadline)
                except OSError as error:
                    last_error = error
                    continue
                if self.hosts:
                    new_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if not self.tls:
                    return Connection(new_socket.dup(), host)
                server_name = self.tls.name or host
                tls_socket = create_ssl_context(self.tls).wrap_socket(
                    new_socket, server_hostname=server_name, do_handshake_on_connect=False
                )
            connection = Connection(tls_socket, server_name)
            yield from run_tls_handshake(tls_socket, time.monotonic() + connect_timeout)
            return connection
        raise last_error

    def get_pool(self) -> ConnectionPool:
        process_id = os.getpid()
        return self.pools.get(process_id) or self.pools.setdefault(process_id, ConnectionPool())

    def run_stream(
        self, connection: Connection, call: Call, region: Region | None, is_retry: bool
    ) -> Generator[Response | Wait, None, None]:
        metadata = {CALLER_METADATA_KEY: get_caller_id()}
        if self.token:
            metadata["authorization"] = f"Bearer {self.token}"
        return connection.run_stream(
            f"/slideaug.v1.Augmentation/{call.method}",
            metadata,
            call.create_requests(region),
            self.stall_timeout,
            call.has_header and is_retry,
            call.locate_payload,
        )

    def take_region(
        self, connection: Connection, spec: RegionSpec
    ) -> Generator[Wait, None, Region | None]:
        """Returns the connection's region or a new one, or None if none can be attached."""
        if region := connection.regions.pop(spec.gpu_index, None):
            if region.byte_count >= spec.min_byte_count and region.is_attached():
                return region
            region.close()

        def reserve_region(request: bytes) -> Generator[Wait, None, bytes]:
            call = UnaryCall("ReserveRegion", request)
            for event in self.run_stream(connection, call, None, is_retry=False):
                if isinstance(event, Wait):
                    yield event
                else:
                    call.handle_response(event)
            return call.response

        provider = self.get_pool().region_provider
        return (yield from provider.attach_region(spec, connection.socket, reserve_region))

    def acquire_connection(self, spec: RegionSpec | None) -> Generator[Wait, None, Connection]:
        """Prefers a connection that has a region, because the server limits their number."""
        pool = self.get_pool()
        for connection in pool.idle_connections[::-1] if spec else ():
            if spec and spec.gpu_index in connection.regions:
                with suppress(ValueError):  # Another thread has taken the connection.
                    pool.idle_connections.remove(connection)
                    return connection
        with suppress(IndexError):
            return pool.idle_connections.pop()
        return (yield from self.open_connection(next(pool.round_robin_counter)))

    def run_attempt(
        self, call: Call, region_spec: RegionSpec | None, is_retry: bool
    ) -> Generator[Response | Wait | Error, None, None]:
        """Runs one stream. Yields its responses and Waits and then, if it failed, its Error."""
        pool = self.get_pool()
        connection = region = None
        try:
            connection = yield from self.acquire_connection(region_spec)
            if region_spec:
                region = yield from self.take_region(connection, region_spec)
                if not connection.is_reusable:  # ReserveRegion met a proxy's error or a GOAWAY.
                    connection.close()
                    connection = region = None
                    connection = yield from self.acquire_connection(None)
            yield from self.run_stream(connection, call, region, is_retry)
            if region_spec and region:
                connection.regions[region_spec.gpu_index], region = region, None
        except (OSError, HPACKError, HyperframeError) as error:
            # The idle connections have a similar age and may lead to the same replica.
            pool.idle_connections.clear()
            # Certificate verification errors are not retryable.
            retry_in = None if "certificate" in str(error).lower() else 0
            yield Error(f"no response from server {self.address}: {error}", "UNAVAILABLE", retry_in)
        except Error as error:
            # CANCELLED means that the server terminated the stream, for example during shutdown.
            if error.code in ("UNAVAILABLE", "CANCELLED"):
                error = Error(f"no response from server {self.address}: {error}", "UNAVAILABLE", 0)
            if connection and error.retry_in is not None:
                connection.is_reusable = False  # Another replica may have capacity.
            yield error
        finally:
            if region:
                region.close()  # The server may still write to it.
            if connection and connection.is_reusable:
                pool.idle_connections.append(connection)
            elif connection:
                connection.close()

    def run_with_retry(self, call: Call) -> Task:
        """Runs `call`, with exponential backoff, over as many attempts as it needs."""
        failure_count, reset_count, retry_deadline, region_spec = 0, 0, 0.0, call.region_spec
        while True:
            error, is_accepted = None, False
            try:
                with closing(self.run_attempt(call, region_spec, failure_count > 0)) as events:
                    for event in events:
                        if isinstance(event, Wait):
                            yield event
                        elif isinstance(event, Error):
                            error = event
                        elif call.handle_response(event):
                            failure_count, reset_count, is_accepted = 0, 0, False
                        else:
                            is_accepted = True
            except RegionRejectedError as rejection:
                assert region_spec
                self.get_pool().region_provider.suspend(region_spec.gpu_index, rejection)
                region_spec = None
                continue
            if error is None:
                return
            if error.retry_in is None:
                raise error
            if is_accepted and isinstance(error, StreamResetError) and error.code == "INTERNAL":
                if (reset_count := reset_count + 1) == MAX_RESETS_WITHOUT_RESULT:
                    raise create_repeated_reset_error(error)
            else:
                reset_count = 0
            now = time.monotonic()
            if failure_count == 0:
                retry_deadline = now + self.retry_timeout
            # Servers close connections at --connection-age, so the first disconnect is always
            # retried, without a delay.
            if failure_count > 0 or error.code != "UNAVAILABLE":
                if now >= retry_deadline:
                    raise error
                if failure_count == WARNING_FAILURE_COUNT:
                    logger.warning("waiting for the server: %s", error)
                yield Wait(
                    min(now + compute_backoff(error.retry_in, failure_count), retry_deadline)
                )
            failure_count += 1

"""gRPC over HTTP/2 on a non-blocking socket, with one stream per connection at a time.

grpcio's threads and global state are not fork-safe: after a call, child processes hang
intermittently or always, depending on the version and environment. h2 copies data so often that it
halves the throughput. This module therefore uses only h2's codecs, hpack and hyperframe, and passes
payloads directly to and from the socket.
"""

import select
import socket
import ssl
import struct
import time
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple
from urllib.parse import unquote

import hpack
from hyperframe import frame as frames
from hyperframe.frame import SettingsFrame

from slideaug._errors import Error
from slideaug._event_loop import RESCHEDULE, Wait
from slideaug._proxy_errors import StreamResetError, create_http_error, create_reset_error

# A serialized message as a scatter list. Only its first buffer is copied, so a payload follows it.
MessageBuffers = Sequence[bytes | memoryview]
# None sends the preceding requests, and lets responses arrive before the next request is taken.
Requests = Iterator[MessageBuffers | None]
# Receives the first bytes and the size of a large response. It may return a buffer for the end of
# the response, which must begin within those first bytes.
PayloadLocator = Callable[[memoryview, int], memoryview | None]

CONNECTION_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
FRAME_HEADER = struct.Struct(">IBI")  # length << 8 | type, flags, stream ID.
MESSAGE_PREFIX = struct.Struct(">BI")  # Compression flag, message length.
# The frames of every call are handled without hyperframe, which is slow.
DATA_FRAME, HEADERS_FRAME, WINDOW_UPDATE_FRAME = 0x0, 0x1, 0x8
END_STREAM_FLAG, END_HEADERS_FLAG, PADDED_FLAG = 0x1, 0x4, 0x8
# HTTP/2's defaults, which apply until the server's SETTINGS frame arrives.
DEFAULT_WINDOW_BYTES, DEFAULT_FRAME_BYTES = 65_535, 16_384
RECEIVE_WINDOW_BYTES, MAX_FRAME_BYTES, MAX_MESSAGE_BYTES = 32 << 20, 4 << 20, 64 << 20
MAX_BUFFERS_PER_SEND = 512
READ_AHEAD_BYTES, MIN_DIRECT_READ_BYTES = 32 << 10, 4 << 10
MESSAGE_HEAD_BYTES, MIN_LOCATED_MESSAGE_BYTES = 64, 64 << 10  # For a PayloadLocator.
KEEPALIVE_INTERVAL_SECONDS = 10  # Time without received data after which a ping is sent.
KEEPALIVE_TIMEOUT_SECONDS = 30  # Time without any activity after which the connection has failed.
WOULD_BLOCK_ERRORS = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Response(NamedTuple):
    data: memoryview  # Valid until the next response. It lacks the bytes of `payload`.
    payload: memoryview | None = None  # The buffer from the PayloadLocator.


@lru_cache(maxsize=64)
def encode_header_block(headers: tuple[tuple[str, str], ...]) -> bytes:
    """Disables HPACK's dynamic table, so that the block is valid on any stream and cacheable."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode(headers, huffman=False)


class Http2Connection:
    """Owns a connected, non-blocking socket. Not thread-safe.

    A connection failure raises OSError, HPACKError or HyperframeError.
    """

    def __init__(self, connected_socket: socket.socket, authority: str) -> None:
        self.socket = connected_socket
        self.uses_tls = isinstance(connected_socket, ssl.SSLSocket)
        scheme = "https" if self.uses_tls else "http"
        self.pseudo_headers = {":method": "POST", ":scheme": scheme, ":authority": authority}
        self.header_decoder = hpack.Decoder()
        self.server_settings = {
            SettingsFrame.INITIAL_WINDOW_SIZE: DEFAULT_WINDOW_BYTES,
            SettingsFrame.MAX_FRAME_SIZE: DEFAULT_FRAME_BYTES,
        }
        self.is_reusable = True  # False from the start of a stream until both sides have ended it.
        self.received_goaway = False
        self.connection_send_window = DEFAULT_WINDOW_BYTES
        self.unacknowledged_byte_count = 0  # Received bytes that no WINDOW_UPDATE has covered yet.
        self.message_buffer = memoryview(bytearray())
        self.read_ahead_buffer = memoryview(bytearray(READ_AHEAD_BYTES))
        self.unread_bytes = self.read_ahead_buffer[:0]
        self.is_drained = True  # If set, the socket is not read again until it has been polled.
        self.send_queue: list[bytes | memoryview] = [CONNECTION_PREFACE]

        # State of the current stream.
        self.stream_id = -1
        self.stream_window_delta = 0  # The stream's send window minus INITIAL_WINDOW_SIZE.
        self.received_response = False
        self.response_metadata: dict[str, str] = {}  # Headers and trailers.

        client_settings = {
            SettingsFrame.ENABLE_PUSH: 0,
            SettingsFrame.INITIAL_WINDOW_SIZE: RECEIVE_WINDOW_BYTES,
            SettingsFrame.MAX_FRAME_SIZE: MAX_FRAME_BYTES,
        }
        self.enqueue_frame(SettingsFrame(0, client_settings))
        self.enqueue_frame(frames.WindowUpdateFrame(0, RECEIVE_WINDOW_BYTES))

    def __del__(self) -> None:
        self.socket.close()

    def shutdown_socket(self) -> None:
        """Unlike close(), this notifies the server even if a forked child shares the socket."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def run_stream(
        self,
        path: str,
        metadata: dict[str, str],
        requests: Requests,
        stall_timeout: float,
        wait_for_acceptance: bool = False,
        locate_payload: PayloadLocator | None = None,
    ) -> Generator[Response | Wait, None, None]:
        """Yields each response, and a Wait after each round of I/O.

        Reads and writes are interleaved, so flow control cannot deadlock the stream. With
        `wait_for_acceptance`, only the first request is sent until the first response arrives.
        """
        self.open_stream(path, metadata)
        writer, all_requests_queued = self.write_requests(requests, wait_for_acceptance), False
        reader = self.read_responses(locate_payload)
        read_step = next(reader)
        last_progress_time = last_receive_time = last_ping_time = time.monotonic()
        self.is_drained = True
        while True:
            can_continue = False  # Whether the writer may now be able to queue more data.
            if not (all_requests_queued or self.has_unsent_data()):
                queued_data = next(writer, None)
                all_requests_queued, can_continue = queued_data is None, queued_data is not False
            if self.flush_send_queue() or can_continue:
                last_progress_time, can_continue = time.monotonic(), True
                self.is_drained &= all_requests_queued
            while True:
                if isinstance(read_step, Response):
                    self.received_response = True
                    yield read_step
                    last_progress_time = time.monotonic()
                elif read_step:
                    if not (byte_count := self.receive_into(read_step)):
                        break
                    last_receive_time, can_continue = time.monotonic(), True
                    if read_step := read_step[byte_count:]:
                        continue
                if (next_step := next(reader, None)) is None:
                    # Queued control frames can be sent with the next stream.
                    self.is_reusable = all_requests_queued and not (
                        self.has_unsent_data() or self.received_goaway
                    )
                    return self.raise_for_status()
                read_step = next_step
            if can_continue and not (all_requests_queued or self.has_unsent_data()):
                yield RESCHEDULE
                continue
            now = time.monotonic()
            if now > last_progress_time + stall_timeout:
                message = f"the server made no progress for {stall_timeout} s"
                raise Error(message, "DEADLINE_EXCEEDED")
            if now > max(last_receive_time, last_progress_time) + KEEPALIVE_TIMEOUT_SECONDS:
                raise TimeoutError(f"no keepalive response for {KEEPALIVE_TIMEOUT_SECONDS} s")
            if now > max(last_receive_time, last_ping_time) + KEEPALIVE_INTERVAL_SECONDS:
                self.enqueue_frame(frames.PingFrame(0))
                last_ping_time = now
            events = select.POLLIN | (select.POLLOUT if self.send_queue else 0)
            yield Wait(now + min(1, stall_timeout), self.socket.fileno(), events)
            self.is_drained = False

    def has_unsent_data(self) -> bool:
        """Control frames are queued as bytes, and request data as memoryviews."""
        return memoryview in map(type, self.send_queue)

    def receive_into(self, destination: memoryview) -> int:
        """Returns the number of bytes received, which is 0 if the socket has none.

        Each system call releases the GIL, so small frames share one through a read-ahead buffer.
        """
        if not self.unread_bytes:
            if self.is_drained:
                return 0
            direct_bytes = len(destination) if len(destination) >= MIN_DIRECT_READ_BYTES else 0
            try:
                if not direct_bytes:
                    byte_count = self.socket.recv_into(self.read_ahead_buffer)
                elif self.uses_tls:  # SSLSocket has no recvmsg_into().
                    byte_count = self.socket.recv_into(destination)
                else:
                    byte_count = self.socket.recvmsg_into([destination, self.read_ahead_buffer])[0]
            except WOULD_BLOCK_ERRORS:
                self.is_drained = True
                return 0
            if not byte_count:
                raise ConnectionResetError("the server closed the connection")
            # TLS returns one record at a time, and poll() does not report the data in its buffer.
            self.is_drained = not self.uses_tls and byte_count < direct_bytes + READ_AHEAD_BYTES
            self.unread_bytes = self.read_ahead_buffer[: max(0, byte_count - direct_bytes)]
            if direct_bytes:
                return min(byte_count, direct_bytes)
        received, self.unread_bytes = (
            self.unread_bytes[: len(destination)],
            self.unread_bytes[len(destination) :],
        )
        destination[: len(received)] = received
        return len(received)

    def open_stream(self, path: str, metadata: dict[str, str]) -> None:
        self.stream_id += 2  # Client-initiated streams have odd IDs.
        self.is_reusable = self.received_response = False
        self.stream_window_delta, self.response_metadata = 0, {}
        grpc_headers = {":path": path, "content-type": "application/grpc", "te": "trailers"}
        headers = self.pseudo_headers | grpc_headers | metadata
        header_block = encode_header_block(tuple(headers.items()))
        length_and_type = len(header_block) << 8 | HEADERS_FRAME
        frame_header = FRAME_HEADER.pack(length_and_type, END_HEADERS_FLAG, self.stream_id)
        self.send_queue.append(frame_header + header_block)

    def enqueue_frame(self, frame: frames.Frame) -> None:
        self.send_queue.append(frame.serialize())

    def enqueue_data(self, data: memoryview) -> int:
        """Enqueues the prefix of `data` that flow control permits, and returns its size."""
        initial_window = self.server_settings[SettingsFrame.INITIAL_WINDOW_SIZE]
        stream_send_window = initial_window + self.stream_window_delta
        byte_count = min(len(data), self.connection_send_window, stream_send_window)
        if byte_count <= 0:
            return 0
        # A 1 MiB chunk is 64 frames of the default size, so the work per frame is kept minimal.
        frame_bytes = min(byte_count, self.server_settings[SettingsFrame.MAX_FRAME_SIZE])
        last_frame_offset = (byte_count - 1) // frame_bytes * frame_bytes
        header = FRAME_HEADER.pack(frame_bytes << 8, 0, self.stream_id)
        for offset in range(0, last_frame_offset, frame_bytes):
            self.send_queue += header, data[offset : offset + frame_bytes]
        last_header = FRAME_HEADER.pack((byte_count - last_frame_offset) << 8, 0, self.stream_id)
        self.send_queue += last_header, data[last_frame_offset:byte_count]
        self.connection_send_window -= byte_count
        self.stream_window_delta -= byte_count
        return byte_count

    def write_requests(self, requests: Requests, wait_for_acceptance: bool) -> Iterator[bool]:
        """Each step enqueues the data that flow control permits, and yields True if it did."""
        queued_byte_count = 0
        for buffers in requests:
            if buffers is None:
                yield queued_byte_count > 0
                queued_byte_count = 0
                continue
            prefix = MESSAGE_PREFIX.pack(0, sum(map(len, buffers)))
            for buffer in (prefix + buffers[0], *buffers[1:]):
                remaining = memoryview(buffer)
                while remaining:
                    if byte_count := self.enqueue_data(remaining):
                        remaining = remaining[byte_count:]
                        queued_byte_count += byte_count
                    else:
                        yield queued_byte_count > 0
                        queued_byte_count = 0
            while wait_for_acceptance and not self.received_response:
                yield queued_byte_count > 0
                queued_byte_count = 0
            if queued_byte_count > DEFAULT_WINDOW_BYTES:  # Smaller messages share a system call.
                yield True
                queued_byte_count = 0
        self.send_queue.append(FRAME_HEADER.pack(DATA_FRAME, END_STREAM_FLAG, self.stream_id))

    def flush_send_queue(self) -> bool:
        """Sends until the socket would block. Returns whether any request data was sent."""
        sent_request_data = False
        with suppress(*WOULD_BLOCK_ERRORS):
            while send_queue := self.send_queue:
                if self.uses_tls:  # SSLSocket has no sendmsg().
                    buffers = send_queue[:1]
                    byte_count = self.socket.send(buffers[0])
                else:
                    buffers = send_queue[:MAX_BUFFERS_PER_SEND]
                    byte_count = self.socket.sendmsg(buffers)
                end_offsets = list(accumulate(map(len, buffers)))
                last_index = bisect_left(end_offsets, byte_count)
                sent_request_data |= memoryview in map(type, buffers[: last_index + 1])
                if unsent_byte_count := end_offsets[last_index] - byte_count:
                    send_queue[: last_index + 1] = [
                        memoryview(buffers[last_index])[-unsent_byte_count:]
                    ]
                else:
                    del send_queue[: last_index + 1]
        return sent_request_data

    def read_messages(
        self, locate_payload: PayloadLocator | None
    ) -> Iterator[memoryview | Response]:
        """Like `read_responses`, for the concatenated contents of the DATA frames."""
        prefix = memoryview(bytearray(MESSAGE_PREFIX.size))
        while True:
            yield prefix
            message = self.reserve_message_buffer(MESSAGE_PREFIX.unpack(prefix)[1])
            if locate_payload is None or len(message) < MIN_LOCATED_MESSAGE_BYTES:
                if message:
                    yield message
                yield Response(message)
                continue
            yield (head := message[:MESSAGE_HEAD_BYTES])
            if (payload := locate_payload(head, len(message))) is None:
                yield message[len(head) :]
                yield Response(message)
                continue
            payload_offset = len(message) - len(payload)
            payload[: len(head) - payload_offset] = head[payload_offset:]
            yield payload[len(head) - payload_offset :]
            yield Response(head[:payload_offset], payload)

    def read_responses(
        self, locate_payload: PayloadLocator | None
    ) -> Iterator[memoryview | Response]:
        """Parses frames up to the trailers.

        Yields each buffer that the caller must fill from the socket, and each complete response.
        """
        frame_header = memoryview(bytearray(FRAME_HEADER.size))
        window_increment = memoryview(bytearray(4))
        padding = memoryview(bytearray(256))
        messages = self.read_messages(locate_payload)
        unfilled, header_block, has_ended = next(messages), b"", False
        while header_block or not has_ended:
            yield frame_header
            length_and_type, flags, stream_id = FRAME_HEADER.unpack(frame_header)
            frame_bytes, frame_type = divmod(length_and_type, 256)
            if (frame_type, frame_bytes) == (WINDOW_UPDATE_FRAME, len(window_increment)):
                yield window_increment
                self.increase_send_window(stream_id, int.from_bytes(window_increment, "big"))
                continue
            if (frame_type, stream_id) != (DATA_FRAME, self.stream_id):
                if frame_bytes > MAX_FRAME_BYTES or frame_type == DATA_FRAME:
                    raise ConnectionAbortedError("the peer is not a gRPC server, or requires TLS")
                frame = None
                if (frame_type, flags & ~END_STREAM_FLAG) != (HEADERS_FRAME, END_HEADERS_FLAG):
                    frame = frames.Frame.parse_frame_header(frame_header)[0]
                yield (frame_body := memoryview(bytearray(frame_bytes)))
                if frame:
                    frame.parse_body(frame_body)
                    if not isinstance(frame, frames.HeadersFrame | frames.ContinuationFrame):
                        self.handle_control_frame(frame)
                        continue
                    frame_body = memoryview(frame.data)
                header_block += frame_body
                has_ended |= frame_type == HEADERS_FRAME and bool(flags & END_STREAM_FLAG)
                if flags & END_HEADERS_FLAG:
                    headers, header_block = self.header_decoder.decode(header_block), b""
                    self.response_metadata.update(headers)  # type: ignore[arg-type]
                    if "grpc-status" in self.response_metadata:
                        return
                    self.raise_for_http_status()
                continue
            self.acknowledge_bytes(frame_bytes)
            has_ended, padding_bytes = bool(flags & END_STREAM_FLAG), 0
            if flags & PADDED_FLAG:
                yield padding[:1]
                padding_bytes = padding[0]
                if (frame_bytes := frame_bytes - 1 - padding_bytes) < 0:
                    raise ConnectionAbortedError("a DATA frame is shorter than its padding")
            while frame_bytes:
                assert isinstance(unfilled, memoryview)
                yield (fragment := unfilled[:frame_bytes])
                frame_bytes -= len(fragment)
                if not (unfilled := unfilled[len(fragment) :]):
                    while isinstance(unfilled := next(messages), Response):
                        yield unfilled
            if padding_bytes:
                yield padding[:padding_bytes]

    def reserve_message_buffer(self, byte_count: int) -> memoryview:
        if byte_count > MAX_MESSAGE_BYTES:
            message = f"response size must be at most {MAX_MESSAGE_BYTES} bytes; got {byte_count}"
            raise Error(message, "RESOURCE_EXHAUSTED")
        if byte_count > len(self.message_buffer):
            self.message_buffer = memoryview(bytearray(byte_count))
        return self.message_buffer[:byte_count]

    def acknowledge_bytes(self, byte_count: int) -> None:
        """Replenishes the connection's and the stream's receive windows, in large increments."""
        self.unacknowledged_byte_count += byte_count
        if (increment := self.unacknowledged_byte_count) > RECEIVE_WINDOW_BYTES // 4:
            for stream_id in (0, self.stream_id):
                self.enqueue_frame(frames.WindowUpdateFrame(stream_id, increment))
            self.unacknowledged_byte_count = 0

    def increase_send_window(self, stream_id: int, byte_count: int) -> None:
        if stream_id == 0:
            self.connection_send_window += byte_count
        elif stream_id == self.stream_id:
            self.stream_window_delta += byte_count

    def handle_control_frame(self, frame: frames.Frame) -> None:
        match frame:
            case SettingsFrame() if "ACK" not in frame.flags:
                self.server_settings.update(frame.settings)
                self.enqueue_frame(SettingsFrame(0, flags=["ACK"]))
            case frames.PingFrame() if "ACK" not in frame.flags:
                self.enqueue_frame(frames.PingFrame(0, frame.opaque_data, flags=["ACK"]))
            case frames.RstStreamFrame() if frame.stream_id == self.stream_id:
                raise create_reset_error(frame.error_code)
            case frames.GoAwayFrame():
                self.received_goaway = True
                if frame.last_stream_id < self.stream_id:
                    raise ConnectionResetError("the server closed the connection")

    def raise_for_http_status(self) -> None:
        """Raises an exception if the body is not gRPC messages, such as a proxy's error page."""
        http_status = self.response_metadata.get(":status", "")
        content_type = self.response_metadata.get("content-type", "")
        is_grpc = http_status == "200" and content_type.startswith("application/grpc")
        if not is_grpc and not http_status.startswith("1"):
            raise create_http_error(http_status)

    def raise_for_status(self) -> None:
        """Raises an exception unless the finished stream's gRPC status is OK."""
        metadata = self.response_metadata
        if "grpc-status" not in metadata:
            raise StreamResetError("the stream ended without a gRPC status", "INTERNAL", 0)
        if status_code := int(metadata["grpc-status"]):
            retry_delay_ms = metadata.get("grpc-retry-pushback-ms")
            retry_in = int(retry_delay_ms) / 1000 if retry_delay_ms else None
            raise Error.of(status_code, unquote(metadata.get("grpc-message", "")), retry_in)

"""Both clients behind nginx, and against an HTTP/2 peer that sends what other proxies may."""

import itertools
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import hpack
import numpy as np
import pytest
from hyperframe import frame as frames
from nginx import run_nginx
from program import Server, augment_rows, reserve_address, wait_until
from regions import count_items, record_slots
from slideaug import Client, Error
from slideaug.v1 import bag_pb2

ROW = np.array([[1, 2, 3]], np.float32)


def augment_in_python(address, rows, retry_seconds=60):
    return Client(address, retry_for=retry_seconds, shared_memory=False).augment_bag(rows, seed=1)


def augment_in_cpp(address, rows, retry_seconds=60):
    try:
        flags = ("--server", address, "--no-shared-memory", "--retry-for", retry_seconds)
        return augment_rows(rows, *flags, "--seed", 1)
    except AssertionError as error:
        raise Error(str(error)) from None


with_both_clients = pytest.mark.parametrize("augment", [augment_in_python, augment_in_cpp])


@contextmanager
def run_proxy(directory, upstream, directives):
    """Yields the proxy's address."""
    address = reserve_address()
    location = f"location / {{ grpc_pass grpc://{upstream}; }}"
    with run_nginx(directory, f"{directives} server {{ listen {address}; http2 on; {location} }}"):
        yield address


@pytest.fixture(scope="module")
def large_bag(models_directory):
    return np.tile(np.load(models_directory / "bag.npy"), (10, 1))  # 5.5 MiB.


def test_both_clients_resume_behind_nginx(models_directory, client, large_bag, tmp_path):
    upstream = reserve_address()
    with (
        run_proxy(tmp_path, upstream, "client_max_body_size 0;") as address,
        ThreadPoolExecutor(2) as executor,
    ):
        with Server(models_directory, "--threads", 1, listen=upstream) as first_server:
            futures = [
                executor.submit(augment, address, large_bag)
                for augment in (augment_in_python, augment_in_cpp)
            ]

            def are_both_clients_streaming():
                metrics = first_server.scrape_metrics()
                # Each client splits the bag in two.
                return metrics["slideaug_active_requests", "AugmentBag"] > 2

            wait_until(are_both_clients_streaming)
        with Server(models_directory, listen=upstream) as second_server:
            results = [future.result(120) for future in futures]
            assert second_server.scrape_metrics()["slideaug_rows_total", "bags"] > 0
    np.testing.assert_allclose(results, [client.augment_bag(large_bag, seed=1)] * 2, atol=1e-3)


@with_both_clients
def test_nginx_body_size_limit_is_named(server, large_bag, tmp_path, augment):
    with (
        run_proxy(tmp_path, server.address, "") as address,
        pytest.raises(Error, match=r"HTTP status 413.*client_max_body_size 0"),
    ):
        augment(address, large_bag, retry_seconds=600)


def test_shared_memory_works_behind_nginx(server, large_bag, tmp_path, monkeypatch):
    slots = record_slots(monkeypatch)
    with run_proxy(tmp_path, server.address, "") as address:
        np.testing.assert_array_equal(Client(address).augment_bag(large_bag, strength=0), large_bag)
    assert count_items(slots) == len(large_bag)


def test_region_on_another_replica_falls_back_to_grpc(
    models_directory, server, large_bag, tmp_path, monkeypatch
):
    slots, bag = record_slots(monkeypatch), large_bag.copy()
    with Server(models_directory) as other_server:
        # nginx alternates between them, so the stream does not reach the region's server.
        replicas = (
            f"upstream replicas {{ server {server.address}; server {other_server.address}; }}"
        )
        with run_proxy(tmp_path, "replicas", f"client_max_body_size 0; {replicas}") as address:
            Client(address, connections=1, retry_for=0).augment_bag(bag, strength=0, out=bag)
    np.testing.assert_array_equal(bag, large_bag)
    assert slots == []


def encode_headers(stream_id, headers, *flags, **options):
    block = hpack.Encoder().encode([(*header, True) for header in headers.items()])
    return frames.HeadersFrame(stream_id, block, flags=["END_HEADERS", *flags], **options)


def create_http_response(status):
    return lambda stream_id: [
        encode_headers(stream_id, {":status": str(status), "content-type": "text/html"}),
        frames.DataFrame(stream_id, b"<html>error</html>", flags=["END_STREAM"]),
    ]


def create_reset_response(error_code):
    return lambda stream_id: [frames.RstStreamFrame(stream_id, error_code)]


def create_bag_response(stream_id, pad_length=0, pads_headers=True):
    """Returns -ROW, in DATA frames of 7 bytes."""
    body = b""
    for fields in ({"accepted": {}}, {"chunk": {"rows": (-ROW).tobytes()}}):
        message = bag_pb2.AugmentBagResponse(**fields).SerializeToString()
        body += struct.pack(">BI", 0, len(message)) + message
    flags, padding = ["PADDED"] if pad_length else [], {"pad_length": pad_length}
    header_flags, header_padding = (flags, padding) if pads_headers else ([], {})
    headers = {":status": "200", "content-type": "application/grpc"}
    return [
        encode_headers(stream_id, headers, *header_flags, **header_padding),
        *(
            frames.DataFrame(stream_id, body[offset : offset + 7], flags=flags, **padding)
            for offset in (len(body), *range(0, len(body), 7))
        ),
        encode_headers(
            stream_id, {"grpc-status": "0"}, "END_STREAM", *header_flags, **header_padding
        ),
    ]


@contextmanager
def run_http2_peer(*responses):
    """Answers consecutive streams with `responses`, repeating the last, and yields its address.

    A response maps a stream ID to frames. Those after the third, which follow a bag's Accepted
    message, are sent once the request has ended; a request without rows gets only the trailers.
    """
    next_responses = itertools.chain(responses, itertools.repeat(responses[-1]))

    def serve_connection(connection):
        with connection, connection.makefile("rb") as reader, suppress(OSError):
            reader.read(24)  # The connection preface.
            connection.sendall(frames.SettingsFrame(0).serialize())
            deferred_frames, request_body = [], b""
            while len(header := reader.read(9)) == 9:
                frame, length = frames.Frame.parse_frame_header(memoryview(header))
                request_body += reader.read(length)
                replies = []
                if isinstance(frame, frames.SettingsFrame) and "ACK" not in frame.flags:
                    replies = [frames.SettingsFrame(0, flags=["ACK"])]
                elif isinstance(frame, frames.HeadersFrame):
                    replies = next(next_responses)(frame.stream_id)
                    replies, deferred_frames, request_body = replies[:3], replies[3:], b""
                elif "END_STREAM" in frame.flags:
                    replies = deferred_frames[0 if ROW.tobytes() in request_body else -1 :]
                connection.sendall(b"".join(reply.serialize() for reply in replies))

    def accept_connections():
        with suppress(OSError):
            while True:
                connections.append(listener.accept()[0])
                executor.submit(serve_connection, connections[-1])

    connections = []
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(32) as executor:
        executor.submit(accept_connections)
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            for open_socket in (listener, *connections):
                with suppress(OSError):
                    open_socket.shutdown(socket.SHUT_RDWR)


@with_both_clients
@pytest.mark.parametrize(
    "responses",
    [
        [create_http_response(status) for status in (429, 502, 503, 504)],
        [create_reset_response(error_code) for error_code in (0, 1, 2, 2, 7, 8)],
    ],
    ids=["statuses", "resets"],
)
def test_transient_proxy_errors_are_retried(augment, responses):
    with run_http2_peer(*responses, create_bag_response) as address:
        np.testing.assert_array_equal(augment(address, ROW), -ROW)


@pytest.mark.parametrize(
    ("response", "expected_code"),
    [
        (create_http_response(400), "INTERNAL"),
        (create_http_response(401), "UNAUTHENTICATED"),
        (create_http_response(403), "PERMISSION_DENIED"),
        (create_http_response(404), "UNIMPLEMENTED"),
        (create_http_response(500), "UNKNOWN"),
        (create_http_response(200), "UNKNOWN"),
        (create_reset_response(12), "PERMISSION_DENIED"),
    ],
)
def test_permanent_proxy_error_is_not_retried(response, expected_code):
    with (
        run_http2_peer(response, create_bag_response) as address,
        pytest.raises(Error) as error_info,
    ):
        augment_in_python(address, ROW)
    assert (error_info.value.code, error_info.value.retry_in) == (expected_code, None)


@with_both_clients
def test_http_status_413_is_named(augment):
    with (
        run_http2_peer(create_http_response(413), create_bag_response) as address,
        pytest.raises(Error, match=r"too large \(HTTP status 413\).*client_max_body_size 0"),
    ):
        augment(address, ROW)


@with_both_clients
@pytest.mark.parametrize("pad_length", [1, 255])
def test_padded_frames_are_accepted(augment, pad_length, monkeypatch):
    monkeypatch.setenv("GRPC_EXPERIMENTS", "ph2_client")
    with run_http2_peer(partial(create_bag_response, pad_length=pad_length)) as address:
        np.testing.assert_array_equal(augment(address, ROW, retry_seconds=0), -ROW)


def test_cpp_client_names_remedy_for_padded_frames():
    with (
        run_http2_peer(partial(create_bag_response, pad_length=9, pads_headers=False)) as address,
        pytest.raises(Error, match="GRPC_EXPERIMENTS=ph2_client"),
    ):
        augment_in_cpp(address, ROW, retry_seconds=0)

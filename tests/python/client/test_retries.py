"""What the Python client retries, and what it sends when it does."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from fake_server import echo_rows, run_fake_server
from grpc import StatusCode
from slideaug import Client, Error
from slideaug._http2 import Http2Connection

ROWS = np.random.default_rng(0).random((200, 24), np.float32)


def abort_as_overloaded(context):
    context.set_trailing_metadata([("grpc-retry-pushback-ms", "20")])
    context.abort(StatusCode.RESOURCE_EXHAUSTED, "overloaded")


def test_only_a_retry_withholds_data_until_acceptance():
    data_preceded_acceptance = []

    def handle_stream(header, data_requests, context):
        is_first_attempt = not data_preceded_acceptance
        first_request = executor.submit(next, data_requests)
        wait([first_request], timeout=30 if is_first_attempt else 0.3)
        data_preceded_acceptance.append(first_request.done())
        if is_first_attempt:
            abort_as_overloaded(context)
        yield {"accepted": {}}
        yield from echo_rows(header, [first_request.result(), *data_requests])

    with ThreadPoolExecutor(1) as executor, run_fake_server(handle_stream) as address:
        np.testing.assert_array_equal(Client(address).augment_bag(ROWS), ROWS)
    assert data_preceded_acceptance == [True, False]


def test_retry_resumes_at_first_missing_row():
    row_ranges = []

    def handle_stream(header, data_requests, context):
        row_ranges.append((header.first_row, header.rows))
        yield {"accepted": {}}
        responses = echo_rows(header, data_requests)
        if len(row_ranges) == 1:
            yield next(responses)
            abort_as_overloaded(context)
        yield from responses

    with run_fake_server(handle_stream) as address:
        np.testing.assert_array_equal(Client(address).augment_bag(ROWS), ROWS)
    assert row_ranges == [(0, 200), (64, 136)]


def negate_rows(header, data_requests, context):
    yield {"accepted": {}}
    for response in echo_rows(header, data_requests):
        response["chunk"]["rows"] = (-np.frombuffer(response["chunk"]["rows"], "f4")).tobytes()
        yield response


@pytest.mark.parametrize("is_in_place", [False, True])
def test_retry_within_a_response_sends_original_rows(monkeypatch, is_in_place):
    receive_into, reset_count = Http2Connection.receive_into, 0

    def reset_after_first_payload(connection, destination):
        nonlocal reset_count
        byte_count = receive_into(connection, destination)
        if byte_count > 1000 and reset_count == 0:
            reset_count += 1
            raise ConnectionResetError
        return byte_count

    monkeypatch.setattr(Http2Connection, "receive_into", reset_after_first_payload)
    expected = -(bag := np.tile(ROWS, (50, 1)))
    with run_fake_server(negate_rows) as address:
        result = Client(address).augment_bag(bag, out=bag if is_in_place else None)
    assert reset_count == 1
    np.testing.assert_array_equal(result, expected)


def test_partitions_run_on_calling_thread_at_thread_limit(monkeypatch):
    start_thread = threading.Thread.start

    def start_other_thread(thread):
        if thread.name == "slideaug":
            raise RuntimeError("can't start new thread")
        start_thread(thread)

    monkeypatch.setattr(threading.Thread, "start", start_other_thread)
    bag = np.tile(ROWS, (500, 1))
    with run_fake_server(negate_rows) as address:
        np.testing.assert_array_equal(Client(address).augment_bag(bag), -bag)


def test_overload_error_reports_retry_delay():
    with (
        run_fake_server(lambda header, requests, context: abort_as_overloaded(context)) as address,
        pytest.raises(Error, match="overloaded") as error_info,
    ):
        Client(address, retry_for=0).augment_bag(ROWS)
    assert (error_info.value.code, error_info.value.retry_in) == ("RESOURCE_EXHAUSTED", 0.02)


def test_tile_error_reports_retry_delay_and_is_not_retried():
    headers = []

    def handle_stream(header, data_requests, context):
        headers.append(header)
        yield {"accepted": {}}
        error = {"code": 8, "message": "out of memory", "retry_delay_ms": 200}
        for request in data_requests:
            yield {"tile": {"index": request.tile.index, "error": error}}

    with (
        run_fake_server(handle_stream, "StylizeTile") as address,
        pytest.raises(Error, match="tile 0: out of memory") as error_info,
    ):
        Client(address).stylize_tiles(np.zeros((2, 8, 8, 3), np.uint8))
    assert (error_info.value.code, error_info.value.retry_in) == ("RESOURCE_EXHAUSTED", 0.2)
    assert len(headers) == 1

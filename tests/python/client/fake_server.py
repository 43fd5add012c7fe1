"""An in-process gRPC server whose behaviour each test supplies."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from slideaug.v1 import bag_pb2, tile_pb2

MESSAGE_TYPES = {
    "AugmentBag": (bag_pb2.AugmentBagRequest, bag_pb2.AugmentBagResponse),
    "StylizeTile": (tile_pb2.StylizeTileRequest, tile_pb2.StylizeTileResponse),
}


@contextmanager
def run_fake_server(handle_stream, method="AugmentBag"):
    """Yields the server's address.

    `handle_stream(header, data_requests, context)` yields the fields of each response as a dict.
    """
    request_type, response_type = MESSAGE_TYPES[method]
    handler = grpc.stream_stream_rpc_method_handler(
        lambda requests, context: handle_stream(next(requests).header, requests, context),
        request_type.FromString,
        lambda fields: response_type(**fields).SerializeToString(),
    )
    service = grpc.method_handlers_generic_handler("slideaug.v1.Augmentation", {method: handler})
    with ThreadPoolExecutor(8) as executor:
        server = grpc.server(executor, [service], options=[("grpc.so_reuseport", 0)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(grace=None).wait()


def echo_rows(header, data_requests):
    """Yields one response per request, with the request's float32 rows."""
    row_index = header.first_row
    for request in data_requests:
        yield {"chunk": {"first_row": row_index, "rows": request.rows}}
        row_index += len(request.rows) // (4 * header.width)

"""A raw gRPC client, which can send requests that slideaug's clients never would."""

import itertools
import tempfile
from contextlib import suppress
from functools import cache

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from program import REPOSITORY_ROOT, limit_timeout, run_tool

CALL_TIMEOUT_SECONDS = 600


@cache
def load_message_classes():
    """Maps each full message name to its class."""
    with tempfile.NamedTemporaryFile() as file:
        sources = ["slideaug/v1/augmentation.proto", "grpc/health/v1/health.proto"]
        flags = ("--include_imports", "-o", file.name)
        run_tool("protoc", *flags, *sources, cwd=REPOSITORY_ROOT / "proto")
        descriptors = descriptor_pb2.FileDescriptorSet.FromString(file.read())
    return message_factory.GetMessages(descriptors.file)


def _get_request_and_response_classes(name_prefix):
    return (load_message_classes()[name_prefix + suffix] for suffix in ("Request", "Response"))


def open_channel(address):
    """Returns a channel that does not share its TCP connection with other channels."""
    options = [
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
    ]
    return grpc.insecure_channel(address, options)


def start_call(channel, method, header, requests, **options):
    """Starts a streaming call. `header` and each element of `requests` are dicts of fields."""
    request_class, response_class = _get_request_and_response_classes(f"slideaug.v1.{method}")
    stub = channel.stream_stream(
        f"/slideaug.v1.Augmentation/{method}",
        request_class.SerializeToString,
        response_class.FromString,
    )
    all_requests = itertools.chain([{"header": header}], requests)
    messages = (request_class(**fields) for fields in all_requests)
    return stub(messages, **{"timeout": limit_timeout(CALL_TIMEOUT_SECONDS), **options})


def start_bag_call(channel, chunks, row_count, feature_count, header=(), **options):
    header = {
        "element_type": "ELEMENT_TYPE_FLOAT32",
        "rows": row_count,
        "width": feature_count,
        "randomness": {"seed": 0},
        **dict(header),
    }
    requests = ({"rows": chunk.tobytes()} for chunk in chunks)
    return start_call(channel, "AugmentBag", header, requests, **options)


def start_repeated_bag_call(channel, chunk, chunk_count, header=(), **options):
    """Starts a call whose bag is `chunk`, repeated `chunk_count` times."""
    chunks = itertools.repeat(chunk, chunk_count)
    row_count, feature_count = chunk_count * len(chunk), chunk.shape[1]
    return start_bag_call(channel, chunks, row_count, feature_count, header, **options)


def augment_chunk(channel, chunk, **header):
    responses = start_repeated_bag_call(channel, chunk, 1, header)
    data = b"".join(response.chunk.rows for response in responses)
    return np.frombuffer(data, np.float32).reshape(chunk.shape)


def start_tile_call(channel, tile_size, tile_count, header=(), **options):
    pixels = np.random.default_rng(0).bytes(3 * tile_size * tile_size)
    image = {"encoding": "ENCODING_RGB", "width": tile_size, "height": tile_size, "data": pixels}
    requests = ({"tile": {"index": index, "image": image}} for index in range(tile_count))
    header = {"randomness": {"seed": 0}, **dict(header)}
    return start_call(channel, "StylizeTile", header, requests, **options)


def finish_call(call):
    """Reads all responses, and returns the name of the final status code."""
    with suppress(grpc.RpcError):
        for _ in call:
            pass
    return call.code().name


def is_serving(address, service=""):
    request_class, response_class = _get_request_and_response_classes("grpc.health.v1.HealthCheck")
    with open_channel(address) as channel:
        check_health = channel.unary_unary(
            "/grpc.health.v1.Health/Check",
            request_class.SerializeToString,
            response_class.FromString,
        )
        response = check_health(request_class(service=service), timeout=30)
    return response.status == response_class.SERVING

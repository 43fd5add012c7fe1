"""The Client class: the remote calls behind the methods of Backend."""

import os
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message

from slideaug._arrays import EncodedImage, Rows, TileBatch, is_tensor, view_as_array, view_as_tensor
from slideaug._backend import Backend, EmbeddedTiles, WhiteningArrays
from slideaug._bag_stream import MAX_HOST_CHUNK_ROW_COUNT, BagStream
from slideaug._channel import Channel, Tls, UnaryCall
from slideaug._errors import Error
from slideaug._event_loop import count_usable_cores, run_tasks
from slideaug._output_pool import OutputPool
from slideaug._region import RegionUnavailableError
from slideaug._requests import BagOptions, Randomness, TileOptions
from slideaug._ring import RingTransfer, get_gpu_index
from slideaug._streaming_call import (
    Partition,
    check_model_consistency,
    create_partitions,
    get_latest_acceptance,
    run_streams,
)
from slideaug._tile_streams import MAX_SHARED_TILE_COUNT, EmbedStream, ImageStream, TileBatchStream
from slideaug.v1 import augmentation_pb2, bag_pb2, embed_pb2, model_pb2

Response = TypeVar("Response", bound=Message)

MIN_SHARED_PARTITION_BYTES = 4 << 20  # The C++ client uses this value too.


class Client(Backend):
    """Client for a slideaug server. It is thread-safe, fork-safe and picklable.

    Equal `seed`, `key` and `epoch` give equal results. Without `seed`, each call generates one.

    Args:
        address: unix:PATH, or a comma-separated list of HOST:PORT.
        token: The bearer token. Defaults to $SLIDEAUG_TOKEN.
        tls: Enables TLS.
        timeout: Seconds without progress after which a call raises Error.
        retry_for: Seconds for which a call is retried if the server is unreachable or overloaded,
            or the connection is lost. A retry resumes at the first missing result.
        connections: The maximum number of connections, per entry of `address`, across which
            `augment_bag` and `stylize_tiles` split a large input.
        shared_memory: Whether to exchange bags and batches of tiles with a server on the same host
            through shared memory, or CUDA IPC for tensors on a GPU, wherever that is possible.
    """

    _is_asynchronous = False  # So the reported seed alone reproduces any call.

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float = 300,
        retry_for: float = 60,
        connections: int = 4,
        shared_memory: bool = True,
    ) -> None:
        if not isinstance(connections, int) or connections < 1:
            raise ValueError(f"connections must be a positive integer; got {connections!r}")
        if not timeout > 0:
            raise ValueError(f"timeout must be positive; got {timeout!r}")
        if not retry_for >= 0:
            raise ValueError(f"retry_for must be non-negative; got {retry_for!r}")
        if not isinstance(shared_memory, bool):
            raise TypeError(f"shared_memory must be True or False; got {shared_memory!r}")
        token = os.environ.get("SLIDEAUG_TOKEN", "") if token is None else token
        self._channel = Channel(address, token.strip(), tls, timeout, retry_for)
        self._connection_count = connections * max(1, len(self._channel.hosts))
        self._uses_shared_memory = shared_memory
        self._output_pool = OutputPool()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_output_pool": OutputPool()}

    @property
    def accepted(self) -> model_pb2.Accepted | None:
        return get_latest_acceptance()

    def _run_unary_call(self, method: str, request: Message, response: Response) -> Response:
        """Parses the server's reply into `response`, and returns it."""
        call = UnaryCall(method, request.SerializeToString())
        run_tasks([self._channel.run_with_retry(call)])
        response.ParseFromString(call.response)
        return response

    def list_models(self) -> list[model_pb2.ModelInfo]:
        request = augmentation_pb2.ListModelsRequest()
        response = self._run_unary_call(
            "ListModels", request, augmentation_pb2.ListModelsResponse()
        )
        return list(response.models)

    def get_whitening(self, model: str = "") -> WhiteningArrays:
        def fetch_page(first_axis: int) -> augmentation_pb2.GetWhiteningResponse:
            request = augmentation_pb2.GetWhiteningRequest(model=model, first_axis=first_axis)
            return self._run_unary_call(
                "GetWhitening", request, augmentation_pb2.GetWhiteningResponse()
            )

        first_page = fetch_page(0)
        mean, scale, gains = (
            np.frombuffer(bytearray(values), "<f4")
            for values in (first_page.mean, first_page.scale, first_page.gains)
        )
        axis_bytes = bytearray(first_page.axes)
        while len(axis_bytes) < len(gains) * mean.nbytes:
            page = fetch_page(len(axis_bytes) // mean.nbytes)
            check_model_consistency(first_page.model, page.model)
            if not page.axes:
                raise Error("the server returned an incomplete whitening", "DATA_LOSS")
            axis_bytes += page.axes
        axes = np.frombuffer(axis_bytes, "<f4").reshape(len(gains), len(mean))
        return WhiteningArrays(mean, scale, axes, gains, first_page.model)

    def _may_use_region(self, gpu_index: int | None) -> bool:
        provider = self._channel.get_pool().region_provider
        return self._uses_shared_memory and provider.is_supported(gpu_index)

    def _expects_host_region(self) -> bool:
        """With several addresses, a call is always split, to spread it over the replicas."""
        is_local = self._channel.get_pool().region_provider.has_attached_host_region
        return is_local and len(self._channel.hosts) <= 1 and self._may_use_region(None)

    def _accepts_device(self, device: Any) -> bool:
        return self._may_use_region(device.index)

    def _allocate_output(self, like: Any, shape: tuple[int, ...]) -> Any:
        """Returns an uninitialized array or tensor with the dtype and the device of `like`."""
        if is_tensor(like):
            return like.new_empty(shape)
        return self._output_pool.allocate_array(shape, like.dtype)

    def _create_partitions(self, values: Any) -> list[Partition]:
        connection_count = self._connection_count
        if is_tensor(values):
            connection_count = 1
        elif self._expects_host_region():
            # Further streams only add threads that copy, and the server needs cores too.
            useful_count = values.nbytes // MIN_SHARED_PARTITION_BYTES
            connection_count = min(connection_count, useful_count, count_usable_cores() // 2)
        return create_partitions(len(values), values.nbytes, connection_count)

    def _run_bag_streams(
        self,
        header: bag_pb2.BagHeader,
        rows: Rows,
        output_rows: Rows,
        partitions: list[Partition],
        acceptances: list[model_pb2.Accepted],
    ) -> None:
        transfer = None
        if rows.nbytes and self._may_use_region(get_gpu_index(rows)):
            max_row_count = len(rows) if is_tensor(rows) else MAX_HOST_CHUNK_ROW_COUNT
            transfer = RingTransfer(rows, output_rows, max_row_count, overwrites_input=True)
        streams = [BagStream(header, rows, output_rows, part, transfer) for part in partitions]
        run_streams(self._channel, streams, acceptances)

    def _augment_rows(
        self, options: BagOptions, randomness: Randomness, rows: Rows, output_rows: Rows | None
    ) -> Rows:
        header, partitions = options.to_header(randomness), self._create_partitions(rows)
        output_rows = (
            self._allocate_output(rows, rows.shape) if output_rows is None else output_rows
        )
        acceptances: list[model_pb2.Accepted] = []
        with suppress(RegionUnavailableError):
            self._run_bag_streams(header, rows, output_rows, partitions, acceptances)
            return output_rows
        # The rows are on a GPU. In place, those before `first_row` are already augmented.
        first_row = partitions[0].next_index
        host_rows = view_as_array(rows)
        partitions = [Partition(first_row, len(rows))]
        if first_row == 0:
            partitions = self._create_partitions(host_rows)
        host_output = self._allocate_output(host_rows, host_rows.shape)
        self._run_bag_streams(header, host_rows, host_output, partitions, acceptances)
        output_rows[first_row:] = view_as_tensor(host_output[first_row:], rows)
        return output_rows

    def _stylize_batch(
        self, options: TileOptions, randomness: Randomness, batch: TileBatch
    ) -> Any | None:
        if not is_tensor(batch.pixels):
            return self._run_batch_streams(options, randomness, batch)
        # The default key is a digest of each tile, which the server computes only on the host.
        pixels = self._run_batch_streams(options, randomness, batch) if randomness.key else None
        if pixels is not None or not self._may_use_region(None):
            return pixels
        host_batch = batch._replace(pixels=view_as_array(batch.pixels))
        pixels = self._run_batch_streams(options, randomness, host_batch)
        return None if pixels is None else view_as_tensor(pixels, batch.pixels)

    def _run_batch_streams(
        self, options: TileOptions, randomness: Randomness, batch: TileBatch
    ) -> Any | None:
        """Returns None if no region on the device of `batch` can be used."""
        pixels = batch.pixels
        if not self._may_use_region(get_gpu_index(pixels)):
            return None
        output = self._allocate_output(pixels, batch.compute_output_shape(options.output_size))
        transfer = RingTransfer(pixels, output, MAX_SHARED_TILE_COUNT, overwrites_input=False)
        header, partitions = options.to_header(randomness), self._create_partitions(pixels)
        streams = [TileBatchStream(header, batch, part, transfer) for part in partitions]
        if all(stream.region_spec for stream in streams):
            with suppress(RegionUnavailableError):
                run_streams(self._channel, streams)
                return output
        return None

    def _stylize_images(
        self, options: TileOptions, randomness: Randomness, images: list[EncodedImage]
    ) -> list[Any]:
        results: list[Any] = [None] * len(images)
        header = options.to_header(randomness)
        byte_count = sum(len(image.payload) for image in images)
        partitions = create_partitions(len(images), byte_count, self._connection_count)
        streams = [ImageStream(header, images, results, part) for part in partitions]
        run_streams(self._channel, streams)
        return results

    def _embed_images(
        self, header: embed_pb2.EmbedHeader, images: list[EncodedImage]
    ) -> EmbeddedTiles:
        stream = EmbedStream(header, images)
        accepted = run_streams(self._channel, [stream])
        if header.HasField("file") and stream.tile_indices != list(accepted.contents.chosen):
            raise Error(
                "the server returned tiles that are incomplete or out of order: expected "
                f"{len(accepted.contents.chosen)} tiles; got {len(stream.tile_indices)}",
                "DATA_LOSS",
            )
        features = np.frombuffer(stream.feature_bytes, np.float32)
        return EmbeddedTiles(accepted, features, stream.parameters)

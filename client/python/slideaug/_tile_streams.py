"""The streams of StylizeTile and EmbedSlide calls."""

from itertools import chain
from typing import Any

import numpy as np

from slideaug._arrays import EncodedImage, TileBatch
from slideaug._errors import Error
from slideaug._http2 import Requests
from slideaug._region import RegionUnavailableError
from slideaug._ring import Ring, RingTransfer
from slideaug._streaming_call import Partition, Stream
from slideaug._zero_copy import serialize_with_payload
from slideaug.v1 import embed_pb2, tile_pb2

IMAGE_FIELD_PATH = (2, 2, 4)  # tile.image.data of a request
MAX_SHARED_TILE_COUNT = 4096  # As in SharedTiles.


def raise_for_tile_error(result: Any, first_index: int, tile_count: int = 1) -> None:
    if result.HasField("error"):
        error, last_index = result.error, first_index + tile_count - 1
        subject = (
            f"tiles {first_index} to {last_index}" if tile_count > 1 else f"tile {first_index}"
        )
        retry_in = error.retry_delay_ms / 1000 if error.HasField("retry_delay_ms") else None
        raise Error.of(error.code, f"{subject}: {error.message}", retry_in)


def create_tile_requests(
    request_type: Any, header: Any, images: list[EncodedImage], partition: Partition
) -> Requests:
    yield [request_type(header=header).SerializeToString()]
    for index in range(partition.next_index, partition.end_index):
        request = request_type(tile={"index": index, "image": images[index].metadata})
        yield serialize_with_payload(request, IMAGE_FIELD_PATH, images[index].payload)


class ImageStream(Stream):
    """Sends one image per message, and stores each result in `results` at the image's index."""

    method = "StylizeTile"
    response_type = tile_pb2.StylizeTileResponse
    payload_path = (2, 3, 4)  # tile.image.data

    def __init__(
        self,
        header: tile_pb2.TileHeader,
        images: list[EncodedImage],
        results: list[Any],
        partition: Partition,
    ) -> None:
        super().__init__(partition)
        self._header, self._images, self._results = header, images, results

    def _create_requests(self, region_id: bytes) -> Requests:
        request_type = tile_pb2.StylizeTileRequest
        return create_tile_requests(request_type, self._header, self._images, self.partition)

    def _handle_result(self, response: tile_pb2.StylizeTileResponse, payload: memoryview) -> None:
        tile = response.tile
        self.partition.record_results(tile.index, 1)
        raise_for_tile_error(tile, tile.index)
        pixels = np.frombuffer(payload, np.uint8).reshape(tile.image.height, tile.image.width, 3)
        self._results[tile.index] = self._images[tile.index].restore_format(pixels)


class TileBatchStream(Stream):
    """Sends raw tiles through a region. Raises RegionUnavailableError without one."""

    method = "StylizeTile"
    response_type = tile_pb2.StylizeTileResponse
    payload_path = ImageStream.payload_path

    def __init__(
        self,
        header: tile_pb2.TileHeader,
        batch: TileBatch,
        partition: Partition,
        transfer: RingTransfer,
    ) -> None:
        super().__init__(partition, transfer)
        self._header, self._batch = header, batch

    def _create_requests(self, region_id: bytes) -> Requests:
        if not self._ring:
            raise RegionUnavailableError("a batch of raw tiles requires a region")
        request = tile_pb2.StylizeTileRequest(header=self._header)
        request.header.region_id = region_id
        return chain([[request.SerializeToString()]], self._create_data_requests(self._ring))

    def _create_data_requests(self, ring: Ring) -> Requests:
        batch, request = self._batch, tile_pb2.StylizeTileRequest()
        tiles, shape = request.shared_tiles, batch.pixels.shape
        tiles.height, tiles.width = shape[2:] if batch.is_channels_first else shape[1:3]
        tiles.element_type = f"ELEMENT_TYPE_{batch.dtype_name.upper()}"  # type: ignore[assignment]
        tiles.channels_first = batch.is_channels_first
        for slot in ring.fill_slots(self.partition.next_index, self.partition.end_index):
            if slot:
                tiles.first_index, tiles.tile_count = slot.first_index, slot.item_count
                tiles.input.offset, tiles.input.length = slot.input_offset, slot.input_length
                tiles.output.offset, tiles.output.length = slot.output_offset, slot.output_length
            yield slot and [request.SerializeToString()]

    def _handle_result(self, response: tile_pb2.StylizeTileResponse, payload: memoryview) -> None:
        assert self._ring
        result = response.shared_tiles
        raise_for_tile_error(result, result.first_index, result.tile_count)
        self._ring.drain_slot(result.first_index, result.tile_count)
        self.partition.record_results(result.first_index, result.tile_count)


class EmbedStream(Stream):
    """Sends `images`, or none if the header names a file, and collects the results."""

    method = "EmbedSlide"
    response_type = embed_pb2.EmbedSlideResponse
    payload_path = (2, 2)  # tile.features

    def __init__(self, header: embed_pb2.EmbedHeader, images: list[EncodedImage]) -> None:
        super().__init__(Partition(0, len(images)))
        self._header, self._images = header, images
        self.tile_indices: list[int] = []
        self.feature_bytes = bytearray()
        self.parameters: list[list[float]] = []

    def _create_requests(self, region_id: bytes) -> Requests:
        if self._header.HasField("file"):
            self._header.file.skip = len(self.tile_indices)
        request_type = embed_pb2.EmbedSlideRequest
        return create_tile_requests(request_type, self._header, self._images, self.partition)

    def _handle_result(self, response: embed_pb2.EmbedSlideResponse, payload: memoryview) -> None:
        tile = response.tile
        if not self._header.HasField("file"):
            self.partition.record_results(tile.index, 1)
        raise_for_tile_error(tile, tile.index)
        self.feature_bytes.extend(payload)
        self.parameters.append(list(tile.parameters))
        self.tile_indices.append(tile.index)

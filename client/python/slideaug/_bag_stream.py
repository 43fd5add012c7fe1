"""The stream of an AugmentBag call."""

from itertools import chain

import numpy as np

from slideaug._arrays import Rows, view_as_bytes
from slideaug._http2 import Requests
from slideaug._region import RegionUnavailableError
from slideaug._ring import Ring, RingTransfer
from slideaug._streaming_call import Partition, Stream
from slideaug._zero_copy import serialize_with_payload
from slideaug.v1 import bag_pb2

# The GIL is held for a fixed time per message. With larger messages, a CPU server's read-ahead
# limit would admit fewer than one for each core.
CHUNK_BYTES = 2 << 20
# Bounds the work on narrow rows that a retry repeats, and that must finish within the timeout.
MAX_HOST_CHUNK_ROW_COUNT = 4096
ROWS_FIELD_PATH = (2,)  # AugmentBagRequest.rows


def compute_chunk_row_count(row_count: int, row_bytes: int) -> int:
    """Even a small bag is split into about four chunks, so that several cores can process it."""
    # A quarter of the rows, rounded up to a multiple of 16.
    preferred_row_count = max(48, (row_count + 63) // 64 * 16)
    return min(preferred_row_count, MAX_HOST_CHUNK_ROW_COUNT, 1 + CHUNK_BYTES // (1 + row_bytes))


class BagStream(Stream):
    """Sends rows through a region if the attempt has one, and otherwise in messages.

    Rows on a GPU require a region, and raise RegionUnavailableError without one.
    """

    method = "AugmentBag"
    response_type = bag_pb2.AugmentBagResponse
    payload_path = (2, 2)  # chunk.rows

    def __init__(
        self,
        header: bag_pb2.BagHeader,
        rows: Rows,
        output_rows: Rows,
        partition: Partition,
        transfer: RingTransfer | None,
    ) -> None:
        super().__init__(partition, transfer)
        self._header, self._rows, self._output_rows = header, rows, output_rows

    def _create_requests(self, region_id: bytes) -> Requests:
        first_row, end_row = self.partition.next_index, self.partition.end_index
        request = bag_pb2.AugmentBagRequest(header=self._header)
        request.header.first_row, request.header.rows = first_row, end_row - first_row
        if self._ring:
            request.header.region_id = region_id
            data_requests = create_shared_requests(self._ring, first_row, end_row)
        elif isinstance(self._rows, np.ndarray):
            data_requests = self._create_inline_requests(first_row, end_row)
        else:
            raise RegionUnavailableError("rows on a GPU require a region")
        return chain([[request.SerializeToString()]], data_requests)

    def _create_inline_requests(self, first_row: int, end_row: int) -> Requests:
        rows = self._rows[first_row:end_row]
        chunk_row_count = compute_chunk_row_count(len(self._rows), rows[:1].nbytes)
        for row_offset in range(0, len(rows), chunk_row_count):
            payload = view_as_bytes(rows[row_offset : row_offset + chunk_row_count])
            yield serialize_with_payload(bag_pb2.AugmentBagRequest(), ROWS_FIELD_PATH, payload)

    def _get_payload_destination(self, byte_count: int) -> memoryview | None:
        # In place, a message that breaks off would overwrite input that the retry has to send.
        if self._ring or np.may_share_memory(self._rows, self._output_rows):
            return None
        pending_rows = self._output_rows[self.partition.next_index : self.partition.end_index]
        return (
            view_as_bytes(pending_rows)[:byte_count] if byte_count <= pending_rows.nbytes else None
        )

    def _handle_result(self, response: bag_pb2.AugmentBagResponse, payload: memoryview) -> None:
        first_row = response.chunk.first_row
        if self._ring:
            self._ring.drain_slot(first_row, response.chunk.shared_row_count)
            self.partition.record_results(first_row, response.chunk.shared_row_count)
            return
        chunk = np.frombuffer(payload, self._rows.dtype).reshape(-1, self._rows.shape[1])
        self.partition.record_results(first_row, len(chunk))
        # NumPy skips the copy if the payload was received at its destination.
        self._output_rows[first_row : first_row + len(chunk)] = chunk


def create_shared_requests(ring: Ring, first_row: int, end_row: int) -> Requests:
    request = bag_pb2.AugmentBagRequest()
    for slot in ring.fill_slots(first_row, end_row):
        if slot:
            request.shared_rows.offset = slot.input_offset
            request.shared_rows.length = slot.input_length
        yield slot and [request.SerializeToString()]

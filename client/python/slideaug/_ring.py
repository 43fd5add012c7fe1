"""Passes rows or tiles through the slots of a region, in host or GPU memory alike."""

import sys
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from slideaug._arrays import get_address, is_tensor
from slideaug._cuda_region import CudaRegion
from slideaug._errors import Error
from slideaug._region import Region
from slideaug._same_host import RegionSpec

ALIGNMENT_BYTES = 64
# Large arrays start 16 bytes into a page. On AMD CPUs, copying under 512 KiB to there from the
# start of a page is ten times slower than from its middle.
FIRST_SLOT_OFFSET = 2048
MIN_REGION_BYTES = 2 << 20
# Smaller inputs are as fast in messages.
MIN_SHARED_HOST_BYTES = 32 << 10
# A host ring stays in the CPU's cache. Small slots overlap the copies with the server's work, and
# large ones need fewer messages, so an input is divided into about HOST_PIPELINE_DEPTH slots.
MAX_HOST_REGION_BYTES, MIN_HOST_SLOT_BYTES, HOST_PIPELINE_DEPTH = 8 << 20, 2 << 20, 8
# On a GPU, a round trip costs more than the copies, so most bags take one slot.
MAX_GPU_REGION_BYTES = 64 << 20
MAX_SLOT_COUNT = 4


def get_gpu_index(values: Any) -> int | None:
    """Returns None for an array. Backend passes on only those tensors that are on a GPU."""
    return int(values.device.index) if is_tensor(values) else None


def get_current_stream_handle(gpu_index: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(gpu_index).cuda_stream)


def align_size(byte_count: int) -> int:
    return byte_count + -byte_count % ALIGNMENT_BYTES


class Slot(NamedTuple):
    """Consecutive items that the server owns until it responds."""

    first_index: int
    item_count: int
    input_offset: int
    input_length: int
    output_offset: int
    output_length: int


class RingTransfer:
    """The input and the output of one call: contiguous arrays, or tensors on one GPU.

    Construct it on the caller's thread, because the current CUDA stream is thread-local.

    Args:
        source: The items, along the first axis. It must not be empty.
        destination: Receives the results. It is `source`, or does not overlap it.
        max_slot_item_count: The limit for one request.
        overwrites_input: Whether the server writes a result over its input in the region.
    """

    def __init__(
        self, source: Any, destination: Any, max_slot_item_count: int, *, overwrites_input: bool
    ) -> None:
        self._buffers = (source, destination)  # Keeps the addresses valid.
        self.source_address, self.destination_address = map(get_address, self._buffers)
        self.input_bytes = source.nbytes // len(source)
        self.output_bytes = destination.nbytes // len(source)
        self.gpu_index = get_gpu_index(source)
        self.stream_handle = 0
        if self.gpu_index is None:
            self.max_region_bytes = MAX_HOST_REGION_BYTES
            target_slot_bytes = max(MIN_HOST_SLOT_BYTES, source.nbytes // HOST_PIPELINE_DEPTH)
        else:
            self.max_region_bytes = target_slot_bytes = MAX_GPU_REGION_BYTES
            self.stream_handle = get_current_stream_handle(self.gpu_index)
        target_slot_bytes = min(target_slot_bytes, self.max_region_bytes // 2)
        if overwrites_input:
            slot_item_count = target_slot_bytes // self.input_bytes
        else:
            item_bytes = self.input_bytes + self.output_bytes
            slot_item_count = (target_slot_bytes - ALIGNMENT_BYTES) // item_bytes
        self.slot_item_count = max(1, min(slot_item_count, max_slot_item_count, len(source)))
        input_capacity = align_size(self.slot_item_count * self.input_bytes)
        self.output_offset = 0 if overwrites_input else input_capacity
        self.slot_bytes = align_size(self.output_offset + self.slot_item_count * self.output_bytes)

    def count_slots(self, item_count: int) -> int:
        """Returns how many slots a stream of `item_count` items can use at a time."""
        return min(-(-item_count // self.slot_item_count), MAX_SLOT_COUNT)

    def get_region_spec(self, item_count: int) -> RegionSpec | None:
        """Returns the region for a stream of `item_count` items, or None if it should use none."""
        is_small = self.gpu_index is None and item_count * self.input_bytes < MIN_SHARED_HOST_BYTES
        if is_small or self.slot_bytes > self.max_region_bytes:
            return None
        byte_count = self.count_slots(item_count) * self.slot_bytes
        # With powers of two, a connection rarely has to replace its region with a larger one.
        byte_count = max(MIN_REGION_BYTES, 1 << (byte_count - 1).bit_length())
        return RegionSpec(self.gpu_index, min(byte_count, self.max_region_bytes))


class Ring:
    """The slots of one attempt. A retry has a new ring, and copies its input again."""

    def __init__(self, transfer: RingTransfer, region: Region) -> None:
        self._transfer, self._region = transfer, region
        self._pending_slots: deque[Slot] = deque()
        if isinstance(region, CudaRegion):
            # The stream may still be computing the input, or using the output's memory.
            region.wait_for_stream(transfer.stream_handle)

    def fill_slots(self, first_index: int, end_index: int) -> Iterator[Slot | None]:
        """Copies the items into the region. Yields None between slots, and while none is free."""
        transfer = self._transfer
        slot_count = transfer.count_slots(end_index - first_index)
        slot_count = min(slot_count, self._region.byte_count // transfer.slot_bytes)
        spare_bytes = self._region.byte_count - slot_count * transfer.slot_bytes
        for slot_index, index in enumerate(range(first_index, end_index, transfer.slot_item_count)):
            if slot_index > 0:
                yield None
            while len(self._pending_slots) == slot_count:
                yield None
            count = min(transfer.slot_item_count, end_index - index)
            offset = (
                min(spare_bytes, FIRST_SLOT_OFFSET) + slot_index % slot_count * transfer.slot_bytes
            )
            slot = Slot(
                index,
                count,
                offset,
                count * transfer.input_bytes,
                offset + transfer.output_offset,
                count * transfer.output_bytes,
            )
            address = transfer.source_address + index * transfer.input_bytes
            self._region.write(offset, address, slot.input_length)
            self._pending_slots.append(slot)
            yield slot

    def drain_slot(self, first_index: int, item_count: int) -> None:
        """Copies the results of the oldest slot, which the server's response must describe."""
        transfer = self._transfer
        slot = self._pending_slots.popleft() if self._pending_slots else None
        if slot is None or slot[:2] != (first_index, item_count):
            expected = f"{slot.item_count} from index {slot.first_index}" if slot else "none"
            raise Error(
                f"the server returned results out of order: expected {expected}; "
                f"got {item_count} from index {first_index}",
                "DATA_LOSS",
            )
        address = transfer.destination_address + first_index * transfer.output_bytes
        self._region.read(slot.output_offset, address, slot.output_length)

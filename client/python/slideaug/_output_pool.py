"""Reuses the memory of large results, because new memory costs a page fault for every page."""

import math
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from slideaug._arrays import Array

MIN_BLOCK_BYTES = 1 << 20  # The C library reuses smaller blocks.
MAX_BLOCK_BYTES = 256 << 20
MAX_IDLE_BLOCK_COUNT = 2


class OutputPool:
    """Thread-safe and fork-safe: it uses only atomic operations of a deque."""

    def __init__(self) -> None:
        self._idle_blocks: deque[Array] = deque(maxlen=MAX_IDLE_BLOCK_COUNT)

    def allocate_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Returns uninitialized memory, which is reused once no array or tensor refers to it."""
        byte_count = math.prod(shape) * dtype.itemsize
        if not MIN_BLOCK_BYTES <= byte_count <= MAX_BLOCK_BYTES:
            return np.empty(shape, dtype)
        block = self._take_block(byte_count)
        # NumPy makes this array the base of all views, because its own base is not an array.
        values = np.frombuffer(block.data[:byte_count], dtype)
        weakref.finalize(values, self._idle_blocks.append, block)
        return values.reshape(shape)

    def _take_block(self, byte_count: int) -> Array:
        with suppress(IndexError):  # Another thread took the block.
            for _ in range(len(self._idle_blocks)):
                block = self._idle_blocks.popleft()
                # A result that the caller keeps must not hold much more than its own size.
                if byte_count <= len(block) <= 2 * byte_count:
                    return block
                self._idle_blocks.append(block)
        return np.empty(byte_count, np.uint8)

"""Integers that a wrapper shares with its copies in DataLoader workers."""

import multiprocessing
from functools import cached_property
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from slideaug._arrays import Array


class SharedArray:
    """A zero-initialized int64 array in shared memory. It has no lock, so it is fork-safe.

    A forked or spawned process shares the memory. Any other copy gets its own.
    """

    def __init__(self, length: int) -> None:
        self._memory: Any = multiprocessing.RawArray("q", length)

    @cached_property
    def values(self) -> Array:
        return np.frombuffer(self._memory, np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return {"memory": self._memory if get_spawning_popen() else self._memory[:]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        memory = state["memory"]
        self._memory = multiprocessing.RawArray("q", memory) if isinstance(memory, list) else memory

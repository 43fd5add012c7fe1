"""What a wrapper reads from the training framework: the rank, and the progress of the run.

A resumed run creates its wrappers again, so their own counters would repeat the first draws.
Lightning restores its step count, and Accelerate restores PyTorch's generator. This module never
imports a framework: a program that uses one has imported it.
"""

import os
import sys
import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar

import xxhash

from slideaug._shared_array import SharedArray

# Each optimizer step reserves this many epoch numbers. Part of the seed contract.
EPOCHS_PER_STEP = 1 << 24


def get_process_group_rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return None


def get_accelerate_epoch() -> int | None:
    """Returns None unless this process is iterating over a loader that Accelerate prepared."""
    state = sys.modules.get("accelerate.state")
    loader = state.GradientState().active_dataloader if state else None
    return None if loader is None else int(getattr(loader, "iteration", 0))


def describe_torch_generator() -> str:
    """Identifies the state of PyTorch's generator, or a worker's seed, without advancing it."""
    torch = sys.modules["torch"]
    if worker := torch.utils.data.get_worker_info():
        return str(worker.seed)
    return xxhash.xxh3_64_hexdigest(torch.get_rng_state().numpy().data)


class TrainingContext:
    """The framework's state for one wrapper. Its copies in DataLoader workers see the same."""

    _instances: ClassVar[weakref.WeakSet["TrainingContext"]] = weakref.WeakSet()
    _current_step: ClassVar[int] = 0

    def __init__(self) -> None:
        self._step = SharedArray(1)
        # A spawned worker has neither a process group nor Accelerate's state.
        self._parent_rank: int | None = None
        self._parent_accelerate_epoch: int | None = None
        self._position, self._draw_count = "", 0
        self._register()

    @classmethod
    def publish_step(cls, step: int) -> None:
        """Reports the number of completed optimizer steps to existing and future wrappers."""
        cls._current_step = step
        for context in list(cls._instances):
            context._register()

    def _register(self) -> None:
        self._instances.add(self)
        self._step.values[0] = max(self._step.values[0], self._current_step)

    def get_min_epoch(self) -> int:
        """Returns an epoch number that no draw before the published step has used."""
        return int(self._step.values[0]) * EPOCHS_PER_STEP

    def get_rank(self) -> int:
        for rank in (get_process_group_rank(), self._parent_rank):
            if rank is not None:
                return rank
        return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")))

    def get_accelerate_epoch(self) -> int | None:
        epoch = get_accelerate_epoch()
        return self._parent_accelerate_epoch if epoch is None else epoch

    def create_draw_name(self) -> str:
        """Returns a new name for each call, derived from the state that Accelerate restores."""
        position = f"epoch {self.get_accelerate_epoch()}, generator {describe_torch_generator()}"
        self._draw_count = self._draw_count + 1 if position == self._position else 0
        self._position = position
        return f"draw {self._draw_count} at {position}"

    def __getstate__(self) -> dict[str, Any]:
        if not get_spawning_popen():
            return vars(self)
        return vars(self) | {
            "_parent_rank": get_process_group_rank(),
            "_parent_accelerate_epoch": get_accelerate_epoch(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

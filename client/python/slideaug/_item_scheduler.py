"""Chooses when and on which thread a Prefetcher augments an item."""

from collections.abc import Callable
from functools import partial
from typing import Any

from slideaug._augmenter import ItemAugmenter
from slideaug._engine import Engine
from slideaug._items import copy_item
from slideaug._thread_pool import ThreadPool


class ItemScheduler:
    """Schedules the items of one pass. `must_copy` is whether the loader reuses its buffers."""

    def __init__(self, augmenter: ItemAugmenter, depth: int, must_copy: bool) -> None:
        self._augmenter, self._depth, self.must_copy = augmenter, depth, must_copy
        client = augmenter.client
        self._engine_device = client.device if isinstance(client, Engine) else None
        self._thread_pool: ThreadPool | None = None

    def schedule_item(self, item: Any, key: object, epoch: int) -> tuple[Callable[[], Any], int]:
        """Returns a function that gives the augmented item, and how many items to fetch first."""
        augmenter = self._augmenter
        if self._engine_device == "cpu":
            # The call uses all of PyTorch's threads, so it would only compete with the model.
            return partial(augmenter.augment_item, item, key, epoch), 0
        item = copy_item(item) if self.must_copy else item
        finish_item: Callable[[], Any]
        if self._engine_device is None:
            finish_item = partial(augmenter.augment_item, item, key, epoch)
        else:
            finish_item, has_gpu_bags = augmenter.start_item(item, key, epoch)
            if has_gpu_bags:
                # The call only enqueues kernels. One item later the padding is known on the host,
                # while the GPU still has the previous step to work on.
                return finish_item, 1
        self._thread_pool = self._thread_pool or ThreadPool(self._depth)
        return self._thread_pool.submit(finish_item).result, self._depth

    def close(self) -> None:
        if self._thread_pool:
            self._thread_pool.close()

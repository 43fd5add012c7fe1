"""The part that Prefetcher and AugmentedBags have in common."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from slideaug._backend import Backend
from slideaug._channel import logger
from slideaug._items import BagTransform, Fields, map_bags
from slideaug._keywords import BagKeywords
from slideaug._model_pin import ModelPin
from slideaug._padding import PaddedBags, count_bags, is_on_gpu
from slideaug._requests import (
    create_randomness,
    generate_seed,
    is_selected,
    parse_probability,
    parse_uint64,
)
from slideaug._training_context import TrainingContext

# Part of the seed contract: the server hashes these keys, so a change alters the results of a seed.
RANK_KEY_FORMAT = "{name} on rank {rank}"
BATCH_KEY_FORMAT = "{key}, bag {index}"  # For the bags of an item after the first.


def is_stateful(source: Any) -> bool:
    """A loader from Accelerate always has the methods, even if it has no state."""
    has_methods = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
    return has_methods and getattr(source, "use_stateful_dataloader", True)


class StartedItem(NamedTuple):
    finish: Callable[[], Any]  # Returns the augmented item.
    has_gpu_bags: bool


class ItemAugmenter:
    """Replaces the bags of items with their augmented versions, all from one model."""

    def __init__(
        self, client: Backend, p: float, seed: int | None, fields: Fields, options: BagKeywords
    ) -> None:
        self._probability = parse_probability(p)
        if fields.mask is not None and fields.lengths is not None:
            raise ValueError("pass either mask or lengths; got both")
        self.seed = generate_seed() if seed is None else parse_uint64("seed", seed)
        self._is_seed_generated = seed is None
        self.client, self._fields, self._options = client, fields, options
        self._model_pin = ModelPin(f"bags/{options.get('model', '')}")
        self.context = TrainingContext()
        logger.info("augmenting with seed %d", self.seed)

    def create_rank_key(self, name: object) -> str:
        return RANK_KEY_FORMAT.format(name=name, rank=self.context.get_rank())

    def augment_item(self, item: Any, key: object, epoch: int) -> Any:
        return self.start_item(item, key, epoch).finish()

    def start_item(self, item: Any, key: object, epoch: int) -> StartedItem:
        """Finds the bags of `item`, and starts to locate their padding."""
        bag_indices, has_gpu_bags = itertools.count(), False

        def select_next_bag() -> object | None:
            """Returns the key of the next bag, or None if the bag is skipped."""
            index = next(bag_indices)
            bag_key = BATCH_KEY_FORMAT.format(key=key, index=index) if index else key
            if self._probability == 1:
                return bag_key
            randomness = create_randomness(self.seed, bag_key, epoch)
            return bag_key if is_selected(self._probability, randomness) else None

        def augment_bag(bag: Any, bag_key: object) -> Any:
            result = self.client.augment_bag(
                bag, seed=self.seed, key=bag_key, epoch=epoch, **self._options
            )
            self._model_pin.check_latest_call(self.client)
            return result

        def start_bags(bags: Any, mask: Any, lengths: Any) -> Callable[[], Any]:
            nonlocal has_gpu_bags
            has_gpu_bags |= is_on_gpu(bags)
            bag_keys = [select_next_bag() for _ in range(count_bags(bags))]
            if all(bag_key is None for bag_key in bag_keys):
                return lambda: bags
            return partial(PaddedBags(bags, mask, lengths).augment, augment_bag, bag_keys)

        finish_item = self.map_bags(item, start_bags)
        return StartedItem(finish_item, has_gpu_bags)

    def map_bags(self, item: Any, transform: BagTransform) -> Callable[[], Any]:
        return map_bags(item, self._fields, transform)

    def get_state(self) -> dict[str, Any]:
        return {"seed": self.seed, "model": self._model_pin.get_description()}

    def restore_state(self, state: dict[str, Any]) -> None:
        """A seed that the caller passed takes precedence over the stored one."""
        if self._is_seed_generated:
            self.seed = state["seed"]
        if state["model"]:
            self._model_pin.check_description(state["model"])

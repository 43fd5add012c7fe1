"""The AugmentedBags class, which runs in a DataLoader's workers. It does not require PyTorch."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from slideaug._augmenter import ItemAugmenter, is_stateful
from slideaug._backend import Backend
from slideaug._items import Field, Fields
from slideaug._keywords import BagKeywords, validate_keywords
from slideaug._requests import parse_uint64
from slideaug._shared_array import SharedArray
from slideaug._training_context import get_accelerate_epoch

if TYPE_CHECKING:
    from typing_extensions import Unpack

EPOCH_UNSET = -1


class AugmentedBags:
    """A Dataset that augments the bags of `dataset`, and has its public attributes.

    Each fetch of an item, in any worker, gives a new augmentation. After `set_epoch`, the result
    depends only on the seed, the index and the epoch, so a resumed run reproduces it on any rank.

    Args:
        dataset: An indexable collection of items in any format that `Prefetcher` accepts.
        client: An Engine, or the Client of a server.
        p: The probability that a bag is augmented. A skipped bag is returned as it is.
        seed: Selects the random draws. Generated if None.
        field: As for `Prefetcher`.
        mask: As for `Prefetcher`.
        lengths: As for `Prefetcher`.
        options: Passed to `augment_bag`.
    """

    def __init__(
        self,
        dataset: Any,
        client: Backend,
        *,
        p: float = 1,
        seed: int | None = None,
        field: Field | None = None,
        mask: Field | None = None,
        lengths: Field | None = None,
        **options: "Unpack[BagKeywords]",
    ) -> None:
        validate_keywords(options, BagKeywords, AugmentedBags)
        data = sys.modules.get("torch.utils.data")
        if data and isinstance(dataset, data.IterableDataset):
            raise TypeError(
                "dataset must be indexable; got an IterableDataset; wrap its DataLoader in a "
                "Prefetcher instead"
            )
        self.dataset = dataset
        self._augmenter = ItemAugmenter(client, p, seed, Fields(field, mask, lengths), options)
        self._next_epochs = SharedArray(max(1, len(dataset)))  # Of each item.
        self._explicit_epoch = SharedArray(1)
        self._explicit_epoch.values[0] = EPOCH_UNSET

    @property
    def seed(self) -> int:
        """The seed that was passed or generated."""
        return self._augmenter.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._augmenter.seed = seed

    def set_epoch(self, epoch: int) -> None:
        """Sets the `epoch` of subsequent fetches, also in running workers, and of `dataset`."""
        epoch = parse_uint64("epoch", epoch)
        # Accelerate calls this with its own count, which restarts at 0 in a resumed run.
        if epoch != get_accelerate_epoch():
            self._explicit_epoch.values[0] = epoch
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state from which draws continue, with that of a stateful dataset."""
        return self._augmenter.get_state() | {
            "rank": self._augmenter.context.get_rank(),
            "epochs": self._next_epochs.values.tolist(),
            "dataset": self.dataset.state_dict() if is_stateful(self.dataset) else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continues the draws from `state`. No counter moves back, as workers may be fetching."""
        self._augmenter.restore_state(state)
        next_epochs, stored_epochs = self._next_epochs.values, np.array(state["epochs"], np.int64)
        if (state["rank"], len(stored_epochs)) != (
            self._augmenter.context.get_rank(),
            len(next_epochs),
        ):
            # The counts of this rank are unknown, so the draws continue in an unused range.
            stored_epochs = np.array(xxhash.xxh3_64_intdigest(stored_epochs.data) >> 2)
        np.maximum(next_epochs, stored_epochs, out=next_epochs)
        if state["dataset"] is not None:
            self.dataset.load_state_dict(state["dataset"])

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        augmenter, context = self._augmenter, self._augmenter.context
        key: object = index
        epoch = int(self._explicit_epoch.values[0])
        if context.get_accelerate_epoch() is not None:
            key = augmenter.create_rank_key(f"{index}, {context.create_draw_name()}")
            epoch = max(epoch, 0)
        elif epoch == EPOCH_UNSET:
            next_epochs = self._next_epochs.values
            counter_index = index % len(next_epochs)  # The dataset may have grown.
            epoch = max(int(next_epochs[counter_index]), context.get_min_epoch())
            next_epochs[counter_index] = epoch + 1
            # Each rank has its own counters and items move between ranks, so the key has the rank.
            key = augmenter.create_rank_key(index)
        return augmenter.augment_item(self.dataset[index], key, epoch)

    def __getattr__(self, name: str) -> Any:
        # Through `__getitems__`, a DataLoader would fetch bags without augmentation.
        if name.startswith("_") or "dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self.dataset, name)

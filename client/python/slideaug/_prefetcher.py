"""The Prefetcher class. It does not require PyTorch.

Frameworks shard only an instance of DataLoader, and do so by constructing another loader. Lightning
calls the class again with the instance's public attributes and a new sampler. Accelerate builds a
loader of its own from `dataset`, `batch_sampler` and `collate_fn`.
"""

import copy
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from operator import length_hint
from typing import TYPE_CHECKING, Any

from slideaug._augmenter import RANK_KEY_FORMAT, ItemAugmenter, is_stateful
from slideaug._backend import Backend
from slideaug._engine import Engine
from slideaug._item_scheduler import ItemScheduler
from slideaug._items import Field, Fields
from slideaug._keywords import BagKeywords, validate_keywords
from slideaug._loaders import (
    get_loader_epoch,
    is_accelerate_loader,
    is_data_loader,
    is_single_pass,
    may_reuse_buffers,
    replace_sampler,
    set_loader_epoch,
)
from slideaug._requests import parse_uint64
from slideaug._training_context import describe_torch_generator

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The entries of a state_dict that locate the next item.
Position = dict[str, Any]

# Lightning reads these through vars(). A DataLoader does not allow changing them.
MIRRORED_ATTRIBUTES = ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last")


class LoaderAugmenter(ItemAugmenter):
    """The state that a Prefetcher shares with the loaders that frameworks construct from it."""

    # The epoch and the first index of the next pass.
    next_epoch = 0
    next_index = 0
    is_epoch_explicit = False
    output_device: Any = None

    def move_item(self, item: Any, may_be_overwritten: bool) -> Any:
        """Starts to copy the bags of `item` to `output_device`."""
        if self.output_device is None:
            return item
        non_blocking = self.output_device.type == "cuda" and not may_be_overwritten

        def move_bags(bags: Any, mask: Any, lengths: Any) -> Callable[[], Any]:
            tensor = sys.modules["torch"].as_tensor(bags)
            return partial(tensor.to, self.output_device, non_blocking=non_blocking)

        return self.map_bags(item, move_bags)()

    def start_pass(self, loader_epoch: int) -> tuple[int, int]:
        """Returns the epoch and the first index of the pass."""
        epoch, index = self.next_epoch, self.next_index
        if not self.is_epoch_explicit:
            epoch = max(epoch, loader_epoch, self.context.get_min_epoch())
        self.next_epoch, self.next_index, self.is_epoch_explicit = epoch + 1, 0, False
        return epoch, index

    def collate_and_augment(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        key = self.create_rank_key(self.context.create_draw_name())
        return self.augment_item(collate(samples), key, self.next_epoch)


class Prefetcher:
    """Yields the items of `loader` in order, with their bags augmented.

    Each pass gives new augmentations. The prefetcher has the attributes of `loader`, and is an
    instance of DataLoader if `loader` is.

    Args:
        loader: An iterable of bags, of stacked or padded bags, of lists of bags, or of tuples,
            mappings or dataclasses that contain one of these.
        client: An Engine, or the Client of a server.
        p: The probability that a bag is augmented. A skipped bag is yielded as it is.
        seed: Selects the random draws. Generated if None.
        depth: The number of items that threads augment concurrently, if the work is done by a
            server or, for bags in host memory, by a GPU. Otherwise an Engine needs no threads.
        field: The index or name of the bags in an item. Defaults to 0, or to "features".
        mask: The index or name of a mask that is true for rows and false for padding.
        lengths: The index or name of the bags' row counts. Without `mask` and `lengths`, the
            padding is the rows that are entirely zero.
        output_device: If set, the bags are moved to this device before they are augmented, and
            are yielded as tensors there.
        augmenter: Passed only by Lightning, when it replaces the sampler.
        options: Passed to `augment_bag`.
    """

    loader: Any
    augmenter: LoaderAugmenter
    depth: int
    _position: Position | None  # After the latest yielded item, if `loader` is stateful.
    _single_pass: Iterator[Any] | None

    def __init__(
        self,
        loader: Iterable[Any],
        client: Backend,
        *,
        p: float = 1,
        seed: int | None = None,
        depth: int = 4,
        field: Field | None = None,
        mask: Field | None = None,
        lengths: Field | None = None,
        output_device: Any = None,
        augmenter: LoaderAugmenter | None = None,
        **options: "Unpack[BagKeywords]",
    ) -> None:
        if not isinstance(depth, int) or depth < 1:
            raise ValueError(f"depth must be a positive integer; got {depth!r}")
        if augmenter is None:
            validate_keywords(options, BagKeywords, Prefetcher)
            augmenter = LoaderAugmenter(client, p, seed, Fields(field, mask, lengths), options)
            if output_device is not None:
                import torch

                augmenter.output_device = torch.device(output_device)
        elif isinstance(loader, Prefetcher):
            loader = Prefetcher(
                loader.loader, client, depth=loader.depth, augmenter=loader.augmenter, **options
            )
        else:
            samplers: dict[str, Any] = dict(options)
            loader = replace_sampler(loader, samplers["sampler"], samplers["batch_sampler"])
        vars(self).update(loader=loader, client=client, depth=depth, augmenter=augmenter)
        vars(self).update(_position=None, _single_pass=None)
        if is_data_loader(loader):
            vars(self).update({name: getattr(loader, name) for name in MIRRORED_ATTRIBUTES})

    @property
    def seed(self) -> int:
        """The seed that was passed or generated."""
        return self.augmenter.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self.augmenter.seed = seed

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """The loader's function followed by the augmentation, for a loader built from this one."""
        return partial(self.augmenter.collate_and_augment, self.loader.collate_fn)

    @collate_fn.setter
    def collate_fn(self, collate: Callable[[Any], Any]) -> None:
        self.loader.collate_fn = collate

    def set_epoch(self, epoch: int) -> None:
        """Sets the `epoch` of the next pass, and passes it to the loader or its sampler."""
        self.augmenter.next_epoch = parse_uint64("epoch", epoch)
        self.augmenter.is_epoch_explicit = True
        set_loader_epoch(self.loader, epoch)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state after the latest yielded item, with that of a stateful loader."""
        position = self._position or self._capture_position(
            self.augmenter.next_epoch, self.augmenter.next_index
        )
        return self.augmenter.get_state() | position

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores `state`. A stateful loader continues its pass; any other starts the next one."""
        self.augmenter.restore_state(state)
        self.augmenter.next_epoch, self.augmenter.next_index = state["epoch"], state["index"]
        self.augmenter.is_epoch_explicit = state["index"] > 0
        self._position = None
        if state["loader"] is not None:
            self.loader.load_state_dict(state["loader"])

    def _capture_position(self, epoch: int, index: int) -> Position:
        state = copy.deepcopy(self.loader.state_dict()) if is_stateful(self.loader) else None
        return {"epoch": epoch, "index": index, "loader": state}

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        """Starts the loader at once, as a loop over it would, but the epoch at the first item."""
        if is_single_pass(self.loader):  # Retains the items that were read ahead.
            self._single_pass = self._single_pass or self._augment_pass(self.loader)
            return self._single_pass
        self._position = None
        return self._augment_pass(iter(self.loader))

    def _augment_pass(self, items: Iterator[Any]) -> Iterator[Any]:
        loader, augmenter = self.loader, self.augmenter
        epoch, first_index = augmenter.start_pass(get_loader_epoch(loader))
        has_state, rank = is_stateful(loader), augmenter.context.get_rank()
        name_suffix, last_index = "", None
        if is_accelerate_loader(loader):
            name_suffix = f" at generator {describe_torch_generator()}"
            # Accelerate synchronizes gradients once the last item is fetched, so that item is
            # fetched only after all others were consumed.
            last_index = length_hint(loader) - 1
        pending_items: deque[tuple[Callable[[], Any], Position | None]] = deque()

        def drain_items(remaining_count: int) -> Iterator[Any]:
            while len(pending_items) > remaining_count:
                get_item, position = pending_items.popleft()
                augmented_item, self._position = get_item(), position
                yield augmented_item

        with closing(ItemScheduler(augmenter, self.depth, may_reuse_buffers(loader))) as scheduler:
            for index in itertools.count(first_index):
                try:
                    item = next(items)
                    key = RANK_KEY_FORMAT.format(name=f"{index}{name_suffix}", rank=rank)
                    item = augmenter.move_item(item, scheduler.must_copy)
                    get_item, depth = scheduler.schedule_item(item, key, epoch)
                except StopIteration:
                    break
                except Exception:
                    yield from drain_items(0)  # These items precede the error.
                    raise
                position = self._capture_position(epoch, index + 1) if has_state else None
                pending_items.append((get_item, position))
                can_read_ahead = last_index is None or index + 1 < last_index
                yield from drain_items(depth if can_read_ahead else 0)
            yield from drain_items(0)
        if isinstance(augmenter.client, Engine):
            augmenter.client.synchronize()
        self._position = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes isinstance() treat this object as the DataLoader that it wraps."""
        loader = vars(self).get("loader")
        if isinstance(loader, Prefetcher):
            return loader.__class__
        return type(loader) if is_data_loader(loader) else type(self)

    def __getattr__(self, name: str) -> Any:
        # Lightning records the loader's constructor arguments under names that start with "__".
        if name.startswith("__") or "loader" not in vars(self):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) and name not in MIRRORED_ATTRIBUTES
        if is_own or hasattr(type(self), name) or not hasattr(vars(self).get("loader"), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.loader, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """The default fails, because `__class__` differs from the type."""
        return create_instance, (type(self),), vars(self)


def create_instance(cls: type) -> Any:
    return object.__new__(cls)

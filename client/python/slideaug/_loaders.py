"""Inspects the loaders of PyTorch and Accelerate, without importing either."""

import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any


def is_data_loader(loader: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(loader, data.DataLoader)


def is_accelerate_loader(loader: Any) -> bool:
    return hasattr(loader, "end_of_dataloader")


def is_single_pass(loader: Any) -> bool:
    """Whether a second loop over `loader` continues after the item at which the first one ended."""
    return isinstance(loader, Iterator) and type(loader).__module__ in ("builtins", "itertools")


def may_reuse_buffers(loader: Any) -> bool:
    """Whether fetching an item may modify the previous item."""
    if type(loader) in (list, tuple, itertools.cycle):
        return False
    data = sys.modules.get("torch.utils.data")
    if data is None or type(loader) is not data.DataLoader:
        return True
    # A worker sends a copy of each item, and default_collate stacks tensors into new ones.
    is_stacked = loader.batch_sampler is not None and loader.collate_fn is data.default_collate
    return loader.num_workers == 0 and not is_stacked


def list_samplers(loader: Any) -> list[Any]:
    """Returns the samplers of `loader` that have an epoch."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (
        getattr(loader, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
    )
    return list({id(entry): entry for entry in samplers if hasattr(entry, "set_epoch")}.values())


def set_loader_epoch(loader: Any, epoch: int) -> None:
    for target in [loader] if hasattr(loader, "set_epoch") else list_samplers(loader):
        target.set_epoch(epoch)


def get_loader_epoch(loader: Any) -> int:
    """Returns the epoch that the caller has set on `loader` or its sampler, or else 0."""
    if is_accelerate_loader(loader):
        return int(getattr(loader, "iteration", 0))
    epochs = (getattr(sampler, "epoch", None) for sampler in list_samplers(loader))
    return max((int(epoch) for epoch in epochs if epoch is not None), default=0)


def replace_sampler(loader: Any, sampler: Any, batch_sampler: Any) -> Any:
    """Returns a copy of a DataLoader, of the same subclass. One of the samplers is None."""
    result = copy.copy(loader)
    if batch_sampler is not None:
        sampler = getattr(batch_sampler, "sampler", loader.sampler)
    elif loader.batch_sampler is not None:
        batch_sampler = copy.copy(loader.batch_sampler)
        batch_sampler.sampler = sampler
    # DataLoader.__setattr__ rejects these attributes after construction.
    vars(result).update(sampler=sampler, batch_sampler=batch_sampler, _iterator=None)
    return result

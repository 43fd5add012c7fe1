"""Augments the bags of a stacked or padded array, and leaves the padding unchanged."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from slideaug._arrays import Array, convert_to_numpy, copy_array, is_tensor, view_as_array


def is_on_gpu(values: Any) -> bool:
    return is_tensor(values) and values.is_cuda


def count_bags(bags: Any) -> int:
    shape = np.shape(bags)
    if len(shape) not in (1, 2, 3):
        raise ValueError(f"bag shape must be (N, D) or (B, N, D); got {tuple(shape)}")
    return shape[0] if len(shape) == 3 else 1


def convert_to_comparable(bags: Any) -> Array:
    """Returns host bags as an array that is zero where they are, without a copy."""
    values = view_as_array(bags) if is_tensor(bags) else bags
    # The bits of a bfloat16 are zero exactly if those of a float16 would be.
    return values.view(np.float16) if values.dtype == np.int16 else values


def find_nonzero_rows(bags: Any) -> Array:
    """No encoder produces a row of zeros, so such a row is padding."""
    # The leading features decide most rows, so the others are rarely read.
    values = convert_to_comparable(bags)
    is_nonzero: Array = values[..., 0] != 0 if values.shape[-1] else values.any(-1)
    for column_count in (16, None):
        if is_nonzero.all():
            break
        is_nonzero[~is_nonzero] = values[..., :column_count][~is_nonzero].any(-1)
    return is_nonzero


def parse_mask(mask: Array, is_nonzero: Array) -> Array:
    shape = is_nonzero.shape
    if mask.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(f"mask must have shape {shape}; got {mask.shape}")
    is_selected = mask.reshape(shape) != 0
    if is_nonzero.any() and not (is_nonzero & is_selected).any():
        raise ValueError("mask must be true for rows and false for padding; got the inverse")
    if mask.dtype != bool and not np.isin(mask, (0, 1)).all():
        raise ValueError(f"mask must contain only 0 and 1; got [{mask.min()}, {mask.max()}]")
    return is_selected  # type: ignore[no-any-return]


def parse_lengths(bags: Any, lengths: Array) -> Array:
    *batch_shape, row_count, _ = bags.shape
    bag_count = batch_shape[0] if batch_shape else 1
    if lengths.size != bag_count or not all(
        0 <= length <= row_count and length == int(length) for length in lengths.flat
    ):
        raise ValueError(
            f"lengths must be {bag_count} integers in [0, {row_count}]; got {lengths.tolist()}"
        )
    return np.arange(row_count) < lengths.reshape(*batch_shape, 1)


def start_copies_to_host(device: Any, *values: Any) -> Callable[[], list[Any]]:
    """Returns a function that waits for the copies, but not for later work on `device`."""
    cuda = sys.modules["torch"].cuda
    copies = [
        value.to("cpu", non_blocking=value.device == device) if is_on_gpu(value) else value
        for value in values
    ]
    event = cuda.Event()
    event.record(cuda.current_stream(device))

    def wait_for_copies() -> list[Any]:
        event.synchronize()
        return copies

    return wait_for_copies


class PaddedBags:
    """Bags of shape (B, N, D), (N, D) or (D,), with the mask or the lengths of their rows.

    The host needs to know which rows are padding. For bags on a GPU, the constructor only starts
    the transfer of that information, so create the object well before calling `augment`.
    """

    def __init__(self, bags: Any, mask: Any, lengths: Any) -> None:
        self._bags = bags = bags if is_tensor(bags) else np.asarray(bags)
        self._is_single_row = bags.ndim == 1 and mask is None and lengths is None
        if bags.ndim == 1 and not self._is_single_row:
            raise ValueError(
                "with mask or lengths, the bag shape must be (N, D) or (B, N, D); got "
                f"{tuple(bags.shape)}"
            )
        self._fetch_values: Callable[[], list[Any]] = lambda: [mask, lengths, None]
        if is_on_gpu(bags) and not self._is_single_row:
            is_nonzero = bags.any(-1) if lengths is None else None
            self._fetch_values = start_copies_to_host(bags.device, mask, lengths, is_nonzero)

    def _find_rows(self) -> Array:
        mask, lengths, is_nonzero = self._fetch_values()
        if lengths is not None:
            return parse_lengths(self._bags, convert_to_numpy(lengths))
        is_nonzero = find_nonzero_rows(self._bags) if is_nonzero is None else is_nonzero.numpy()
        return is_nonzero if mask is None else parse_mask(convert_to_numpy(mask), is_nonzero)

    def augment(self, augment_bag: Callable[[Any, object], Any], keys: list[object]) -> Any:
        """Calls `augment_bag` with the rows and the key of each bag whose key is not None."""
        bags = self._bags
        if self._is_single_row:
            return augment_bag(bags, keys[0])
        is_row = self._find_rows()
        if (bags.ndim == 2 or len(bags) == 1) and is_row.all():
            return augment_bag(bags, keys[0])
        result = copy_array(bags)
        batch = result if bags.ndim == 3 else result[None]
        for index, row_mask in enumerate(np.atleast_2d(is_row)):
            if keys[index] is None:
                continue
            # A slice needs no copy, and on a GPU no wait.
            row_count = np.count_nonzero(row_mask)
            rows = slice(row_count) if row_mask[:row_count].all() else row_mask
            batch[index][rows] = augment_bag(batch[index][rows], keys[index])
        return result

"""Passes segmentation masks to the native extension, which applies a view's geometric steps."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from slideaug._arrays import (
    is_pillow_image,
    is_tensor,
    make_contiguous,
    view_as_array,
    view_as_tensor,
)
from slideaug._extension import load_extension
from slideaug._requests import Randomness

# With only these steps, a Client needs no extension. Any other name is presumed to move pixels.
PHOTOMETRIC_STEP_NAMES = frozenset(
    ("blur", "colour", "hed", "hsv", "macenko", "reinhard", "sharpness", "stain", "style")
)


def is_geometric_view(view: str) -> bool:
    names = {step.partition("@")[0] for step in view.lower().split("+")}
    return not names <= PHOTOMETRIC_STEP_NAMES | {"", "original"}


class MaskShape(NamedTuple):
    """The shape of a mask with all five axes. The planes of one tile share its geometry."""

    tile_count: int
    plane_count: int
    height: int
    width: int
    channel_count: int


def find_mask_shape(
    shape: tuple[int, ...], size: tuple[int, ...], tile_count: int | None, is_channels_first: bool
) -> MaskShape | None:
    """Returns None unless `shape` is (..., H, W) or (..., H, W, C) for the `size` (H, W).

    For a batch, `shape` must start with its `tile_count`. `is_channels_first` is the layout of the
    image, and decides if both readings are possible.
    """
    if tile_count is not None and shape[:1] != (tile_count,):
        return None
    shape, tile_count = (shape, 1) if tile_count is None else (shape[1:], tile_count)
    height, width = size
    has_channels = shape[-3:-1] == size
    if shape[-2:] == size and (is_channels_first or not has_channels):
        return MaskShape(tile_count, math.prod(shape[:-2]), height, width, 1)
    if has_channels:
        return MaskShape(tile_count, math.prod(shape[:-3]), height, width, shape[-1])
    return None


def transform_mask(mask: Any, shape: MaskShape, request: Any, randomness: Randomness) -> Any:
    """Returns a new array, tensor or Pillow image. A tensor on a GPU passes through the host."""
    array = make_contiguous(view_as_array(mask) if is_tensor(mask) else np.asarray(mask))
    if array.dtype.kind not in "biuf":
        raise TypeError(f"mask dtype must be boolean, integer or floating-point; got {array.dtype}")
    output = np.empty_like(array)
    byte_shape = (*shape[:4], shape.channel_count * array.itemsize)
    load_extension().transform_masks(request, randomness, byte_shape, array, output)
    if is_tensor(mask):
        return view_as_tensor(output, mask)
    if not is_pillow_image(mask):
        return output
    if mask.mode == "1":  # Its raw format has one bit for each pixel.
        return sys.modules["PIL.Image"].fromarray(output)
    result = mask.copy()  # Keeps the mode and the palette.
    result.frombytes(output.tobytes())
    return result

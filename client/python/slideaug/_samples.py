"""Finds the images, masks and coordinates in a sample, as torchvision's v2 transforms do.

Those transforms leave a plain array beside the image unchanged. Here it is a mask if it has the
image's height and width, so that it cannot silently lose its alignment.
"""

import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from slideaug._arrays import has_channels_first, is_pillow_image, is_tensor
from slideaug._items import Field, get_field, list_fields, replace_fields
from slideaug._masks import MaskShape, find_mask_shape

PILLOW_MASK_MODES = ("1", "L", "P", "I", "I;16", "I;16B", "I;16L", "F")
COORDINATE_FIELD_PATTERN = re.compile(r"b?box(es)?|keypoints", re.IGNORECASE)

Leaf = tuple[Field, Any]  # A value that is no container, with the nearest name above it.


class SampleTargets(NamedTuple):
    """The indices are positions in the result of `list_leaves`."""

    image_indices: list[int]
    mask_shapes: dict[int, MaskShape]
    coordinate_names: list[str]
    tile_count: int | None  # None unless the images are batches.


def is_array_or_tensor(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, np.ndarray)


def list_leaves(sample: Any, name: Field = 0) -> list[Leaf]:
    if (fields := list_fields(sample)) is None:
        return [(name, sample)]
    return [
        leaf
        for field in fields
        for leaf in list_leaves(get_field(sample, field), field if isinstance(field, str) else name)
    ]


def replace_leaves(sample: Any, values: Iterator[Any]) -> Any:
    """Returns a copy of the containers of `sample`, with `values` in the order of `list_leaves`."""
    if (fields := list_fields(sample)) is None:
        return next(values)
    replacements = {field: replace_leaves(get_field(sample, field), values) for field in fields}
    return replace_fields(sample, replacements)


@cache
def find_tv_tensor_kind(value_type: type) -> str | None:
    module = sys.modules.get("torchvision.tv_tensors")
    if module is None or not issubclass(value_type, module.TVTensor):
        return None
    kinds = ("Image", "Mask", "Video")
    return next(
        (kind for kind in kinds if issubclass(value_type, getattr(module, kind))),
        value_type.__name__,
    )


def get_tv_tensor_kind(value: object) -> str | None:
    """Returns the name of the class in torchvision.tv_tensors, or None for any other value."""
    return find_tv_tensor_kind(type(value))  # type: ignore[arg-type]


def unwrap_tv_tensor(value: Any) -> Any:
    """Returns a plain tensor, whose attributes are many times faster to read."""
    return value.as_subclass(sys.modules["torch"].Tensor) if get_tv_tensor_kind(value) else value


def wrap_tv_tensor(value: Any, like: Any) -> Any:
    return value.as_subclass(type(like)) if get_tv_tensor_kind(like) else value


def is_colour_pillow_image(value: Any) -> bool:
    return is_pillow_image(value) and value.mode not in PILLOW_MASK_MODES


def has_rgb_shape(value: Any) -> bool:
    return is_array_or_tensor(value) and value.ndim >= 3 and 3 in (value.shape[-3], value.shape[-1])


def is_tile_list(sample: Any) -> bool:
    """Whether `sample` is a list of independent tiles, as `stylize_tiles` accepts it."""
    return isinstance(sample, list) and all(
        isinstance(tile, str | bytes | os.PathLike)
        or is_colour_pillow_image(tile)
        or (not get_tv_tensor_kind(tile) and has_rgb_shape(tile) and tile.ndim == 3)
        for tile in sample
    )


def get_shape(value: Any) -> tuple[int, ...]:
    if is_pillow_image(value):
        return (value.height, value.width, len(value.getbands()))
    return tuple(value.shape)


def describe_image(image: Any) -> tuple[tuple[int, ...], int | None, bool]:
    """Returns (H, W), the tile count of a batch, and whether the channels come first."""
    shape = get_shape(image)
    if len(shape) not in (3, 4):
        raise ValueError(f"an image must have 3 axes, or 4 for a batch; got shape {shape}")
    is_channels_first = not is_pillow_image(image) and has_channels_first(image)
    size = shape[-2:] if is_channels_first else shape[-3:-1]
    return size, shape[0] if len(shape) == 4 else None, is_channels_first


def find_image_indices(values: list[Any], kinds: list[str | None]) -> list[int]:
    """Returns every explicit image, or else the first value that can be one."""
    if indices := [
        index
        for index, (value, kind) in enumerate(zip(values, kinds, strict=True))
        if kind == "Image" or is_colour_pillow_image(value)
    ]:
        return indices
    for can_be_image in (has_rgb_shape, is_pillow_image):
        for index, value in enumerate(values):
            if kinds[index] is None and can_be_image(value):
                return [index]
    descriptions = [
        f"{kind or type(value).__name__}{tuple(getattr(value, 'shape', ())) or ''}"
        for value, kind in zip(values, kinds, strict=True)
    ]
    raise TypeError(
        "a sample must contain an RGB image: a Pillow image, or an array or a tensor of shape "
        f"(H, W, 3) or (3, H, W); got {', '.join(descriptions[:8]) or 'an empty sample'}"
    )


def find_targets(leaves: list[Leaf], values: list[Any]) -> SampleTargets:
    """`values` are the results of `unwrap_tv_tensor` for `leaves`."""
    kinds = [get_tv_tensor_kind(value) for _, value in leaves]
    if "Video" in kinds:
        raise TypeError("a sample must contain images; got a tv_tensors.Video")
    image_indices = find_image_indices(values, kinds)
    image = values[image_indices[0]]
    size, tile_count, is_channels_first = describe_image(image)
    targets = SampleTargets(image_indices, {}, [], tile_count)
    for index, ((name, _), value, kind) in enumerate(zip(leaves, values, kinds, strict=True)):
        if index in image_indices:
            if value is not image and describe_image(value)[:2] != (size, tile_count):
                raise ValueError(
                    "the images of a sample must have one size and tile count; got shapes "
                    f"{get_shape(image)} and {get_shape(value)}"
                )
        elif kind == "Mask" or is_pillow_image(value):
            shape = find_mask_shape(get_shape(value), size, tile_count, kind == "Mask")
            if shape is None:
                raise ValueError(
                    f"a mask must have the size and tile count of the image, whose shape is "
                    f"{get_shape(image)}; got {get_shape(value)}"
                )
            targets.mask_shapes[index] = shape
        elif kind or (isinstance(name, str) and COORDINATE_FIELD_PATTERN.fullmatch(name)):
            targets.coordinate_names.append(kind or repr(name))
        elif is_array_or_tensor(value):
            if get_shape(value) == get_shape(image):
                raise ValueError(
                    f"a second array with the image's shape, {get_shape(image)}, can be an image "
                    "or a mask; wrap each in torchvision's tv_tensors.Image or tv_tensors.Mask"
                )
            if shape := find_mask_shape(get_shape(value), size, tile_count, is_channels_first):
                targets.mask_shapes[index] = shape
    return targets

"""The Stylize transform, for torchvision's pipelines. It does not require PyTorch."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

import numpy as np

from slideaug._arrays import Array, copy_array, is_pillow_image
from slideaug._backend import Backend
from slideaug._keywords import TileKeywords, validate_keywords
from slideaug._requests import SEED_BITS, Randomness, generate_seed, parse_probability
from slideaug._samples import (
    find_targets,
    is_tile_list,
    list_leaves,
    replace_leaves,
    unwrap_tv_tensor,
    wrap_tv_tensor,
)
from slideaug._tile_augmenter import TileAugmenter

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


def transform_selection(transform: Callable[[Any], Any], batch: Any, indices: Array | None) -> Any:
    """Transforms the elements of `batch` at `indices`, or all of `batch` if that is None."""
    if indices is None:
        return transform(batch)
    if not isinstance(batch, list):
        result = copy_array(batch)
        result[indices] = transform(batch[indices])
        return result
    results = dict(zip(indices, transform([batch[index] for index in indices]), strict=True))
    return [results.get(index, element) for index, element in enumerate(batch)]


class Stylize:
    """A transform for torchvision's v1 and v2 `Compose` that applies a view to tiles and masks.

    It accepts a tile, a batch or a list of tiles, or a sample: several arguments, or nested tuples,
    lists, mappings and dataclasses. The images of a sample share one random draw, and each tile of
    a batch or a list has its own. A mask undergoes only the geometric steps, with nearest-neighbour
    sampling. It is a `tv_tensors.Mask`, a Pillow image with one channel, or an array or a tensor
    with the image's height and width. Boxes and keypoints raise ValueError if the view has a
    geometric step. Other values are returned unchanged.

    The transform samples from PyTorch's generator, so its draws differ between calls, workers,
    ranks and epochs, and `torch.manual_seed` reproduces them.

    Args:
        client: An Engine, or the Client of a server. Defaults to `Engine(device="cpu")`.
        p: The probability that a tile is augmented. Tile classifiers perform better below 1.
        options: Passed to `stylize_tiles`, such as `view="composed"`.
    """

    def __init__(
        self, client: Backend | None = None, p: float = 1, **options: "Unpack[TileKeywords]"
    ) -> None:
        validate_keywords(options, TileKeywords, Stylize)
        self._probability = parse_probability(p)
        self._augmenter = TileAugmenter(client, options)

    @overload
    def __call__(self, sample: T, /) -> T: ...
    @overload
    def __call__(self, first: Any, second: Any, /, *others: Any) -> tuple[Any, ...]: ...
    def __call__(self, *inputs: Any) -> Any:
        """Returns the augmented input in the same structure, and several arguments as a tuple."""
        sample = inputs[0] if len(inputs) == 1 else inputs
        torch = sys.modules.get("torch")
        seed = int(torch.randint(1 << SEED_BITS, ())) if torch else generate_seed()
        randomness = self._augmenter.create_randomness(seed)
        is_list = is_tile_list(sample)
        if not (
            is_list or is_pillow_image(sample) or isinstance(sample, str | bytes | os.PathLike)
        ):
            return self._augment_sample(sample, randomness)
        indices = self._select_tiles(seed, len(sample) if is_list else None)
        if indices is not None and len(indices) == 0:
            return sample
        augment_tiles = partial(self._augmenter.augment_tiles, randomness=randomness)
        return transform_selection(augment_tiles, sample, indices)

    def _select_tiles(self, seed: int, tile_count: int | None) -> Array | None:
        """Returns the indices of the tiles to augment, or None for all of them."""
        if tile_count is None:
            return None if seed < self._probability * (1 << SEED_BITS) else np.arange(0)
        if self._probability == 1 and tile_count:
            return None
        return np.flatnonzero(np.random.default_rng(seed).random(tile_count) < self._probability)

    def _augment_sample(self, sample: Any, randomness: Randomness) -> Any:
        augmenter, leaves = self._augmenter, list_leaves(sample)
        values = [unwrap_tv_tensor(value) for _, value in leaves]
        targets = find_targets(leaves, values)
        # These errors do not depend on the draw.
        for name in targets.coordinate_names:
            augmenter.validate_coordinate_support(name)
        if targets.mask_shapes:
            augmenter.validate_mask_support()
        if targets.tile_count and augmenter.output_size and self._probability < 1:
            raise ValueError(
                f"a batch requires either p=1 or output_size=None; got p={self._probability} and "
                f"output_size={augmenter.output_size}, which would mix two sizes"
            )
        indices = self._select_tiles(randomness.seed, targets.tile_count)
        if indices is not None and len(indices) == 0:
            return sample

        augment_tiles = partial(augmenter.augment_tiles, randomness=randomness)
        transforms = dict.fromkeys(targets.image_indices, augment_tiles)
        for index, shape in targets.mask_shapes.items() if augmenter.is_geometric else ():
            shape = shape if indices is None else shape._replace(tile_count=len(indices))
            transforms[index] = partial(
                augmenter.transform_mask, shape=shape, randomness=randomness
            )
        results = [value for _, value in leaves]
        for index, transform in transforms.items():
            result = transform_selection(transform, values[index], indices)
            results[index] = wrap_tv_tensor(result, like=results[index])
        return replace_leaves(sample, iter(results))

    def __repr__(self) -> str:
        return f"Stylize(p={self._probability}, view={self._augmenter.view!r})"

    def __getattr__(self, name: str) -> NoReturn:
        # Albumentations' Compose reads this attribute first.
        is_albumentations = name == "available_keys"
        remedy = "; for Albumentations, use slideaug.albumentations.Stylize" * is_albumentations
        raise AttributeError(f"'Stylize' object has no attribute {name!r}{remedy}")

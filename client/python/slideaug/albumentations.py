"""The transform for Albumentations' pipelines. This module requires Albumentations 2."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from albumentations import DualTransform

from slideaug._arrays import Array
from slideaug._backend import Backend
from slideaug._keywords import TileKeywords, validate_keywords
from slideaug._masks import find_mask_shape
from slideaug._requests import SEED_BITS, Randomness, is_selected, parse_probability
from slideaug._tile_augmenter import TileAugmenter

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Stylize"]


class Stylize(DualTransform):  # type: ignore[misc]
    """A transform for `albumentations.Compose` that applies a view to images and masks.

    All targets of a call share one random draw, including `images` and additional targets. A mask
    undergoes only the geometric steps, with nearest-neighbour sampling. Boxes and keypoints raise
    ValueError if the view has a geometric step.

    The draws come from the generator that `Compose(seed=...)` sets. They also depend on the rank
    and, in a DataLoader worker, on the worker's seed, which `torch.manual_seed` determines.

    Args:
        client: An Engine, or the Client of a server. Defaults to `Engine(device="cpu")`.
        p: The probability that a call augments its targets.
        options: Passed to `stylize_tiles`, such as `view="composed"`.
    """

    def __init__(
        self, client: Backend | None = None, p: float = 1, **options: "Unpack[TileKeywords]"
    ) -> None:
        validate_keywords(options, TileKeywords, Stylize)
        super().__init__(p=parse_probability(p))
        self._augmenter = TileAugmenter(client, options)
        self._arguments = {**options} if client is None else {"client": client, **options}

    def _draw_randomness(self, purpose: str) -> Randomness:
        # Every worker of every epoch starts from a copy of one generator, and Compose gives all of
        # its transforms one seed. The key separates their draws.
        data = sys.modules.get("torch.utils.data")
        worker = data and data.get_worker_info()
        key_suffix = f", worker {worker and worker.seed}, {purpose}"
        return self._augmenter.create_randomness(self.py_random.getrandbits(SEED_BITS), key_suffix)

    def should_apply(self, force_apply: bool = False) -> bool:
        if self.p in (0, 1) or force_apply:
            return bool(self.p > 0)
        return is_selected(self.p, self._draw_randomness(self._augmenter.view))

    def get_params(self) -> dict[str, Any]:
        return {"randomness": self._draw_randomness("view")}

    def get_transform_init_args(self) -> dict[str, Any]:
        return self._arguments

    def set_processors(self, processors: dict[str, Any]) -> None:
        """Compose calls this at construction, with its processors for boxes and keypoints."""
        for name in processors:
            self._augmenter.validate_coordinate_support(name)
        super().set_processors(processors)

    def apply(self, img: Array, randomness: Randomness, **params: Any) -> Any:
        return self._augmenter.augment_tiles(img, randomness)

    def apply_to_mask(
        self, mask: Array, randomness: Randomness, shape: tuple[int, ...], **params: Any
    ) -> Any:
        return self._transform_mask(mask, 2, shape, randomness)

    def apply_to_masks(
        self, masks: Array, randomness: Randomness, shape: tuple[int, ...], **params: Any
    ) -> Any:
        return self._transform_mask(np.asarray(masks), 3, shape, randomness)

    apply_to_mask3d = apply_to_masks

    def _transform_mask(
        self, mask: Array, axis_count: int, image_shape: tuple[int, ...], randomness: Randomness
    ) -> Any:
        """`mask` has `axis_count` axes that end with (H, W), and optionally an axis of channels."""
        self._augmenter.validate_mask_support()
        if not self._augmenter.is_geometric:
            return mask
        size = image_shape[:2]
        shape = find_mask_shape(mask.shape, size, None, is_channels_first=mask.ndim == axis_count)
        if shape is None:
            raise ValueError(
                f"a mask must have the image's height and width, {size}; got shape {mask.shape}"
            )
        return self._augmenter.transform_mask(mask, shape, randomness)

    def apply_to_bboxes(self, bboxes: Array, **params: Any) -> Array:
        self._augmenter.validate_coordinate_support("bboxes")
        return bboxes

    def apply_to_keypoints(self, keypoints: Array, **params: Any) -> Array:
        self._augmenter.validate_coordinate_support("keypoints")
        return keypoints

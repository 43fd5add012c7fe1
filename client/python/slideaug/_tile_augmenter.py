"""The part that the transforms for torchvision and Albumentations have in common."""

from typing import Any

from slideaug._backend import Backend
from slideaug._engine import Engine, parse_tile_options
from slideaug._extension import load_extension
from slideaug._keywords import TileKeywords
from slideaug._masks import MaskShape, is_geometric_view, transform_mask
from slideaug._model_pin import ModelPin
from slideaug._requests import Randomness, TileOptions, parse_uint64, reject_unused_style_options
from slideaug._training_context import TrainingContext
from slideaug._views import validate_view


class TileAugmenter:
    """Applies one view to tiles and to their masks. Equal `randomness` gives equal geometry."""

    def __init__(self, client: Backend | None, options: TileKeywords) -> None:
        self._options: dict[str, Any] = dict(options)
        self._epoch = parse_uint64("epoch", self._options.pop("epoch", 0))
        self.view, self.output_size = options.get("view", "style"), options.get("output_size")
        validate_view(self.view)
        reject_unused_style_options([self.view], options.get("alpha"), options.get("content_size"))
        self.is_geometric = is_geometric_view(self.view)
        self._client = Engine(device="cpu") if client is None else client
        if isinstance(self._client, Engine):  # A server may not have started yet.
            self._client.stylize_tiles([], **self._options)
        self._context = TrainingContext()
        self._model_pin = ModelPin(f"tiles/{options.get('model', '')}")

    def create_randomness(self, seed: int, key_suffix: str = "") -> Randomness:
        """The key is never empty, so the draws do not depend on the pixels."""
        key = f"{self._context.get_rank()}{key_suffix}".encode()
        return Randomness(seed, key, self._epoch + self._context.get_min_epoch())

    def augment_tiles(self, tiles: Any, randomness: Randomness) -> Any:
        seed, key, epoch = randomness
        result = self._client.stylize_tiles(tiles, seed=seed, key=key, epoch=epoch, **self._options)
        self._model_pin.check_latest_call(self._client)
        return result

    def transform_mask(self, mask: Any, shape: MaskShape, randomness: Randomness) -> Any:
        request = parse_tile_options(TileOptions(view=self.view))
        return transform_mask(mask, shape, request, randomness)

    def validate_mask_support(self) -> None:
        self._reject_output_size("masks")
        if not self.is_geometric:
            return
        try:
            load_extension()
        except ImportError as error:
            raise ImportError(
                f"a mask with view={self.view!r} requires the native extension, even with a "
                "Client; install it (see docs/installing.md), or use a view such as 'stain+hsv' "
                "and the framework's own geometric transforms"
            ) from error

    def validate_coordinate_support(self, name: str) -> None:
        """A warp reflects the borders, which duplicates objects, so coordinates cannot follow."""
        self._reject_output_size(name)
        if self.is_geometric:
            raise ValueError(
                f"a sample with {name} requires a view without the steps rotation, affine, elastic "
                f"and warp; got view={self.view!r}; use a view such as 'stain+hsv', and the "
                "framework's own geometric transforms"
            )

    def _reject_output_size(self, name: str) -> None:
        if self.output_size:
            raise ValueError(
                f"a sample with {name} requires output_size=None; got {self.output_size}; use the "
                "framework's Resize transform"
            )

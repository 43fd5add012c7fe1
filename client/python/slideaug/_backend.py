"""The methods that Client and Engine share. proto/slideaug/v1 documents each option."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from slideaug._arrays import (
    Array,
    EncodedImage,
    Rows,
    TileBatch,
    convert_to_pixels,
    convert_to_rows,
    convert_to_tile_batch,
    encode_image,
    get_address,
    get_output_rows,
    import_dlpack,
    is_tensor,
    separate_from_output,
    unbatch_tiles,
)
from slideaug._bag_key import derive_bag_key
from slideaug._errors import Error
from slideaug._requests import (
    BagOptions,
    Randomness,
    TileOptions,
    create_randomness,
    encode_reference,
    encode_styles,
    is_selected,
    parse_probability,
    reject_unused_style_options,
)
from slideaug._views import parse_view_names, validate_view
from slideaug.v1 import embed_pb2, file_pb2, model_pb2

T = TypeVar("T")

# The default key of an unseeded call whose input stays on a GPU. The generated seed already makes
# the call unique, and a key that depends on the input would wait for the GPU.
UNSEEDED_DEVICE_KEY = b"index-only"


@dataclass(frozen=True)
class Embedding:
    """The result of `embed_slide`.

    Attributes:
        features: float32 (tiles, width), or (tiles, views, width) for a list or several views.
        coords: int64 (tiles, 2): x and y in pixels of the slide's highest-resolution level.
        parameters: float32 (tiles, P): the sampled parameters, concatenated in view order.
        views: The canonical `text` and the `parameter_names` of each view.
    """

    features: Array
    coords: Array
    parameters: Array
    views: tuple[model_pb2.ViewInfo, ...] = ()


@dataclass(frozen=True)
class WhiteningArrays:
    """The result of `get_whitening`. All arrays are float32.

    A row x is whitened to `x + scale * ((((x - mean) / scale) @ axes.T * (gains - 1)) @ axes)`.

    Attributes:
        mean: Of shape (width,).
        scale: Of shape (width,).
        axes: Of shape (rank, width), with orthonormal rows.
        gains: Of shape (rank,).
        model: The denoiser that the whitening belongs to.
    """

    mean: Array
    scale: Array
    axes: Array
    gains: Array
    model: model_pb2.ModelInfo


class EmbeddedTiles(NamedTuple):
    accepted: model_pb2.Accepted
    features: Array  # float32, one-dimensional: a row for each view of each tile.
    parameters: Sequence[Sequence[float]]  # For each tile.


class Backend(ABC):
    """Runs models: in a server (`Client`) or in this process (`Engine`).

    Equal `seed`, `key` and `epoch` give equal results. Without `seed`, each call generates one.
    """

    # Whether a call on a GPU returns without waiting for it. See UNSEEDED_DEVICE_KEY.
    _is_asynchronous = True

    @property
    @abstractmethod
    def accepted(self) -> model_pb2.Accepted | None:
        """The `model`, `seed` and `view` of this thread's latest call that `p` did not skip."""

    @abstractmethod
    def list_models(self) -> list[model_pb2.ModelInfo]:
        """Returns the models, sorted by name."""

    @abstractmethod
    def get_whitening(self, model: str = "") -> WhiteningArrays:
        """Returns the whitening of the denoiser `model`. With PyTorch, use `Whitening.fetch`."""

    def synchronize(self) -> None:  # noqa: B027
        """Waits for the calls that are enqueued on a GPU, and raises their unreported errors."""

    def _accepts_device(self, device: Any) -> bool:
        """Whether tensors on the GPU `device` are passed on as they are, instead of as arrays."""
        return False

    @abstractmethod
    def _augment_rows(
        self, options: BagOptions, randomness: Randomness, rows: Rows, output_rows: Rows | None
    ) -> Rows:
        """Returns the augmented `rows`: in `output_rows`, or else in new memory on their device.

        `output_rows` is on the device of `rows`, and is either their memory or disjoint from it.
        """

    def _stylize_batch(
        self, options: TileOptions, randomness: Randomness, batch: TileBatch
    ) -> Any | None:
        """Returns new pixels like `batch.pixels`, or None to get a `_stylize_images` call."""
        return None

    @abstractmethod
    def _stylize_images(
        self, options: TileOptions, randomness: Randomness, images: list[EncodedImage]
    ) -> list[Any]:
        """Returns the result of each image, converted by the image's `restore_format`."""

    @abstractmethod
    def _embed_images(
        self, header: embed_pb2.EmbedHeader, images: list[EncodedImage]
    ) -> EmbeddedTiles:
        """Encodes `images`, or the tiles of the header's file if it has one."""

    def augment_bag(
        self,
        bag: T,
        model: str = "",
        *,
        p: float = 1,
        seed: int | None = None,
        key: object = "",
        epoch: int = 0,
        strength: float | None = None,
        steps: int | None = None,
        views: str | Sequence[str] = (),
        view_per_row: bool = False,
        encoder: str = "",
        skip_distribution_check: bool = False,
        out: T | None = None,
    ) -> T:
        """Returns the augmented bag as a new array or tensor with its shape, dtype and device.

        Args:
            bag: A floating-point array or tensor of shape (N, D), (1, N, D) or (D,).
            model: The name of the denoiser. May be empty if there is only one.
            p: The probability that the bag is augmented. The decision depends only on `seed`, `key`
                and `epoch`. A skipped bag reaches no model, and the result may share its memory.
            seed: Selects the random draws. Generated if None.
            key: Distinguishes the bags that share a seed. If empty, a digest of the bag's contents.
            epoch: Each epoch gives different draws for one seed and key.
            strength: From 0 (unchanged) to 1. Defaults to the model's strength.
            steps: The number of diffusion steps at strength 1. Defaults to 20.
            views: The views that a paired or conditional model may draw. Defaults to all of them.
            view_per_row: Whether each row draws its own view, instead of one for the whole bag.
            encoder: The encoder that produced the bag. If set, it must be the model's encoder.
            skip_distribution_check: Whether to accept a bag unlike the model's training bags.
            out: Receives the result. It must be contiguous and on the device of `bag`, and may be
                `bag` itself. Its values are unspecified after an error.
        """
        probability = parse_probability(p)
        bag = import_dlpack(bag)
        rows, element_type, restore_format = convert_to_rows(bag, self._accepts_device)
        output_rows = None
        if out is not None:
            output_rows = get_output_rows(out, bag, rows)
            rows = separate_from_output(rows, output_rows)
        randomness = create_randomness(seed, key, epoch)
        if not randomness.key:
            is_unseeded_on_device = seed is None and is_tensor(rows) and self._is_asynchronous
            default_key = UNSEEDED_DEVICE_KEY if is_unseeded_on_device else derive_bag_key(rows)
            randomness = Randomness(randomness.seed, default_key, randomness.epoch)
        options = BagOptions(
            model,
            encoder,
            element_type,
            rows.shape[1],
            None if strength is None else float(strength),
            steps,
            tuple(parse_view_names(views)),
            view_per_row,
            skip_distribution_check,
        )
        if is_selected(probability, randomness):
            result = self._augment_rows(options, randomness, rows, output_rows)
        else:
            result = rows
            if output_rows is not None and get_address(output_rows) != get_address(rows):
                output_rows[...] = rows
        if out is None:
            return cast(T, restore_format(result))
        if output_rows is None:  # `out` is on a GPU that this backend cannot write to.
            cast(Any, out).detach().copy_(restore_format(result))
        return out

    def stylize_tiles(
        self,
        tiles: T,
        model: str = "",
        *,
        seed: int | None = None,
        key: object = "",
        epoch: int = 0,
        view: str = "style",
        alpha: float | None = None,
        content_size: int | None = None,
        styles: Any = (),
        reference: Any = None,
        output_size: int | None = None,
    ) -> T:
        """Applies a view to a tile, a batch or a list, and returns the results in the same format.

        An error for any tile raises Error and is not retried.

        Args:
            tiles: A tile is a Pillow image, the path or bytes of a PNG or JPEG file, or an array or
                tensor of shape (H, W, 3) or (3, H, W) that is uint8 or in [0, 1].
            model: The name of the style model. May be empty if there is only one.
            seed: Selects the random draws. Generated if None.
            key: Distinguishes the calls that share a seed. If empty, a digest of each tile.
            epoch: Each epoch gives different draws for one seed and key.
            view: One view, such as "composed" or the result of `compose_view`.
            alpha: The strength of the step "style", from 0 to 1. Defaults to 1.
            content_size: The short side in pixels at which a tile is stylized. Defaults to 1024.
            styles: Style images in any format of `tiles`. Defaults to the model's style bank.
            reference: The tile whose staining the steps "macenko" and "reinhard" normalize to.
            output_size: The short side of each result in pixels. Defaults to that of the tile.
        """
        validate_view(view)
        reject_unused_style_options([view], alpha, content_size)
        randomness = create_randomness(seed, key, epoch)
        options = TileOptions(
            model,
            view,
            None if alpha is None else float(alpha),
            content_size,
            output_size or 0,
            encode_styles(styles),
            encode_reference(reference),
        )
        tiles = import_dlpack(tiles)
        if (batch := convert_to_tile_batch(tiles, self._accepts_device)) is not None:
            is_unseeded_on_device = seed is None and is_tensor(batch.pixels)
            if is_unseeded_on_device and self._is_asynchronous and not randomness.key:
                randomness = Randomness(randomness.seed, UNSEEDED_DEVICE_KEY, randomness.epoch)
            try:
                pixels = self._stylize_batch(options, randomness, batch)
            except Error:
                for tile in unbatch_tiles(tiles)[0]:
                    convert_to_pixels(tile)  # Invalid values raise ValueError on either path.
                raise
            if pixels is not None:
                return cast(T, batch.restore_format(pixels))
        tile_list, rebatch_results = unbatch_tiles(tiles)
        images = [encode_image(tile) for tile in tile_list]
        return cast(T, rebatch_results(self._stylize_images(options, randomness, images)))

    def embed_slide(
        self,
        slide: Any,
        encoder: str = "",
        *,
        seed: int | None = None,
        key: object = "",
        epoch: int = 0,
        views: str | Sequence[str] = "original",
        style_model: str = "",
        alpha: float | None = None,
        content_size: int | None = None,
        styles: Any = (),
        reference: Any = None,
        sample: int | None = None,
        mpp: float | None = None,
        size: int | None = None,
        min_tissue: float | None = None,
        slide_mpp: float | None = None,
        region: tuple[int, int, int, int] | None = None,
    ) -> Embedding:
        """Returns the features of the tissue tiles of a slide, after each of `views`.

        Args:
            slide: A path relative to the data root, or tiles in any format that `stylize_tiles`
                accepts. Tiles give no coordinates, and exclude the arguments from `sample` on.
            encoder: The name of the encoder. May be empty if there is only one.
            seed: Selects the random draws. Generated if None.
            key: Distinguishes the calls that share a seed. If empty, a digest of the contents.
            epoch: Each epoch gives different draws for one seed and key.
            views: A list or a comma-separated string of views. "6xcomposed" repeats a view.
            style_model: As `model` of `stylize_tiles`.
            alpha: As for `stylize_tiles`.
            content_size: As for `stylize_tiles`.
            styles: As for `stylize_tiles`.
            reference: As for `stylize_tiles`.
            sample: The number of tiles to draw at random. Defaults to all tiles.
            mpp: The resolution of the tiles in micrometres per pixel.
            size: The side of a tile in pixels.
            min_tissue: The fraction of a tile that must be tissue.
            slide_mpp: The scan resolution in micrometres per pixel. Defaults to the slide's own.
            region: (x, y, width, height) in pixels of the highest-resolution level.
        """
        if not (view_names := list(parse_view_names(views))):
            raise ValueError(f"views must name at least one view; got {views!r}")
        reject_unused_style_options(view_names, alpha, content_size)
        header = embed_pb2.EmbedHeader(
            encoder=encoder,
            views=view_names,
            randomness=create_randomness(seed, key, epoch).to_proto(),
            style_model=style_model,
            alpha=alpha,
            content_size=content_size,
            styles=encode_styles(styles),
            reference=encode_reference(reference),
        )
        region_fields = None
        if region is not None:
            region_fields = dict(zip(("x", "y", "width", "height"), region, strict=True))
        tiling = file_pb2.Tiling(
            mpp=mpp, size=size, min_tissue=min_tissue, slide_mpp=slide_mpp, region=region_fields
        )
        images = []
        if isinstance(slide, str | os.PathLike):
            header.file.CopyFrom(
                file_pb2.ServerFile(path=os.fspath(slide), sample=sample, tiling=tiling)
            )
        elif sample or tiling.ByteSize():
            raise ValueError(
                "sample, mpp, size, min_tissue, slide_mpp and region require slide to be a path "
                f"under the data root; got {type(slide).__name__}"
            )
        else:
            images = [encode_image(tile) for tile in unbatch_tiles(import_dlpack(slide))[0]]
        accepted, features, parameters = self._embed_images(header, images)
        view_count = len(accepted.tile_views or view_names)  # "6xcomposed" is six views.
        features = features.reshape(len(parameters), view_count, accepted.model.width)
        return Embedding(
            features[:, 0] if isinstance(views, str) and view_count == 1 else features,
            np.array(accepted.contents.coords, np.int64).reshape(-1, 2),
            np.array(parameters or np.empty((0, 0)), np.float32),
            tuple(accepted.tile_views),
        )

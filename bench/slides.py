"""Tiles for benchmarks, and slides of any size that repeat a few JPEG-encoded tiles."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

TILE_SIZE = 256


def read_tissue_tiles(data_directory: Path | None) -> list[Image.Image]:
    """Returns real tiles, or without test data the synthetic tile of the README's figure."""
    if data_directory is None:
        sheet = Image.open(Path(__file__).parents[1] / "docs/sheet.jpg")
        return [sheet.crop((0, 0, TILE_SIZE, TILE_SIZE))]
    paths = sorted((data_directory / "tiles/panda").glob("*/*"))[::10]
    return [Image.open(path).convert("RGB") for path in paths]


def create_tile_batch(data_directory: Path | None, tile_count: int, size: int) -> np.ndarray:
    """Returns uint8 (tile_count, size, size, 3)."""
    tiles = read_tissue_tiles(data_directory)[:tile_count]
    pixels = np.stack([np.asarray(tile.resize((size, size))) for tile in tiles])
    return pixels[np.arange(tile_count) % len(pixels)]


def _encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80, subsampling=2)
    return buffer.getvalue()


def write_slide(
    path: Path,
    slide_size: int,
    tissue_tiles: Sequence[Image.Image],
    is_tissue: Callable[[float, float], bool] = lambda x, y: True,
) -> None:
    """Writes a pyramidal TIFF of `slide_size` pixels square at 0.5 micrometres per pixel.

    `is_tissue` receives the centre of each tile, with both coordinates normalised to [0, 1].
    """
    tissue_jpegs = [
        _encode_jpeg(tile.convert("RGB").resize((TILE_SIZE, TILE_SIZE))) for tile in tissue_tiles
    ]
    background_jpeg = _encode_jpeg(Image.new("RGB", (TILE_SIZE, TILE_SIZE), (243, 243, 243)))

    def generate_tiles(level_size: int) -> Iterator[bytes]:
        tiles_per_side = math.ceil(level_size / TILE_SIZE)
        for index, (row, column) in enumerate(np.ndindex(tiles_per_side, tiles_per_side)):
            x, y = (column + 0.5) * TILE_SIZE / level_size, (row + 0.5) * TILE_SIZE / level_size
            yield tissue_jpegs[index % len(tissue_jpegs)] if is_tissue(x, y) else background_jpeg

    downsampled_sizes = [slide_size // factor for factor in (4, 16, 64)]
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for level_size in (slide_size, *(size for size in downsampled_sizes if size > TILE_SIZE)):
            file.write(
                generate_tiles(level_size),
                shape=(level_size, level_size, 3),
                dtype=np.uint8,
                tile=(TILE_SIZE, TILE_SIZE),
                compression="zlib",
                photometric="ycbcr",
                resolution=(20_000 * level_size / slide_size,) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(level_size < slide_size),
                metadata=None,
            )
    # tifffile declares JPEG only if imagecodecs is installed, even for tiles that are encoded.
    with tifffile.TiffFile(path, mode="r+") as written_file:
        for page in written_file.pages:
            page.aspage().tags["Compression"].overwrite(tifffile.COMPRESSION.JPEG)
            page.aspage().tags["YCbCrSubSampling"].overwrite((2, 2))

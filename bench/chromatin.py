"""Measures how much chromatin texture style models preserve, on tiles centred on a nucleus."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bench.table import print_table_row
from bench.timing import ProgramRunner

CENTRE_SIZE = 32
BLACK_LUMINANCE = 25  # On a scale of 255.
RESAMPLE_COUNT = 2000


def read_central_luminance(path: Path) -> NDArray[np.float64]:
    luminance = np.asarray(Image.open(path).convert("L"), float)
    top, left = ((side - CENTRE_SIZE) // 2 for side in luminance.shape)
    return luminance[top : top + CENTRE_SIZE, left : left + CENTRE_SIZE].ravel()


def measure_chromatin(tile_path: Path, result_path: Path) -> tuple[float, float]:
    """Returns the fraction of nearly black central pixels, and the chromatin correlation.

    The correlation is between the luminances of the tile and of the result, over the darkest
    quarter of the tile's central pixels. It is 0 if the result is uniform there.
    """
    original, result = read_central_luminance(tile_path), read_central_luminance(result_path)
    is_chromatin = original <= np.quantile(original, 0.25)
    values = np.stack([original[is_chromatin], result[is_chromatin]])
    correlation = np.asarray(np.corrcoef(values))[0, 1] if values.std(1).all() else 0
    return float(np.mean(result < BLACK_LUMINANCE)), float(correlation)


def format_mean(values: NDArray[np.float64], number_format: str) -> str:
    """Formats the mean of `values` and its 95% bootstrap interval."""
    resamples = np.random.default_rng(0).choice(values, (RESAMPLE_COUNT, len(values)))
    lower, upper = np.percentile(resamples.mean(1), [2.5, 97.5])
    return f"{values.mean():{number_format}} ({lower:{number_format}} to {upper:{number_format}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, required=True)
    parser.add_argument("--tiles", type=Path, required=True, help="A directory of PNG tiles")
    parser.add_argument("--tile-count", type=int, default=60)
    parser.add_argument("--models", type=Path, nargs="+", required=True)
    parser.add_argument("--style", type=Path, required=True)
    args = parser.parse_args()

    paths = sorted(args.tiles.rglob("*.png"))
    tile_paths = paths[:: max(len(paths) // args.tile_count, 1)][: args.tile_count]
    with tempfile.TemporaryDirectory() as directory:
        input_directory = Path(directory, "input")
        input_directory.mkdir()
        for tile_index, tile_path in enumerate(tile_paths):
            Image.open(tile_path).save(input_directory / f"{tile_index}.png")
        result_directories = {"No style transfer": input_directory}
        for model_index, model_path in enumerate(args.models):
            result_directories[str(model_path)] = Path(directory, str(model_index))
            ProgramRunner(args.program).run_command(
                *("stylize", input_directory, "--out", result_directories[str(model_path)]),
                *("--model", model_path, "--style", args.style, "--seed", 0),
            )
        print_table_row("Model", "Nearly black pixels", "Chromatin correlation")
        for name, result_directory in result_directories.items():
            black_fractions, correlations = np.transpose(
                [
                    measure_chromatin(tile_path, result_directory / f"{tile_index}.png")
                    for tile_index, tile_path in enumerate(tile_paths)
                ]
            )
            print_table_row(
                name, format_mean(black_fractions, ".1%"), format_mean(correlations, ".2f")
            )


if __name__ == "__main__":
    main()

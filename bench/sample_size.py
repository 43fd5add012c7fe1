"""Measures how a paired model and its whitening improve with the number of training tiles.

slideaug extract TILES --encoder ENCODER --views 4xcomposed --out BAGS
python -m bench.sample_size BAGS --program build/bin/slideaug
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
from slideaug import Client, WhiteningArrays

from bench.paired_fidelity import RESAMPLE_COUNT, measure_fidelity
from bench.table import print_table_row
from bench.timing import ProgramRunner

# One of this many bags is held out.
HELD_OUT_STRIDE = 6
DEFAULT_DESIGNS = ["250x4", "1000x4", "2000x4", "4000x4", "5000x4", "2500x1", "5000x1"]
TABLE_HEADER = """\
| Tiles | Views | Reduction in energy score | Squared change, generated / true \
| Reduction in view variance by the whitening | Relative error of the whitening |
|---|---|---|---|---|---|"""


def write_sample(
    bag_paths: list[Path], tile_count: int, view_count: int, seed: int, output_directory: Path
) -> None:
    """Writes `tile_count` random tiles, spread over the bags as evenly as their sizes allow."""
    rng = np.random.default_rng(seed)
    ranks = []
    for path in bag_paths:
        with h5py.File(path) as file:
            ranks.append(rng.permutation(len(file["features"])) + rng.random())
    sorted_ranks = np.sort(np.concatenate(ranks))
    if tile_count > len(sorted_ranks):
        raise ValueError(f"a design must have at most {len(sorted_ranks)} tiles; got {tile_count}")
    max_rank = sorted_ranks[tile_count - 1]
    output_directory.mkdir()
    for path, bag_ranks in zip(bag_paths, ranks, strict=True):
        is_selected = bag_ranks <= max_rank
        with h5py.File(path) as source, h5py.File(output_directory / path.name, "w") as sample:
            sample.attrs["slideaug_format"] = source.attrs["slideaug_format"]
            sample["features"] = source["features"][:][is_selected]
            for name in rng.choice(list(source["views"]), view_count, replace=False):
                source_view, view = source["views"][name], sample.create_group(f"views/{name}")
                view.attrs["view"] = source_view.attrs["view"]
                for array_name in ("features", "parameters"):
                    view[array_name] = source_view[array_name][:][is_selected]


@contextmanager
def serve_trained_model(runner: ProgramRunner, bags: Path, *flags: object) -> Iterator[Client]:
    model_path = bags.with_suffix(".safetensors")
    runner.run_command("train-denoiser", bags, "--out", model_path, *runner.device_flags, *flags)
    with runner.start_server("--models", model_path) as address:
        yield Client(address)


def whiten_differences(whitening: WhiteningArrays, differences: np.ndarray) -> np.ndarray:
    coordinates = differences / whitening.scale @ whitening.axes.T
    result: np.ndarray = (
        differences + coordinates * (whitening.gains - 1) @ whitening.axes * whitening.scale
    )
    return result


def measure_whitening(
    whitening: WhiteningArrays, reference: WhiteningArrays, bag_paths: list[Path]
) -> np.ndarray:
    """Returns one row of sums of squares per bag, in the order in which compute_scores names them.

    The variances are those of the views' changes and of the tiles around their bag's mean.
    """
    sums = []
    for path in bag_paths:
        with h5py.File(path) as file:
            rows = file["features"][:]
            views = np.stack([view["features"][:] for view in file["views"].values()])
        changes, deviations = views - rows, rows - rows.mean(0)
        whitened_deviations = whiten_differences(whitening, deviations)
        reference_deviations = whiten_differences(reference, deviations)
        terms = (
            *(changes, deviations, whiten_differences(whitening, changes), whitened_deviations),
            *(whitened_deviations - reference_deviations, reference_deviations - deviations),
        )
        sums.append([np.square(term / whitening.scale).sum() for term in terms])
    return np.array(sums)


def compute_scores(sums: np.ndarray) -> np.ndarray:
    """The first axis of `sums` has the columns of measure_fidelity, then of measure_whitening."""
    input_score, output_score, true_change, generated_change = sums[:4]
    view_variance, tile_variance, whitened_view_variance, whitened_tile_variance = sums[4:8]
    whitening_error, reference_effect = sums[8:]
    whitened_ratio = whitened_view_variance / whitened_tile_variance
    return np.array(
        [
            100 * (1 - output_score / input_score),
            generated_change / true_change,
            100 * (1 - whitened_ratio / (view_variance / tile_variance)),
            np.sqrt(whitening_error / reference_effect),
        ]
    )


def format_scores(sums: np.ndarray) -> list[str]:
    """`sums` has the shape (seeds, bags, columns). The intervals resample the seeds and bags."""
    rng = np.random.default_rng(0)
    seed_count, bag_count, _ = sums.shape
    seed_indices = rng.integers(seed_count, size=(RESAMPLE_COUNT, seed_count, 1))
    bag_indices = rng.integers(bag_count, size=(RESAMPLE_COUNT, 1, bag_count))
    resampled_scores = compute_scores(sums[seed_indices, bag_indices].sum((1, 2)).T)
    lower, upper = np.percentile(resampled_scores, [2.5, 97.5], axis=1)
    templates = ["{:.1f}% ({:.1f} to {:.1f})", "{:.2f} ({:.2f} to {:.2f})"]
    return [
        templates[index % 2].format(score, lower[index], upper[index])
        for index, score in enumerate(compute_scores(sums.sum((0, 1))))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bags", type=Path, help="One bag per patient, with draws of one view")
    parser.add_argument("--program", type=Path, required=True, help="The slideaug executable")
    parser.add_argument("--designs", nargs="+", default=DEFAULT_DESIGNS, metavar="TILESxVIEWS")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--held-out", type=int, default=0, choices=range(HELD_OUT_STRIDE), help="Which patients"
    )
    args = parser.parse_args()
    runner = ProgramRunner(args.program)
    bag_paths = sorted(args.bags.glob("*.h5"))
    held_out_paths = bag_paths[args.held_out :: HELD_OUT_STRIDE]
    training_paths = [path for path in bag_paths if path not in held_out_paths]
    with tempfile.TemporaryDirectory() as directory:
        (all_bags := Path(directory, "bags")).mkdir()
        for path in training_paths:
            (all_bags / path.name).symlink_to(path.resolve())
        # The whitening is fitted before the first step.
        with serve_trained_model(runner, all_bags, "--max-steps", 1) as client:
            reference = client.get_whitening()
    print(TABLE_HEADER)
    for design in args.designs:
        tile_count, view_count = map(int, design.split("x"))
        sums = []
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as directory:
                sample = Path(directory, "bags")
                write_sample(training_paths, tile_count, view_count, seed, sample)
                with serve_trained_model(runner, sample, "--seed", seed) as client:
                    (fidelity_sums,) = measure_fidelity(client, held_out_paths).values()
                    whitening = client.get_whitening()
            whitening_sums = measure_whitening(whitening, reference, held_out_paths)
            sums.append(np.hstack([fidelity_sums, whitening_sums]))
        print_table_row(f"{tile_count:,}", view_count, *format_scores(np.array(sums)))


if __name__ == "__main__":
    main()

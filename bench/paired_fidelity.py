"""Compares a paired denoiser's samples with each view's true features, on held-out patients.

python -m bench.paired_fidelity MODEL BAGS --program build/bin/slideaug
"""

import argparse
from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np
from slideaug import Client

from bench.table import print_table_row
from bench.timing import ProgramRunner

RESAMPLE_COUNT = 2000
TABLE_HEADER = """\
| View | Reduction in energy score | Squared change, generated / true |
|---|---|---|"""


def measure_fidelity(client: Client, bag_paths: list[Path]) -> dict[str, np.ndarray]:
    """Maps each view to an array with one row of sums per bag.

    The columns are the energy scores of the unaugmented and of the generated features, and the
    squared changes of the true and of the generated features. The energy score of samples g and g'
    for true features y is |g - y| - |g - g'| / 2. The true distribution minimises its mean.
    """
    sums_by_view: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((len(bag_paths), 4)))
    for bag_index, bag_path in enumerate(bag_paths):
        with h5py.File(bag_path) as file:
            rows = file["features"][:]
            for group in file["views"].values():
                view, true_rows = group.attrs["view"], group["features"][:]
                first, second = (
                    client.augment_bag(
                        rows, views=view, view_per_row=True, strength=1, seed=0, epoch=epoch
                    )
                    for epoch in range(2)
                )
                true_change, change, error, spread = np.linalg.norm(
                    [true_rows - rows, first - rows, first - true_rows, first - second], axis=2
                )
                values = [true_change, error - spread / 2, true_change**2, change**2]
                sums_by_view[view][bag_index] += np.sum(values, 1)
    return sums_by_view


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("bags", type=Path, help="Directory with one bag per patient")
    parser.add_argument("--program", type=Path, required=True, help="The slideaug executable")
    args = parser.parse_args()
    bag_paths = sorted(args.bags.glob("*.h5"))
    bag_count = len(bag_paths)
    bootstrap_indices = np.random.default_rng(0).integers(
        bag_count, size=(RESAMPLE_COUNT, bag_count)
    )
    with ProgramRunner(args.program).start_server("--models", args.model) as address:
        sums_by_view = measure_fidelity(Client(address), bag_paths)
    print(TABLE_HEADER)
    for view, sums in sums_by_view.items():
        input_score, output_score, true_change, generated_change = sums.sum(0)
        bootstrap_sums = sums[bootstrap_indices].sum(1)
        lower, upper = np.percentile(1 - bootstrap_sums[:, 1] / bootstrap_sums[:, 0], [2.5, 97.5])
        print_table_row(
            f"`{view}`",
            f"{1 - output_score / input_score:.0%} ({lower:.0%} to {upper:.0%})",
            f"{generated_change / true_change:.2f}",
        )


if __name__ == "__main__":
    main()

"""Fine-tunes a CNN on each scanner domain of AMi-Br, and measures its AUC on the other domains."""

import argparse
import dataclasses
import os
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from bench.mitosis_scores import EXTERNAL_SITE, RESAMPLE_COUNT, compute_weighted_auc
from bench.mitosis_split import read_split_table
from bench.table import print_table_row
from bench.timing import ProgramRunner

CROP_SIZE = 48
TRAINING_FLAGS = ("--input-size", CROP_SIZE, "--epochs", 20, "--patience", 20, "--rate", 0.012)
METHODS = "none,stain,none:test-views=8,default"
TEST_SETS = ("Other scanners", "Same scanner", "AtNorM-Br")


def read_tile_table(tables_directory: Path) -> pd.DataFrame:
    """Returns both data sets. AtNorM-Br has no patient IDs, so each tile counts as a patient."""
    external = pd.read_csv(tables_directory / "atnorm-br.csv")
    external = external.assign(patient=external.file, split="test")
    table = pd.concat([read_split_table(tables_directory / "amibr.csv"), external])
    return table.assign(slide_id=[f"tile-{index}" for index in range(len(table))])


def write_inputs(table: pd.DataFrame, images_directory: Path, output_directory: Path) -> list[str]:
    """Writes the central crops, the labels and one split per source site. Returns those sites."""
    for name in ("tiles", "splits"):
        (output_directory / name).mkdir(parents=True, exist_ok=True)
    for file_name, tile_id in zip(table.file, table.slide_id, strict=True):
        image = Image.open(images_directory / file_name).convert("RGB")
        left, top = ((side - CROP_SIZE) // 2 for side in image.size)
        crop = image.crop((left, top, left + CROP_SIZE, top + CROP_SIZE))
        crop.save(output_directory / f"tiles/{tile_id}.png")
    table[["slide_id", "label", "patient"]].to_csv(output_directory / "labels.csv", index=False)
    source_sites = sorted(set(table.site) - {EXTERNAL_SITE})
    for fold_index, site in enumerate(source_sites):
        split = table.loc[(table.site == site) | (table.split == "test"), ["slide_id", "split"]]
        split.to_csv(output_directory / f"splits/fold-{fold_index}.csv", index=False)
    return source_sites


def sample_counts(count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Returns (1 + RESAMPLE_COUNT, count) bootstrap counts. Row 0 is the original sample."""
    counts = rng.multinomial(count, np.full(count, 1 / count), RESAMPLE_COUNT)
    return np.vstack([np.ones(count), counts])


def resample_aucs(
    predictions: pd.DataFrame, source_sites: list[str]
) -> dict[str, NDArray[np.float64]]:
    """Returns each method's mean AUCs, of shape (TEST_SETS, 1 + RESAMPLE_COUNT).

    Each resample draws the test patients of each site and the runs, and all methods share it.
    """
    rng = np.random.default_rng(0)
    runs = sorted(set(zip(predictions.fold, predictions.repeat, strict=True)))
    run_weights = sample_counts(len(runs), rng) / len(runs)
    aucs = {
        method: np.zeros((len(TEST_SETS), 1 + RESAMPLE_COUNT))
        for method in predictions.method.unique()
    }
    for site, site_cases in predictions.groupby("site"):
        patients = pd.Index(sorted(site_cases.patient.unique()))
        patient_weights = sample_counts(len(patients), rng)
        for (method, *run), cases in site_cases.groupby(["method", "fold", "repeat"]):
            run_aucs = compute_weighted_auc(
                cases.p_atypical.to_numpy(),
                (cases.label == "atypical").to_numpy(),
                patient_weights[:, patients.get_indexer(cases.patient)].T,
            )
            run_aucs *= run_weights[:, runs.index(tuple(run))]
            if site == EXTERNAL_SITE:
                aucs[method][2] += run_aucs
            elif site == source_sites[run[0]]:
                aucs[method][1] += run_aucs
            else:
                aucs[method][0] += run_aucs / (len(source_sites) - 1)
    return aucs


def format_estimate(values: NDArray[np.float64], sign: str = "") -> str:
    """Formats `values[0]` and the 95% interval of the other values, in points of AUC."""
    lower, upper = 100 * np.nanpercentile(values[1:], [2.5, 97.5])
    return f"{100 * values[0]:{sign}.1f} ({lower:{sign}.1f} to {upper:{sign}.1f})"


def print_results(aucs: dict[str, NDArray[np.float64]], methods: list[str]) -> None:
    """Prints each method's AUC, its gain over the first method, and the last method's gains."""
    print_table_row("Method", *TEST_SETS)
    print_table_row(*["---"] * (1 + len(TEST_SETS)))
    for method in methods:
        print_table_row(f"`{method}`", *map(format_estimate, aucs[method]))
    pairs = [(method, methods[0]) for method in methods[1:]]
    for method, baseline in pairs + [(methods[-1], method) for method in methods[1:-1]]:
        gains = (format_estimate(values, "+") for values in aucs[method] - aucs[baseline])
        print_table_row(f"`{method}` minus `{baseline}`", *gains)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, required=True, help="The slideaug executable")
    parser.add_argument(
        "--tables", type=Path, required=True, help="Directory of amibr.csv and atnorm-br.csv"
    )
    parser.add_argument(
        "--images", type=Path, required=True, help="Directory that the `file` column refers to"
    )
    parser.add_argument("--out", type=Path, required=True, help="The same command resumes from it")
    parser.add_argument("--methods", default=METHODS, help="The first is the baseline")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args, extra_trainer_flags = parser.parse_known_args()

    table = read_tile_table(args.tables)
    source_sites = write_inputs(table, args.images, args.out)
    runner = ProgramRunner(args.program, args.device, args.threads)
    trainer = dataclasses.replace(runner, program=args.program.with_name("slideaug-trainer"))
    with runner.start_server() as address:
        trainer.run_command(
            *("tiles", args.out / "tiles", "--labels", args.out / "labels.csv"),
            *("--splits", args.out / "splits", "--out", args.out / "run", "--server", address),
            *("--augment", args.methods, "--repeats", args.repeats, *runner.device_flags),
            *TRAINING_FLAGS,
            *extra_trainer_flags,
        )
    predictions = pd.read_csv(args.out / "run/predictions.csv")
    predictions["site"] = predictions.id.map(table.set_index("slide_id").site)
    print_results(resample_aucs(predictions, source_sites), args.methods.split(","))


if __name__ == "__main__":
    main()

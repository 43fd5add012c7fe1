"""Measures the site models on TCGA bags: lung subtyping, or survival in nine cohorts."""

import argparse
import dataclasses
import os
from pathlib import Path

import pandas as pd
import scipy.stats

from bench.table import print_table_row
from bench.timing import ProgramRunner

FOLD_COUNT = 5
FRACTIONS = (0.25, 1)
# The inputs from which a site model is fitted. `other-hospitals` is a reference without the task's
# institutions, `sites` is the cohort's own site column, and `plain` is the bags alone.
MODEL_NAMES = ("reference", "other-hospitals", "sites", "plain")


@dataclasses.dataclass
class Task:
    name: str
    bags_directory: Path
    labels_path: Path


def list_tasks(args: argparse.Namespace) -> list[Task]:
    if args.task == "lung":
        directory = args.data / "bags/lung"
        return [Task("lung", directory / "pt_files", directory / "labels.csv")]
    tables = sorted((args.data / "tables/survival").glob("*.csv"))
    return [Task(path.stem, args.tcga_bags, path) for path in tables]


def read_slide_table(bags_directory: Path, institutions_path: Path) -> pd.DataFrame:
    """Looks up each bag's institution and cancer by the tissue source site in its barcode."""
    institutions = pd.read_csv(
        institutions_path, sep=";", dtype=str, keep_default_na=False, encoding="latin1"
    ).rename(columns={"TSS Code": "code", "Source Site": "site", "Study Name": "cohort"})
    slides = pd.DataFrame({"slide_id": sorted(path.stem for path in bags_directory.glob("*.pt"))})
    slides = slides.assign(case_id=slides.slide_id.str[:12], code=slides.slide_id.str[5:7])
    return slides.merge(institutions)[["slide_id", "case_id", "site", "cohort"]]


def select_reference(slides: pd.DataFrame, task: Task, exclude_hospitals: bool) -> pd.DataFrame:
    task_slides = slides[slides.case_id.isin(pd.read_csv(task.labels_path).case_id)]
    reference = slides[~slides.cohort.isin(task_slides.cohort)]
    return reference[~reference.site.isin(task_slides.site)] if exclude_hospitals else reference


def train_models(
    runner: ProgramRunner, task: Task, directory: Path, args: argparse.Namespace
) -> None:
    slides = read_slide_table(args.tcga_bags, args.institutions)
    for name in args.models:
        reference_path = directory / f"{name}.csv"
        flags: tuple[object, ...] = ()
        if name in ("reference", "other-hospitals"):
            reference = select_reference(slides, task, exclude_hospitals=name != "reference")
            reference.to_csv(reference_path, index=False)
            flags = ("--reference-bags", args.tcga_bags, "--reference-labels", reference_path)
        for fold_index in range(FOLD_COUNT):
            fold_name = f"fold-{fold_index}"
            model_path = directory / f"models/{name}-{fold_name}.safetensors"
            if model_path.exists():
                continue
            if name == "sites":
                flags = ("--labels", directory / f"folds/labels/{fold_name}.csv")
            runner.run_command(
                *("train-denoiser", directory / "folds" / fold_name, *flags, *runner.device_flags),
                *("--out", model_path),
            )


def run_study(task: Task, args: argparse.Namespace) -> pd.DataFrame:
    """Returns the trainer's summary. A finished step is not repeated."""
    directory = args.out / f"{task.name}-by-{args.folds_by}"
    runner = ProgramRunner(args.program, thread_count=args.threads)
    trainer = ProgramRunner(args.program.with_name("slideaug-trainer"))
    cohort = (task.bags_directory, "--labels", task.labels_path)
    grouping_flags = ("--by-site",) if args.folds_by == "site" else ()
    trainer.run_command("folds", *cohort, *grouping_flags, "--out", directory / "folds")
    train_models(runner, task, directory, args)
    methods = ["none", *(f"default:model={name}-fold-{{fold}}" for name in args.models)]
    if args.ablations:
        methods += [f"{methods[1]}:{setting}" for setting in ("no-shift", "no-whitening")]
    with runner.start_server("--models", directory / "models") as address:
        trainer.run_command(
            *("study", *cohort, "--splits", directory / "folds", "--server", address),
            *("--augment", ",".join(methods), "--fractions", ",".join(map(str, FRACTIONS))),
            *(
                "--rate",
                args.rate,
                "--repeats",
                args.repeats,
                *runner.device_flags,
                "--out",
                directory / "study",
            ),
        )
    return pd.read_csv(directory / "study/summary.csv").assign(task=task.name)


def format_gain(rows: pd.DataFrame) -> str:
    """The interval is the trainer's for one task, and Student's across several tasks."""
    gain = rows.gain.mean()
    if len(rows) == 1:
        low, high = rows.gain_low.item(), rows.gain_high.item()
    else:
        low, high = scipy.stats.t.interval(0.95, len(rows) - 1, gain, rows.gain.sem())
    return f"{100 * gain:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def print_summary(summary: pd.DataFrame) -> None:
    score_column = "auc" if "auc" in summary else "c_index"
    print_table_row("Method", *(f"{fraction:.0%} of the labels" for fraction in FRACTIONS))
    for method, method_rows in summary.groupby("method", sort=False):
        groups = [rows for _, rows in method_rows.groupby("label_fraction")]
        if method == "none":
            print_table_row(method, *(f"{100 * rows[score_column].mean():.1f}" for rows in groups))
        else:
            print_table_row(method, *map(format_gain, groups))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("lung", "survival"))
    parser.add_argument("--program", type=Path, required=True, help="The slideaug executable")
    parser.add_argument("--data", type=Path, required=True, help="Test data directory")
    parser.add_argument("--tcga-bags", type=Path, required=True, help="HIPT's bags of all cohorts")
    parser.add_argument("--institutions", type=Path, required=True, help="TCGA's table of sites")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--folds-by", choices=("site", "patient"), default="site")
    parser.add_argument("--models", nargs="+", choices=MODEL_NAMES, default=MODEL_NAMES)
    parser.add_argument("--ablations", action="store_true", help="Of the first of --models")
    parser.add_argument("--rate", type=float, default=2e-4, help="Learning rate")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    print_summary(pd.concat([run_study(task, args) for task in list_tasks(args)]))


if __name__ == "__main__":
    main()

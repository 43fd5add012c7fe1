"""Measures views, view whitening and the paired denoiser on AMi-Br, with frozen encoders.

python -m bench.mitosis TABLES IMAGES OUT --program build/bin/slideaug

Each scanner in turn is the source: its training patients train the denoiser and the classifiers,
and its validation patients stop them. Each tile is a bag of one row. The other scanners'
development patients select the baselines' learning rate; the other methods keep the trainer's
default. Then the test patients are scored. Running the command again resumes it.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from bench.mitosis_scores import EXTERNAL_SITE, Estimate, compute_mean_aucs, draw_patient_weights
from bench.mitosis_split import read_split_table
from bench.table import print_table_row
from bench.timing import ProgramRunner

VIEWS = "8xcomposed"
DEFAULT_LEARNING_RATE = 2e-4
LEARNING_RATES = (DEFAULT_LEARNING_RATE, 5e-5, 8e-4)
TEST_REPEAT_COUNT = 2
BASELINE = "none"
STORED_VIEWS = "patch"
GENERATED_VIEWS = "augdiff"
METHODS = ("default", STORED_VIEWS, GENERATED_VIEWS)
# No augmentation, on the central half of each tile. It shows how much of a gain is due to the zoom
# of `composed` and the central position of the mitotic figure.
CROPPED_BASELINE = "none, cropped"
TEST_SETS = ("other scanners", "same scanner", "AtNorM-Br")

# Maps a method and a test set to AUCs with the layout of Estimate.values.
Scores = dict[tuple[str, str], np.ndarray]


@dataclass(frozen=True)
class Encoder:
    name: str
    model: str
    crop_size: int  # Of the central square that is used, in pixels.
    input_size: int
    precision: str


ENCODERS = (
    Encoder("ResNet18", "resnet18", 128, 128, "fp32"),
    Encoder("DINOv2-S", "timm/vit_small_patch14_reg4_dinov2.lvd142m", 64, 70, "int8"),
)


def read_tiles(table_directory: Path, image_directory: Path) -> pd.DataFrame:
    external_tiles = pd.read_csv(table_directory / "atnorm-br.csv")
    # AtNorM-Br has no patient IDs, so the bootstrap resamples its tiles.
    external_tiles = external_tiles.assign(patient=external_tiles.file, split="test")
    tiles = pd.concat([read_split_table(table_directory / "amibr.csv"), external_tiles])
    return tiles.assign(
        slide_id=[f"tile{index:04}" for index in range(len(tiles))],
        file=[image_directory / name for name in tiles.file],
    ).reset_index(drop=True)


class Benchmark:
    """The runs of one encoder. Each step keeps the results of an earlier call."""

    def __init__(
        self, runner: ProgramRunner, tiles: pd.DataFrame, encoder: Encoder, directory: Path
    ) -> None:
        self.runner, self.tiles, self.encoder = runner, tiles, encoder
        self.directory = directory / f"{encoder.name}-{encoder.crop_size}px"
        self.bag_directory = self.directory / "bags"
        self.model_directory = self.directory / "models"
        self.sources = sorted(set(tiles.site) - {EXTERNAL_SITE})

    def extract_bags(self, *flags: str) -> None:
        if len(list(self.bag_directory.glob("*.h5"))) == len(self.tiles):
            return
        size = self.encoder.crop_size
        for slide_id, image_path in zip(self.tiles.slide_id, self.tiles.file, strict=True):
            image = Image.open(image_path).convert("RGB")
            left, top = (image.width - size) // 2, (image.height - size) // 2
            tile_path = self.directory / "tiles" / slide_id / "tile.png"
            tile_path.parent.mkdir(parents=True, exist_ok=True)
            image.crop((left, top, left + size, top + size)).save(tile_path, compress_level=0)
        self.runner.run_command(
            *("extract", self.directory / "tiles", "--out", self.bag_directory),
            *("--encoder", self.encoder.model, "--input-size", self.encoder.input_size),
            *("--precision", self.encoder.precision, *self.runner.device_flags, *flags),
        )

    def train_denoisers(self) -> None:
        for fold_index, source in enumerate(self.sources):
            model_path = self.model_directory / f"fold-{fold_index}.safetensors"
            link_directory = self.directory / "training-bags" / source
            link_directory.mkdir(parents=True, exist_ok=True)
            for slide_id in self.tiles.query("site == @source and split == 'train'").slide_id:
                link_path = link_directory / f"{slide_id}.h5"
                link_path.unlink(missing_ok=True)
                link_path.symlink_to(self.bag_directory.resolve() / link_path.name)
            self.runner.run_command(
                "train-denoiser", link_directory, "--out", model_path, *self.runner.device_flags
            )

    def write_split_table(self, stage: str) -> Path:
        """Writes one fold per source. In the stage `development`, no test patient is listed."""
        tiles = self.tiles if stage == "test" else self.tiles[self.tiles.split != "test"]
        table = tiles[["slide_id", "patient", "label"]].copy()
        for fold_index, source in enumerate(self.sources):
            is_used = (tiles.site == source) | (tiles.split == "test")
            unused_partition = "" if stage == "test" else "test"
            table[f"fold_{fold_index}"] = tiles.split.where(is_used, unused_partition)
        table.to_csv(self.directory / f"{stage}.csv", index=False)
        return self.directory / f"{stage}.csv"

    def run_study(self, stage: str, methods: list[str], learning_rate: float) -> Scores:
        output_directory = self.directory / "-".join([stage, str(learning_rate), *methods])
        split_path = self.write_split_table(stage)
        trainer = replace(self.runner, program=self.runner.program.with_name("slideaug-trainer"))
        arguments = (
            *("study", self.bag_directory, "--labels", split_path, "--splits", split_path),
            *("--augment", ",".join(methods), "--rate", learning_rate, "--fractions", 1),
            *("--repeats", TEST_REPEAT_COUNT if stage == "test" else 1),
            *("--out", output_directory, *trainer.device_flags),
        )
        is_finished = (output_directory / "report.html").exists()
        if not is_finished and methods == [BASELINE]:
            trainer.run_command(*arguments)
        elif not is_finished:
            with self.runner.start_server("--models", self.model_directory) as address:
                trainer.run_command(*arguments, "--server", address, "--model", "fold-{fold}")
        predictions = pd.read_csv(output_directory / "predictions.csv").drop(columns="patient")
        tiles = self.tiles[["slide_id", "site", "patient"]]
        predictions = predictions.merge(tiles, left_on="id", right_on="slide_id")
        predictions["source"] = [self.sources[fold_index] for fold_index in predictions.fold]
        weights = draw_patient_weights(predictions)
        return {
            (method, test_set): aucs
            for method in methods
            for test_set, aucs in compute_mean_aucs(
                predictions[predictions.method == method], weights
            ).items()
        }

    def run_methods(self, stage: str, methods: tuple[str, ...], baseline_rate: float) -> Scores:
        """Runs the baseline at `baseline_rate`, and `methods` at the default rate."""
        if baseline_rate == DEFAULT_LEARNING_RATE:
            return self.run_study(stage, [BASELINE, *methods], baseline_rate)
        scores = self.run_study(stage, [BASELINE], baseline_rate)
        if methods:
            scores |= self.run_study(stage, list(methods), DEFAULT_LEARNING_RATE)
        return scores

    def select_baseline_rate(self, methods: tuple[str, ...]) -> float:
        """Prints the development AUCs of the baseline and of `methods`."""
        baseline_aucs = {}
        for rate in LEARNING_RATES:
            rate_methods = methods if rate == DEFAULT_LEARNING_RATE else ()
            scores = self.run_methods("development", rate_methods, rate)
            for method in (BASELINE, *rate_methods):
                auc = scores[method, TEST_SETS[0]][0]
                print_table_row(self.directory.name, method, rate, f"{auc:.1f}")
            baseline_aucs[rate] = scores[BASELINE, TEST_SETS[0]][0]
        return max(baseline_aucs, key=baseline_aucs.__getitem__)


def print_test_scores(encoder_name: str, scores: Scores) -> None:
    def format_gains(method: str, baseline: str) -> list[str]:
        gains = [scores[method, name] - scores[baseline, name] for name in TEST_SETS]
        return [Estimate(gain).format_interval("+.1f") for gain in gains]

    aucs = [Estimate(scores[BASELINE, name]).format_interval(".1f") for name in TEST_SETS]
    print_table_row(encoder_name, f"AUC of {BASELINE}", *aucs)
    for method in (*METHODS, CROPPED_BASELINE):
        print_table_row(encoder_name, method, *format_gains(method, BASELINE))
    for method, baseline in (("default", CROPPED_BASELINE), (GENERATED_VIEWS, STORED_VIEWS)):
        print_table_row(encoder_name, f"{method} over {baseline}", *format_gains(method, baseline))
    shares = [
        (scores[GENERATED_VIEWS, name] - scores[BASELINE, name])
        / (scores[STORED_VIEWS, name] - scores[BASELINE, name])
        for name in TEST_SETS
    ]
    cells = [Estimate(share).format_interval(".0%") for share in shares]
    print_table_row(encoder_name, "share of the stored views' gain", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="Directory with amibr.csv and atnorm-br.csv")
    parser.add_argument("images", type=Path, help="Root of the paths in the tables' `file` column")
    parser.add_argument("out", type=Path, help="Output directory")
    parser.add_argument("--program", type=Path, required=True, help="The slideaug executable")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--development", action="store_true", help="Do not score test patients")
    args = parser.parse_args()
    runner = ProgramRunner(args.program, thread_count=args.threads)
    tiles = read_tiles(args.tables, args.images)

    print_table_row("Features", "Method", "Learning rate", "Development AUC on other scanners")
    scores_by_encoder: dict[str, Scores] = {}
    for encoder in ENCODERS:
        benchmark = Benchmark(runner, tiles, encoder, args.out)
        benchmark.extract_bags("--views", VIEWS)
        benchmark.train_denoisers()
        rate = benchmark.select_baseline_rate(METHODS if args.development else ())
        cropped_encoder = replace(encoder, crop_size=encoder.crop_size // 2)
        control = Benchmark(runner, tiles, cropped_encoder, args.out)
        control.extract_bags()
        control_rate = control.select_baseline_rate(())
        if args.development:
            continue
        control_scores = control.run_methods("test", (), control_rate)
        scores_by_encoder[encoder.name] = benchmark.run_methods("test", METHODS, rate) | {
            (CROPPED_BASELINE, name): aucs for (_, name), aucs in control_scores.items()
        }
    if args.development:
        return

    print_table_row("Encoder", "Gain in AUC points", *TEST_SETS)
    all_scores = list(scores_by_encoder.values())
    scores_by_encoder["Mean"] = {
        key: np.mean([scores[key] for scores in all_scores], 0) for key in all_scores[0]
    }
    for encoder_name, scores in scores_by_encoder.items():
        print_test_scores(encoder_name, scores)


if __name__ == "__main__":
    main()

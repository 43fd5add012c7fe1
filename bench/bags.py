"""Synthetic bags and denoisers for benchmarks. Their values do not affect the timings."""

import tempfile
from functools import cache
from pathlib import Path

import h5py
import numpy as np

from bench.timing import ProgramRunner

LATENT_WIDTH = 16
FEATURE_WIDTH = 1024


def generate_rows(row_count: int, width: int, seed: int = 0) -> np.ndarray:
    """Returns float32 rows of rank `LATENT_WIDTH`. All seeds share one subspace."""
    basis = np.random.default_rng(0).standard_normal((LATENT_WIDTH, width), np.float32)
    rng = np.random.default_rng(seed + 1)
    return rng.standard_normal((row_count, LATENT_WIDTH), np.float32) @ basis


def write_bag(path: Path, rows: np.ndarray) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = rows
    return path


def train_paired_denoiser(runner: ProgramRunner, width: int, output_directory: Path) -> Path:
    """Trains for 200 steps on one view that scales each row, and returns the model's path.

    The training bag is left in `output_directory` as `paired.h5`.
    """
    rows = generate_rows(2048, width)
    view_parameters = np.random.default_rng(0).uniform(0.5, 1.5, (len(rows), 2))
    bag_path = write_bag(output_directory / "paired.h5", rows)
    with h5py.File(bag_path, "a") as file:
        file.attrs["slideaug_format"] = 1
        view = file.create_group("views/colour")
        view["features"] = rows * view_parameters[:, :1]
        view["parameters"] = view_parameters
        view.attrs["view"] = "colour"
    model_path = output_directory / "paired.safetensors"
    runner.run_command("train-denoiser", bag_path, "--out", model_path, "--max-steps", 200)
    return model_path


def train_site_model(runner: ProgramRunner, width: int, output_directory: Path) -> Path:
    """Fits a shift of the largest rank to one bag, and returns the model's path."""
    noise = np.random.default_rng(0).standard_normal((2048, width), np.float32)
    rows = generate_rows(len(noise), width) + noise
    bag_path = write_bag(output_directory / "site.h5", rows)
    model_path = output_directory / "site.safetensors"
    runner.run_command("train-denoiser", bag_path, "--out", model_path)
    return model_path


@cache
def _train_models(runner: ProgramRunner, width: int) -> tempfile.TemporaryDirectory[str]:
    """The cache keeps the directory until the process exits."""
    directory = tempfile.TemporaryDirectory()
    train_paired_denoiser(runner, width, Path(directory.name))
    train_site_model(runner, width, Path(directory.name))
    return directory


def get_models_directory(runner: ProgramRunner, width: int = FEATURE_WIDTH) -> Path:
    """Returns a directory with the models `paired` and `site`, which the first call trains."""
    return Path(_train_models(runner, width).name)

"""Measures the GPU memory of an idle server. Nothing else may allocate on the GPU meanwhile."""

from collections.abc import Iterator

import torch

from bench.bags import get_models_directory
from bench.table import Comparison, Measurement, Target
from bench.timing import ProgramRunner


def run_benchmark(runner: ProgramRunner) -> Iterator[Comparison]:
    models_directory = get_models_directory(runner)
    initial_free_bytes = torch.cuda.mem_get_info(runner.device)[0]
    with runner.start_server("--models", models_directory):
        used_bytes = initial_free_bytes - torch.cuda.mem_get_info(runner.device)[0]
    name = "An idle server with two denoisers and the student"
    yield Comparison(
        Measurement([used_bytes / 2**20], name, "MiB"), target=Target(1500, is_ratio=False)
    )

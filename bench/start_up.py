"""Times the commands that should not load LibTorch, and reports whether they do."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from bench.bags import get_models_directory
from bench.table import Comparison, Measurement
from bench.timing import ProgramRunner, measure_function


def measure_command(command: list[str], name: str) -> Measurement:
    function = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    return measure_function(function, 1, 0, name).convert_to_duration(1000, "ms")


def loads_libtorch(command: list[str]) -> bool:
    environment = os.environ | {"LD_DEBUG": "files"}
    return b"libtorch" in subprocess.run(command, capture_output=True, env=environment).stderr


def run_benchmark(runner: ProgramRunner) -> Iterator[Comparison]:
    model_path = get_models_directory(runner) / "paired.safetensors"
    commands = {
        "`slideaug --help`": [str(runner.program), "--help"],
        "`slideaug inspect`, a model": [str(runner.program), "inspect", str(model_path)],
        "`import slideaug`": [sys.executable, "-c", "import slideaug"],
    }
    peer = measure_command([sys.executable, "-c", "import torch"], "`import torch`")
    for name, command in commands.items():
        remark = f"No LibTorch: {'**missed**' if loads_libtorch(command) else 'met'}"
        yield Comparison(measure_command(command, name), peer, remark=remark)

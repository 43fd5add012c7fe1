"""Measures the throughput of slideaug and of Python callables over several rounds."""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from bench.table import Measurement

ROUND_COUNT = 5


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser of the flags that all timing benchmarks accept."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--program", type=Path, required=True, help="The slideaug executable")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=1.5, help="Duration of each measurement")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("SLIDEAUG_TEST_DATA"),
        help="Test data directory; defaults to $SLIDEAUG_TEST_DATA",
    )
    return parser


def require_test_data(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if not args.data:
        parser.error("this benchmark requires real tiles: pass --data or set SLIDEAUG_TEST_DATA")


def measure_function(
    function: Callable[[], object], items_per_call: int, duration_seconds: float, name: str = ""
) -> Measurement:
    """Returns items per second for each round, after one warm-up round.

    Every round calls `function` at least once.
    """

    def measure_round() -> float:
        start_time, call_count = time.perf_counter(), 0
        while not call_count or time.perf_counter() - start_time < duration_seconds / ROUND_COUNT:
            function()
            call_count += 1
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        return call_count * items_per_call / (time.perf_counter() - start_time)

    measure_round()
    return Measurement([measure_round() for _ in range(ROUND_COUNT)], name)


def measure_fastest(
    functions: Mapping[str, Callable[[], object]], items_per_call: int, duration_seconds: float
) -> Measurement:
    """Measures each named function, and returns the measurement with the highest median."""
    measurements = [
        measure_function(function, items_per_call, duration_seconds, name)
        for name, function in functions.items()
    ]
    return max(measurements, key=lambda measurement: measurement.median)


def capture_cuda_graph(function: Callable[[], object]) -> Callable[[], None]:
    """Returns a function that replays the kernels of `function`, on the same tensors."""
    for _ in range(3):  # Selects algorithms and allocates workspaces, which a capture cannot do.
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


@torch.inference_mode()
def measure_module(
    module: torch.nn.Module, batches: list[torch.Tensor], duration_seconds: float, name: str
) -> Measurement:
    """Returns rows per second for the fastest of `batches`, which are on the module's device."""
    measurements = [
        measure_function(partial(module, batch), len(batch), duration_seconds, name)
        for batch in batches
    ]
    return max(measurements, key=lambda measurement: measurement.median)


@dataclass(frozen=True)
class ProgramRunner:
    """Runs the slideaug executable at `program`."""

    program: Path
    device: str = "cpu"
    thread_count: int = 1
    duration_seconds: float = 3
    data_directory: Path | None = None

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def device_flags(self) -> tuple[object, ...]:
        return ("--device", self.device, "--threads", self.thread_count)

    def run_command(self, *arguments: object) -> str:
        """Returns the command's standard output."""
        command = [str(argument) for argument in (self.program, *arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    @contextmanager
    def start_server(self, *flags: object) -> Iterator[str]:
        """Yields the address of a server that runs until the context exits."""
        arguments = (self.program, "serve", "--listen", "127.0.0.1:0", *self.device_flags, *flags)
        command = [str(argument) for argument in arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                lines = server.stdout or ()
                yield next(line for line in lines if line.startswith("listening")).split()[-1]
            finally:
                server.terminate()

    def measure_throughput(self, *flags: object, name: str = "") -> Measurement:
        """Runs `slideaug bench`, and appends the precision that it selected to `name`."""
        device_flags = () if "--server" in flags else self.device_flags
        output = self.run_command(
            "bench", "--json", *device_flags, "--seconds", self.duration_seconds, *flags
        )
        report = json.loads(output)
        return Measurement(report["rates"], f"{name}, {report['precision']}")

    def measure_echo(self, row_count: int, width: int) -> Measurement:
        """Runs the `slideaug_echo` executable in the directory of `program`."""
        echo_program = self.program.with_name("slideaug_echo")
        arguments = (echo_program, row_count, width, self.duration_seconds)
        report = json.loads(subprocess.check_output([str(argument) for argument in arguments]))
        return Measurement(report["rates"], "Bare gRPC echo")

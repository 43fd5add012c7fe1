"""Compares an imported HistAug model with its authors' code and with inference engines.

The weights are seeded, and have the published shapes. The authors' class is the peer if
$SLIDEAUG_PEER_SOURCES contains HistAug. Otherwise the peer is bench.histaug_network.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import slideaug
import torch
from torch import Tensor

from bench.engines import compile_for_engines
from bench.histaug_network import PUBLISHED_SHAPES, HistAugNetwork, import_authors_class
from bench.rows import measure_engine
from bench.table import Comparison, Measurement, Target
from bench.timing import ProgramRunner, measure_fastest, measure_function

# On a CPU a peer is fastest on blocks of a few hundred rows, and has that rate on any larger bag.
CPU_BLOCK_ROW_COUNTS = (400, 100)
GPU_ROW_COUNT = 10_000


def create_eager_peer(network: HistAugNetwork, rows: Tensor) -> tuple[str, Callable[[], object]]:
    """Returns the name of the peer, and a function that augments `rows` with one draw."""
    source_directory = Path(os.environ.get("SLIDEAUG_PEER_SOURCES", ""), "HistAug")
    if not os.environ.get("SLIDEAUG_PEER_SOURCES") or not source_directory.is_dir():
        # Like the authors' class, it embeds the draw once for each row.
        draws = network.create_identity_draws(len(rows))
        return "HistAug in PyTorch, our reference", partial(network, rows, *draws)
    model = import_authors_class(source_directory)(**network.config).eval().to(rows.device)
    model.load_state_dict(network.state_dict(), strict=False)  # It has one unused layer.
    parameters = model.sample_aug_params(len(rows), rows.device)
    return "HistAug, the authors' code", partial(model, rows, parameters)


def measure_eager_peer(runner: ProgramRunner, network: HistAugNetwork) -> Measurement:
    measurements = []
    for row_count in (GPU_ROW_COUNT,) if runner.is_gpu else CPU_BLOCK_ROW_COUNTS:
        rows = torch.randn(row_count, network.config["input_dim"], device=runner.device)
        name, function = create_eager_peer(network.to(runner.device), rows)
        with torch.inference_mode(), torch.autocast("cuda", enabled=runner.is_gpu):
            measurements.append(
                measure_function(function, row_count, runner.duration_seconds, name)
            )
    return max(measurements, key=lambda measurement: measurement.median)


def measure_inference_engines(runner: ProgramRunner, network: HistAugNetwork) -> Measurement:
    """The engines compute the keys and values once for a block, as slideaug does."""
    rows = torch.randn(CPU_BLOCK_ROW_COUNTS[0], network.config["input_dim"])
    inputs = (rows, *network.create_identity_draws(1))
    engines = compile_for_engines(network, inputs, runner.thread_count)
    functions = {name: partial(function, *inputs) for name, function in engines.items()}
    return measure_fastest(functions, len(rows), runner.duration_seconds)


def compare_network(
    runner: ProgramRunner, name: str, network: HistAugNetwork, row_counts: tuple[int, ...]
) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as directory:
        checkpoint_directory = network.save_pretrained(Path(directory, "checkpoint"))
        models_directory = Path(directory, "models")
        flags = ("--encoder", name, "--out", models_directory / f"{name}.safetensors")
        runner.run_command("import-histaug", checkpoint_directory, *flags)
        engine = slideaug.Engine(models_directory, runner.device)
        exact_engine = slideaug.Engine(models_directory, runner.device, precision="fp32")
        peers = [(measure_eager_peer(runner, network), Target(3))]
        if not runner.is_gpu:
            peers.append((measure_inference_engines(runner, network), Target(2)))
        for row_count in row_counts:
            rows = torch.randn(row_count, network.config["input_dim"], device=runner.device)
            candidate = measure_engine(runner, engine, name, rows)
            for peer, target in peers:
                yield Comparison(candidate, peer, target)
            if row_count == row_counts[0]:
                # The fidelity check can select another precision for other weights.
                exact = measure_engine(runner, exact_engine, name, rows)
                yield from (Comparison(exact, peer) for peer, _ in peers)


def run_benchmark(runner: ProgramRunner) -> Iterator[Comparison]:
    torch.manual_seed(0)
    for name, shape in PUBLISHED_SHAPES.items():
        row_counts = (1000, 100, 10_000) if name == "UNI" else (1000,)
        yield from compare_network(
            runner, name, HistAugNetwork(shape), (GPU_ROW_COUNT,) if runner.is_gpu else row_counts
        )

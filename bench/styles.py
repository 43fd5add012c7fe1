"""Compares the full AdaIN network with the same network in CPU inference engines."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from bench.engines import compile_for_engines
from bench.strap import Strap, compute_moments, create_decoder, create_encoder
from bench.table import Comparison, Measurement, Target
from bench.timing import ProgramRunner, measure_function


class _StrapModule(torch.nn.Module):
    """An exportable module from content and style tensors to stylised pixels."""

    def __init__(self, strap: Strap) -> None:
        super().__init__()
        self.strap, self.encoder, self.decoder = strap, strap.encoder, strap.decoder

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        content_features = self.encoder(content)
        return self.strap.decode_with_style(content_features, compute_moments(self.encoder(style)))


def measure_adain(
    runner: ProgramRunner, name: str, network: Strap, precision: str, *flags: object
) -> Measurement:
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model.safetensors")
        weight_flags = network.save_weights(Path(directory))
        runner.run_command("import-adain", *weight_flags, "--out", model_path)
        tile_count = 32 if runner.is_gpu else 1
        flags += ("--model", model_path, "--tiles", tile_count, "--precision", precision)
        return runner.measure_throughput(*flags, name=name)


def select_precision(runner: ProgramRunner) -> str:
    """The fidelity check of `--precision auto` is meaningless for random weights."""
    if runner.data_directory is None:
        return "fp32"
    network = Strap.load_relu3_1(runner.data_directory / "adain/relu3_1")
    measurement = measure_adain(runner, "", network, "auto", "--content-size", 64, "--rounds", 1)
    return measurement.name.rpartition(" ")[2]


def run_benchmark(runner: ProgramRunner) -> Iterator[Comparison]:
    network = Strap(create_encoder(), create_decoder()).randomize_weights()
    precision = select_precision(runner)
    for size in (256, 1024):
        name = f"Full VGG shape at {size} px"
        candidate = measure_adain(runner, name, network, precision, "--content-size", size)
        inputs = (torch.rand(1, 3, size, size), torch.rand(1, 3, 256, 256))
        engines = compile_for_engines(_StrapModule(network).eval(), inputs, runner.thread_count)
        for engine_name, function in engines.items():
            peer = measure_function(
                partial(function, *inputs), 1, runner.duration_seconds, engine_name
            )
            yield Comparison(candidate, peer, Target(2))

"""Compares slideaug's models with the larger published ones that they replace, in eager PyTorch."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image

from bench.bags import get_models_directory
from bench.feature_baselines import UNet
from bench.histaug import GPU_ROW_COUNT, measure_eager_peer
from bench.histaug_network import HistAugNetwork, HistAugShape
from bench.peer_networks import STUDENT_PATH
from bench.strap import Strap, create_decoder, create_encoder
from bench.styles import measure_adain
from bench.table import Comparison, Measurement
from bench.timing import ProgramRunner, measure_function, measure_module


def measure_unet(runner: ProgramRunner) -> Measurement:
    dtype = torch.bfloat16 if runner.is_gpu else torch.float32
    rows = torch.randn(GPU_ROW_COUNT if runner.is_gpu else 256, 512).to(runner.device, dtype)
    module = UNet().eval().to(runner.device, dtype)
    return measure_module(module, [rows], runner.duration_seconds, "UNet")


def measure_histaug(runner: ProgramRunner, width: int) -> Measurement:
    # The published models have tokens of 128 features.
    shape = HistAugShape(width, chunk_size=math.ceil(width / 128))
    return measure_eager_peer(runner, HistAugNetwork(shape))


def compare_bags(runner: ProgramRunner) -> Iterator[Comparison]:
    histaug = measure_histaug(runner, 1024)
    for name in ("site", "paired"):
        path = get_models_directory(runner) / f"{name}.safetensors"
        yield Comparison(runner.measure_throughput("--model", path, name=f"`{name}`"), histaug)
    mlp_flags: dict[str, tuple[object, ...]] = {
        "": (),
        ", exact": ("--precision", "fp32"),
        ", 100 rows": ("--rows", 100),
        ", 200,000 rows": ("--rows", 200_000, "--rounds", 2),
        ", 32 clients": ("--clients", 32, "--rows", 2000),
    }
    for name, flags in mlp_flags.items():
        yield Comparison(runner.measure_throughput(*flags, name=f"`mlp`{name}"), histaug)
    for width in (192, 2560):
        mlp = runner.measure_throughput("--width", width, name=f"`mlp`, {width:,} features")
        yield Comparison(mlp, measure_histaug(runner, width))
    yield Comparison(
        runner.measure_throughput("--width", 512, name="`mlp`, 512 features"),
        measure_unet(runner),
    )


def measure_strap_script(runner: ProgramRunner, network: Strap) -> Measurement:
    pixels = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    tile = Image.fromarray(pixels)
    device_network = network.to(runner.device)
    return measure_function(
        lambda: device_network(tile, tile), 1, runner.duration_seconds, "STRAP script"
    )


def compare_tiles(runner: ProgramRunner) -> Iterator[Comparison]:
    if runner.data_directory:
        trained_network = Strap.load_relu3_1(runner.data_directory / "adain/relu3_1")
        trained_adain = measure_adain(runner, "Trained relu3_1", trained_network, "auto")
        yield Comparison(trained_adain, measure_strap_script(runner, trained_network))
    full_network = Strap(create_encoder(), create_decoder()).randomize_weights()
    script = measure_strap_script(runner, full_network)
    yield Comparison(measure_adain(runner, "Full VGG shape", full_network, "fp32"), script)
    flags = ("--model", STUDENT_PATH, "--tiles", 1024 if runner.is_gpu else 16)
    for tile_size in (96, 256, 512):
        name = f"The student, {tile_size} px"
        student = runner.measure_throughput(*flags, "--tile-size", tile_size, name=name)
        yield Comparison(student, script)


def run_benchmark(runner: ProgramRunner) -> Iterator[Comparison]:
    yield from compare_bags(runner)
    yield from compare_tiles(runner)

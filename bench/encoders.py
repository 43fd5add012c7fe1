"""Times the whole `extract` command on a generated slide."""

import json
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import timm
import torch

from bench.slides import TILE_SIZE, read_tissue_tiles, write_slide
from bench.table import Comparison, Measurement, Target
from bench.timing import ProgramRunner, measure_function

ROUND_COUNT = 3
# Tiles on a side of the slide, chosen so that each peer takes about 10 seconds on two cores.
CPU_SLIDE_SIDE_BY_ENCODER = {
    "resnet18.a1_in1k": 20,
    "resnet50.a1_in1k": 14,
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k": 24,
}
GPU_SLIDE_SIDE = 92
GPU_TARGET_SECONDS_BY_ENCODER = {"resnet18": 2, "vit_large_patch16_224": 4}
GPU_BATCH_SIZE = 256


def run_extract(
    runner: ProgramRunner, encoder: object, slide_path: Path
) -> tuple[float, np.ndarray, torch.Tensor, str]:
    """Returns the elapsed seconds, the coordinates, the features and the precision."""
    bag_path = slide_path.with_suffix(".h5")
    bag_path.unlink(missing_ok=True)
    flags = ("--encoder", encoder, "--out", bag_path.parent, *runner.device_flags)
    start_time = time.perf_counter()
    runner.run_command("extract", slide_path, *flags)
    elapsed_seconds = time.perf_counter() - start_time
    with h5py.File(bag_path) as file:
        precision = json.loads(file.attrs["recipe"])["precision"]
        features = torch.from_numpy(file["features"][()])
        return elapsed_seconds, file["coords"][()], features, precision


@torch.inference_mode()
def compare_with_script(runner: ProgramRunner, encoder_name: str, slide_path: Path) -> Comparison:
    """The script is given the tiles' coordinates and a loaded model."""
    import openslide  # A GPU host need not have these.
    from torchvision import transforms

    model = timm.create_model(encoder_name, pretrained=True, num_classes=0).eval()
    config = timm.data.resolve_model_data_config(model)  # type: ignore[attr-defined,no-untyped-call]
    transform = transforms.Compose(
        [
            transforms.Resize(224, transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize(config["mean"], config["std"]),
        ]
    )

    def encode_tiles(slide: openslide.OpenSlide, coords: np.ndarray) -> torch.Tensor:
        regions = (slide.read_region((x, y), 0, (TILE_SIZE, TILE_SIZE)) for x, y in coords.tolist())
        features: torch.Tensor = model(
            torch.stack([transform(region.convert("RGB")) for region in regions])
        )
        return features

    rates, script_rates = [], []
    for _ in range(ROUND_COUNT):
        elapsed_seconds, coords, features, precision = run_extract(runner, encoder_name, slide_path)
        rates.append(len(coords) / elapsed_seconds)
        start_time, slide = time.perf_counter(), openslide.OpenSlide(slide_path)
        batches = np.split(coords, range(8, len(coords), 8))
        script_features = torch.cat([encode_tiles(slide, batch) for batch in batches])
        script_rates.append(len(coords) / (time.perf_counter() - start_time))
    min_cosine = torch.cosine_similarity(features, script_features).min()
    name = f"{encoder_name.partition('.')[0]}, {precision}, minimum cosine {min_cosine:.5f}"
    script = Measurement(script_rates, "timm and openslide-python")
    return Comparison(Measurement(rates, name), script, Target(2))


@torch.inference_mode()
def compare_with_encoder_alone(
    runner: ProgramRunner, architecture: str, slide_path: Path
) -> Comparison:
    """The weights are random, so that the host needs no network. They do not affect the timing."""
    with torch.device(runner.device):
        model = timm.create_model(architecture, num_classes=0).eval()
    encoder_directory = slide_path.with_name(architecture)
    timm.models._hub.save_for_hf(model, str(encoder_directory), safe_serialization=True)
    runs = [run_extract(runner, encoder_directory, slide_path) for _ in range(ROUND_COUNT)]
    _, coords, _, precision = runs[0]
    name = f"{architecture}, {len(coords):,} tiles, {precision}"

    batch = torch.rand(GPU_BATCH_SIZE, 3, 224, 224, device=runner.device, dtype=torch.float16)
    batch = batch.contiguous(memory_format=torch.channels_last)
    model.half().to(memory_format=torch.channels_last)
    peer = measure_function(
        partial(model, batch), len(batch), runner.duration_seconds, "The encoder alone, in timm"
    )
    return Comparison(
        Measurement([elapsed_seconds for elapsed_seconds, *_ in runs], name, "s"),
        peer.convert_to_duration(len(coords), "s"),
        Target(GPU_TARGET_SECONDS_BY_ENCODER[architecture], is_ratio=False),
    )


def run_benchmark(runner: ProgramRunner) -> Iterator[Comparison]:
    compare = compare_with_encoder_alone if runner.is_gpu else compare_with_script
    side_by_encoder = CPU_SLIDE_SIDE_BY_ENCODER
    if runner.is_gpu:
        side_by_encoder = dict.fromkeys(GPU_TARGET_SECONDS_BY_ENCODER, GPU_SLIDE_SIDE)
    for encoder_name, side in side_by_encoder.items():
        with tempfile.TemporaryDirectory() as directory:
            slide_path = Path(directory, "slide.tiff")
            write_slide(slide_path, side * TILE_SIZE, read_tissue_tiles(runner.data_directory))
            yield compare(runner, encoder_name, slide_path)

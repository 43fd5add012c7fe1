"""Measures the errors that `slideaug check-bags` reports for correctly and wrongly made bags.

The bags are made with openslide-python and timm.

python -m bench.feature_check --data DATA --program build/bin/slideaug
"""

import argparse
import io
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import openslide
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image

from bench.table import print_table_row
from bench.timing import ProgramRunner

TILE_SIZE, INPUT_SIZE = 256, 224
TILES_PER_SLIDE = 6
# In level-0 pixels. The program reads the first from a pyramid level, and downscales the second.
SPAN_BY_SLIDE = {"TCGA-CR-7395-01A-01-TS1.svs": 512, "CMU-1-Small-Region.svs": 384}
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Encoder = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Pipeline:
    """How a tool turns a tile's position into the row that it stores."""

    tile_filter: Image.Resampling = Image.Resampling.BICUBIC
    input_filter: Image.Resampling = Image.Resampling.BICUBIC
    span_factor: float = 1
    offset: int = 0
    crops_input: bool = False
    is_cached_as_jpeg: bool = False
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD

    def read_input(self, slide: openslide.OpenSlide, corner: np.ndarray, span: int) -> np.ndarray:
        x, y = (corner + self.offset).tolist()
        size = round(span * self.span_factor)
        image = slide.read_region((x, y), 0, (size, size)).convert("RGB")
        image = image.resize((TILE_SIZE, TILE_SIZE), self.tile_filter)
        if self.is_cached_as_jpeg:
            image.save(buffer := io.BytesIO(), "JPEG")
            image = Image.open(buffer)
        if self.crops_input:
            margin = (TILE_SIZE - INPUT_SIZE) // 2
            image = image.crop((margin, margin, TILE_SIZE - margin, TILE_SIZE - margin))
        image = image.resize((INPUT_SIZE, INPUT_SIZE), self.input_filter)
        pixels: np.ndarray = (np.asarray(image) / 255 - self.mean) / self.std
        return pixels.transpose(2, 0, 1)

    @torch.inference_mode()
    def encode_tiles(
        self, encoder: Encoder, slide_path: Path, corners: np.ndarray, span: int
    ) -> np.ndarray:
        with openslide.OpenSlide(slide_path) as slide:
            inputs = np.stack([self.read_input(slide, corner, span) for corner in corners])
        return encoder(torch.from_numpy(inputs).float()).half().numpy()


PIPELINES = {
    "Bicubic tiles from level 0": Pipeline(),
    "Bilinear tiles and inputs": Pipeline(Image.Resampling.BILINEAR, Image.Resampling.BILINEAR),
    "An offset of one pixel": Pipeline(offset=1),
    "Tiles cached as JPEG": Pipeline(is_cached_as_jpeg=True),
    "Wrong crop": Pipeline(crops_input=True),
    "Wrong normalisation": Pipeline(mean=(0.5,) * 3, std=(0.5,) * 3),
    "Wrong magnification": Pipeline(span_factor=0.5),
}


def find_tissue_corners(slide_path: Path, span: int) -> np.ndarray:
    """Returns the corners of a grid whose tiles are darker than the background."""
    with openslide.OpenSlide(slide_path) as slide:
        columns, rows = (size // span for size in slide.dimensions)
        image = slide.read_region((0, 0), 0, (columns * span, rows * span))
    brightness = np.asarray(image.convert("L").reduce(span))
    return span * np.argwhere(brightness.T < 205)


def write_trident_bag(path: Path, features: np.ndarray, corners: np.ndarray, span: int) -> None:
    with h5py.File(path, "w") as file:
        file["features"], file["coords"] = features, corners
        file["coords"].attrs.update(patch_size=TILE_SIZE, patch_size_level0=span)


def load_truncated_resnet() -> tuple[str, Encoder]:
    """Returns the value of --encoder and timm's network, for CLAM's cut of other weights."""
    model = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).eval()
    model.layer4 = torch.nn.Identity()
    return f"resnet50_trunc={hf_hub_download('timm/resnet50.a1_in1k', 'model.safetensors')}", model


def load_encoders() -> dict[str, tuple[str, Encoder]]:
    """Maps a description to the value of --encoder and to timm's network."""
    dinov2_name = "vit_small_patch14_reg4_dinov2.lvd142m"
    dinov2 = timm.create_model(dinov2_name, pretrained=True, num_classes=0, img_size=INPUT_SIZE)
    resnet18 = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    return {
        "ResNet18": ("resnet18", resnet18.eval()),
        "ResNet50 to layer3": load_truncated_resnet(),
        "DINOv2-S": (f"timm/{dinov2_name}", dinov2.eval()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The test data directory")
    parser.add_argument("--program", type=Path, required=True, help="The slideaug executable")
    args = parser.parse_args()
    runner, encoders = ProgramRunner(args.program), load_encoders()
    slides = []
    for name, span in SPAN_BY_SLIDE.items():
        corners = find_tissue_corners(args.data / "slides" / name, span)
        indices = np.linspace(0, len(corners) - 1, TILES_PER_SLIDE, dtype=int)
        slides.append((args.data / "slides" / name, corners[indices], span))
    print_table_row("The bags", *encoders)
    print("|---" * (1 + len(encoders)) + "|")
    for description, pipeline in PIPELINES.items():
        cells = []
        for encoder_name, encoder in encoders.values():
            with tempfile.TemporaryDirectory() as directory:
                for path, corners, span in slides:
                    features = pipeline.encode_tiles(encoder, path, corners, span)
                    write_trident_bag(Path(directory, path.stem + ".h5"), features, corners, span)
                output = runner.run_command(
                    *("check-bags", args.data / "slides", "--bags", directory),
                    *("--encoder", encoder_name, "--input-size", INPUT_SIZE),
                    *("--max-feature-error", 100, *runner.device_flags),
                )
            error, cosine = re.findall(r"(?:relative error|cosine similarity) ([\d.]+)", output)
            cells.append(f"{error} (cosine {cosine})")
        print_table_row(description, *cells)


if __name__ == "__main__":
    main()

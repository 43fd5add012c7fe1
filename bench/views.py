"""Compares each view with the fastest equivalent transform, on one core as in a loader's worker."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import albumentations
import cv2
import numpy as np
import slideaug
import slideaug.albumentations
import torch
import torchstain
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from bench.slides import create_tile_batch
from bench.table import Comparison, Target
from bench.timing import ProgramRunner, measure_fastest, measure_function

# Pairs of a tile count and a size in pixels.
SHAPES = ((1, 96), (1, 256), (1, 512), (64, 224))
MASKED_VIEWS = ("composed", "rotation", "warp", "elastic")
MASKED_SIZES = (96, 256, 512)

TileFunction = Callable[[np.ndarray], object]


def create_albumentations_transforms() -> dict[str, list[albumentations.BasicTransform]]:
    """Maps each view to the transforms that could replace it, with the view's default ranges."""
    warp_options = {"border_mode": cv2.BORDER_REFLECT_101, "p": 1}

    def create_stain_transform(limit: float) -> albumentations.BasicTransform:
        return albumentations.HEStain(
            method="preset",
            intensity_scale_range=(1 - limit, 1 + limit),
            intensity_shift_range=(-limit, limit),
            augment_background=True,
            p=1,
        )

    composed_steps = [
        albumentations.D4(p=1),
        albumentations.Affine((0.8, 2), rotate=(-45, 45), keep_ratio=True, **warp_options),
        create_stain_transform(0.08),
        albumentations.ColorJitter(0.08, 0.12, 0.16, 0.02, p=1),
        albumentations.Sharpen(method="gaussian", p=1),
    ]
    return {
        "composed": [albumentations.Compose(composed_steps)],
        "rotation": [albumentations.D4(p=1)],
        "warp": [albumentations.Affine((0.9, 1.1), rotate=(-45, 45), **warp_options)],
        "affine": [
            albumentations.Affine(
                (0.9, 1.1), 0.05, rotate=(-10, 10), shear=(-10, 10), **warp_options
            )
        ],
        "elastic": [albumentations.ElasticTransform(512, 15.4, **warp_options)],
        "blur": [albumentations.GaussianBlur(0, (0.5, 1.5), p=1)],
        "sharpness": [
            albumentations.Sharpen(method=method, p=1) for method in ("gaussian", "kernel")
        ],
        "colour": [
            albumentations.ColorJitter(0.35, 0.5, 0, 0, p=1),
            albumentations.RandomBrightnessContrast(0.35, 0.5, brightness_by_max=False, p=1),
        ],
        "hsv": [albumentations.HueSaturationValue(9, 30, 0, p=1)],
        "hed": [create_stain_transform(0.05)],
        "stain": [create_stain_transform(0.2)],
    }


def create_torchvision_transforms() -> dict[str, list[Any]]:
    """Maps each of MASKED_VIEWS to its steps in torchvision, which has no stain jitter."""
    turns = [v2.RandomRotation((angle, angle)) for angle in (0, 90, 180, 270)]
    rotation = [v2.RandomChoice(turns), v2.RandomHorizontalFlip()]
    create_warp = partial(v2.RandomAffine, 45, interpolation=InterpolationMode.BILINEAR)
    colour_steps = [v2.ColorJitter(0.08, 0.12, 0.16, 0.02), v2.RandomAdjustSharpness(2, p=1)]
    return {
        "composed": [*rotation, create_warp(scale=(0.8, 2)), *colour_steps],
        "rotation": rotation,
        "warp": [create_warp(scale=(0.9, 1.1))],
        "elastic": [v2.ElasticTransform()],  # Its default kernel is smaller than the view's.
    }


def create_peers(reference: np.ndarray) -> dict[str, dict[str, TileFunction]]:
    """Maps each view to its peers, by name."""

    def apply_transform(transform: albumentations.BasicTransform, tile: np.ndarray) -> object:
        # A flip or a rotation may return strides instead of moving the pixels.
        return np.ascontiguousarray(transform(image=tile)["image"])

    def get_name(transform: albumentations.BasicTransform) -> str:
        return " ".join(
            (f"`{type(transform).__name__}`", getattr(transform, "method", ""))
        ).rstrip()

    peers: dict[str, dict[str, TileFunction]] = {
        view: {get_name(transform): partial(apply_transform, transform) for transform in transforms}
        for view, transforms in create_albumentations_transforms().items()
    }
    macenko = torchstain.normalizers.MacenkoNormalizer(backend="torch")
    reinhard = torchstain.normalizers.ReinhardNormalizer(backend="torch")

    def convert_to_tensor(tile: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(tile).permute(2, 0, 1)

    reinhard.fit(convert_to_tensor(reference))
    peers["macenko"] = {
        "torchstain": lambda tile: macenko.normalize(convert_to_tensor(tile), stains=False)
    }
    peers["reinhard"] = {"torchstain": lambda tile: reinhard.normalize(convert_to_tensor(tile))}
    return peers


@contextmanager
def use_one_core() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        cv2.setNumThreads(1)
        yield


def compare_masked_pipelines(runner: ProgramRunner) -> Iterator[Comparison]:
    """Times a tile with a uint8 mask, in the Compose of each framework."""
    duration_seconds = runner.duration_seconds / 3
    for view, size in itertools.product(MASKED_VIEWS, MASKED_SIZES):
        tile = create_tile_batch(runner.data_directory, 1, size)[0]
        mask = tile[..., 0] // 64
        image = tv_tensors.Image(np.ascontiguousarray(tile.transpose(2, 0, 1)))
        functions = {
            "Albumentations": [
                partial(albumentations.Compose(transforms), image=tile, mask=mask)
                for transforms in (
                    [slideaug.albumentations.Stylize(view=view)],
                    create_albumentations_transforms()[view],
                )
            ],
            "torchvision": [
                partial(v2.Compose(transforms), image, tv_tensors.Mask(mask))
                for transforms in (
                    [slideaug.Stylize(view=view)],
                    create_torchvision_transforms()[view],
                )
            ],
        }
        for framework, (function, peer_function) in functions.items():
            yield Comparison(
                measure_function(function, 1, duration_seconds, f"`{view}` with a mask, {size} px"),
                measure_function(peer_function, 1, duration_seconds, framework),
                Target(2),
            )


def compare_views(runner: ProgramRunner) -> Iterator[Comparison]:
    def transform_tiles(function: TileFunction, tiles: np.ndarray) -> object:
        return [function(tile) for tile in tiles]

    duration_seconds = runner.duration_seconds / 3
    engine = slideaug.Engine(device="cpu")
    reference = create_tile_batch(runner.data_directory, 1, 256)[0]
    for view, peers in create_peers(reference).items():
        for tile_count, size in SHAPES:
            tiles = create_tile_batch(runner.data_directory, tile_count, size)
            augment = partial(
                engine.stylize_tiles, tiles if tile_count > 1 else tiles[0], view=view
            )
            name = f"`{view}`, {tile_count} x {size} px"
            functions = {
                peer_name: partial(transform_tiles, function, tiles)
                for peer_name, function in peers.items()
            }
            yield Comparison(
                measure_function(augment, tile_count, duration_seconds, name),
                measure_fastest(functions, tile_count, duration_seconds),
                Target(2),
            )


def run_benchmark(runner: ProgramRunner) -> Iterator[Comparison]:
    with use_one_core():
        yield from compare_views(runner)
        yield from compare_masked_pipelines(runner)

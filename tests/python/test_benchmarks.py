"""A benchmark's peer must do the same work as slideaug, and its table must report a miss."""

import numpy as np
import pytest
import slideaug
import torch
from program import PROGRAM
from safetensors.torch import safe_open, save_file

from bench.bags import generate_rows, get_models_directory
from bench.peer_networks import (
    STYLE_BANK_PATH,
    PairedNetwork,
    SiteNetwork,
    StainJitter,
    StudentNetwork,
)
from bench.slides import create_tile_batch
from bench.strap import compute_psnr
from bench.table import Comparison, Measurement, Target
from bench.timing import ProgramRunner

WIDTH = 48


@pytest.fixture(scope="module")
def denoiser_directory():
    return get_models_directory(ProgramRunner(PROGRAM), WIDTH)


@pytest.mark.parametrize("model_name", ["paired", "site"])
def test_peer_denoiser_has_the_same_distribution(denoiser_directory, model_name):
    path = denoiser_directory / f"{model_name}.safetensors"
    options = {"strength": 0.75, "view_per_row": True, "skip_distribution_check": True}
    rows = torch.from_numpy(generate_rows(1, WIDTH)).repeat(4000, 1)
    torch.manual_seed(0)
    if model_name == "paired":
        # These values are at 0.5 and -0.5 in the view's default ranges.
        options["views"] = "colour@brightness=1.175@contrast=0.75"
        expected = PairedNetwork(path, torch.tensor([0.5, -0.5]), 0.75)(rows).detach()
    else:
        network = SiteNetwork(path, 0.75)
        expected = torch.stack([network(row) for row in rows])
    engine = slideaug.Engine(denoiser_directory, "cpu", precision="fp32")
    actual = engine.augment_bag(rows, model_name, seed=0, **options)

    assert ((actual - rows).norm(dim=1) > 0).all()
    standard_errors = expected.std(0) * (2 / len(rows)) ** 0.5
    assert ((actual.mean(0) - expected.mean(0)).abs() < 5 * standard_errors + 1e-4).all()
    torch.testing.assert_close(actual.std(0), expected.std(0), rtol=0.1, atol=1e-5)


def test_peer_student_equals_the_bundled_student(tmp_path):
    network, style_index = StudentNetwork().requires_grad_(False), 3
    bank_path = tmp_path / "one.styles"
    metadata = safe_open(STYLE_BANK_PATH, "pt").metadata()
    save_file({"statistics": network.styles[style_index, None]}, bank_path, metadata)
    tiles = create_tile_batch(None, 1, 256)
    actual = slideaug.Engine(device="cpu", styles=bank_path, precision="fp32").stylize_tiles(tiles)
    expected = network(torch.from_numpy(tiles), torch.tensor([style_index])).numpy()
    assert compute_psnr(actual[0], expected[0]) > 50
    assert compute_psnr(actual[0], tiles[0]) < 25


def test_peer_stain_jitter_equals_the_view():
    tiles = create_tile_batch(None, 2, 64)
    actual = slideaug.Engine(device="cpu").stylize_tiles(tiles, view="stain@scale=1.1@shift=0.05")
    expected = StainJitter((1.1, 1.1), (0.05, 0.05))(torch.from_numpy(tiles))
    np.testing.assert_allclose(actual.astype(int), expected, atol=1)
    assert compute_psnr(actual, tiles) < 35


@pytest.mark.parametrize(
    ("unit", "target", "expected"),
    [
        ("", Target(3), "3x: met"),
        ("", Target(3.1), "3.1x: **missed**"),
        ("ms", Target(1.15), "1.15x: **missed**"),
        ("", Target(7, is_ratio=False), "7: **missed**"),
        ("s", Target(7, is_ratio=False), "7 s: met"),
    ],
)
def test_verdict_compares_the_median_with_the_target(unit, target, expected):
    comparison = Comparison(Measurement([1, 6, 100], unit=unit), Measurement([2]), target)
    assert comparison.format_verdict() == expected

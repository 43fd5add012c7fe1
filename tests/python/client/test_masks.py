"""Masks follow the geometry of their tiles.

The reference is a tile whose red and green levels are its own coordinates. Bilinear interpolation
and rounding then give the coordinates of the nearest source pixel, independently of the mask code.
"""

import re
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from program import run_program
from slideaug import Engine, Stylize
from slideaug._masks import is_geometric_view

GEOMETRIC_VIEWS = ("rotation", "warp@angle=-180..180@zoom=0.25..4", "affine", "elastic")


@pytest.fixture(scope="module")
def engine():
    return Engine(device="cpu")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def create_coordinate_tile(height, width):
    y, x = np.indices((height, width), np.uint8)
    return np.stack([x, y, np.zeros_like(x)], -1)


def sample_mask(mask, coordinate_tile):
    return mask[coordinate_tile[..., 1], coordinate_tile[..., 0]]


@pytest.mark.parametrize("view", GEOMETRIC_VIEWS)
def test_mask_has_label_of_nearest_source_pixel(engine, view):
    transform, rng = Stylize(engine, view=view), np.random.default_rng(0)
    sizes = [(1, 1), (1, 9), (9, 1), (2, 2), (256, 256), *[(37, 37)] * 12]
    for size in [*sizes, *rng.integers(2, 257, (10, 2)).tolist()]:
        labels = rng.integers(-(2**63), 2**63, (*size, 2))
        masks = [labels[..., 0].astype(dtype) for dtype in ("u1", "i2", ">i4", "i8", "f4")]
        masks += [labels[..., 0] > 0, labels, labels.view("u1")[..., :5]]
        tile, results = transform(create_coordinate_tile(*size), masks)
        for mask, result in zip(masks, results, strict=True):
            np.testing.assert_array_equal(result, sample_mask(mask, tile), strict=True)


@pytest.mark.parametrize("view", GEOMETRIC_VIEWS)
def test_mask_wider_than_a_strip_follows(engine, view):
    rows, columns = np.indices((300, 300))
    tile = np.stack([columns.clip(0, 255), (columns - 44).clip(0, 255), rows.clip(0, 255)], -1)
    transform = Stylize(engine, view=view)
    for _ in range(4):
        result, masks = transform(tile.astype(np.uint8), list(tile.transpose(2, 0, 1)))
        np.testing.assert_array_equal(np.stack(masks, -1), result)


def test_composed_steps_apply_in_order_and_skip_together(engine):
    view = "warp@p=0.7@zoom=1..1.5+blur@radius=0+rotation@p=0.7+elastic@p=0.7+affine@p=0.7"
    tiles = np.stack([create_coordinate_tile(96, 96)] * 40)
    tiles, masks = Stylize(engine, p=0.8, view=view)(tiles, tiles[..., :2].astype(np.int32))
    errors = np.abs(masks - tiles[..., :2])
    # Each of three steps rounds the image and the mask separately.
    assert errors.max() <= 3 and errors.mean() < 0.5
    assert len(np.unique(masks, axis=0)) > 25


def test_only_geometric_steps_change_a_mask(engine):
    help_text = run_program("stylize", "--help").partition("Steps, with their default ranges:")[2]
    names = re.findall(r"^ *([a-z]+)(?:@|$)", help_text.partition("The preset")[0], re.MULTILINE)
    assert len(names) >= 13
    tile, mask = create_coordinate_tile(32, 32), np.arange(32 * 32).reshape(32, 32)
    for name in names:
        options = {"content_size": 64} if name == "style" else {}
        # The fixed flip makes the extension run, which must ignore every photometric step.
        view = "rotation@turns=1" if name == "rotation" else f"{name}+rotation@turns=0@mirror=1"
        result = Stylize(engine, view=view, **options)(tile, mask)[1]
        assert is_geometric_view(name) == (not np.array_equal(result, mask[:, ::-1])), name
    assert is_geometric_view("composed") and is_geometric_view("stain@p=0.5+WARP")


@pytest.mark.parametrize("view", ["rotation+style@alpha=0", "style@alpha=0+rotation"])
def test_mask_follows_a_view_with_a_style(view, device):
    mask = torch.zeros(6, 64, 64, dtype=torch.bool, device=device)
    mask[:, :16, :40] = True
    tiles = torch.where(mask, 0.1, 0.9)[:, None].expand(-1, 3, -1, -1)
    tiles, masks = Stylize(Engine(device=device), view=view, content_size=64)(tiles, mask)
    assert masks.device == mask.device and len(masks.unique(dim=0)) > 2
    assert ((tiles.mean(1) < 0.5) == masks).float().mean((1, 2)).min() > 0.97


def test_server_and_engine_give_equal_samples(engine, client):
    sample, results = (create_coordinate_tile(40, 48), np.arange(40 * 48).reshape(40, 48)), []
    for backend in (engine, client):
        torch.manual_seed(0)
        results.append(Stylize(backend, view="composed")(sample))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("mode", ["1", "L", "P", "I", "I;16", "F"])
def test_pillow_mask_keeps_its_mode_and_palette(engine, mode):
    mask = Image.fromarray(np.random.default_rng(0).integers(0, 256, (21, 30), np.uint8))
    mask = mask.convert(mode)
    if mode == "P":
        mask.putpalette(bytes(range(256)) * 3)
    image = Image.fromarray(create_coordinate_tile(21, 30))
    result = Stylize(engine, view="warp")({"mask": mask, "image": image})
    assert (result["mask"].mode, result["mask"].getpalette()) == (mode, mask.getpalette())
    expected = sample_mask(np.asarray(mask), np.asarray(result["image"]))
    np.testing.assert_array_equal(result["mask"], expected)


def test_geometry_without_the_extension_is_rejected_before_any_draw(client, monkeypatch):
    monkeypatch.setattr("slideaug._tile_augmenter.load_extension", Mock(side_effect=ImportError))
    with pytest.raises(ImportError, match="view='warp' requires the native extension"):
        Stylize(client, p=0, view="warp")(create_coordinate_tile(8, 8), np.zeros((8, 8)))

"""`slideaug check-bags`, on tiles that the code of Trident, STAMP and CLAM has cut from a slide."""

# ruff: noqa: F811

import importlib
import itertools
import sys
from unittest import mock

import h5py
import numpy as np
import pytest
from peer_modules import import_peer_module  # noqa: F401
from program import run_program

timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
openslide = pytest.importorskip("openslide")
feature_check = pytest.importorskip("bench.feature_check")

TILE_COUNT = 5


@pytest.fixture
def encoder(require_hub_model):
    require_hub_model("timm/resnet18.a1_in1k")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    model.eval_transforms = timm.data.create_transform(224, interpolation="bicubic", crop_pct=1)
    return model.requires_grad_(False)


@pytest.fixture
def slide_path(data_directory):
    return data_directory / "slides/CMU-1-Small-Region.svs"


def assert_reproduced(slide_path, bags, *flags):
    output = run_program("check-bags", slide_path, "--bags", bags, "--encoder", "resnet18", *flags)
    assert "reproduces the existing bags" in output


def test_trident_bag_is_reproduced(import_peer_module, monkeypatch, encoder, slide_path, tmp_path):
    for name in ("geopandas", "shapely", "trident.segmentation_models.load"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock())
    module = import_peer_module("TRIDENT", "", "trident.wsi_objects.OpenSlideWSI")
    slide = module.OpenSlideWSI(str(slide_path), lazy_init=False, max_workers=0)
    corners = feature_check.find_tissue_corners(slide_path, 512)[:TILE_COUNT]
    importlib.import_module("trident.IO").coords_to_h5(
        corners, str(tmp_path / "coords.h5"), 256, 20, 10, "", *slide.dimensions, slide.name, 0
    )
    bags = tmp_path / "features"
    slide.extract_patch_features(encoder, str(tmp_path / "coords.h5"), str(bags), device="cpu")
    assert_reproduced(slide_path, bags)


def test_stamp_bag_is_reproduced(import_peer_module, encoder, slide_path, tmp_path):
    for dependency in ("beartype", "jaxtyping"):
        pytest.importorskip(dependency)
    tiling = import_peer_module("STAMP", "src", "stamp.preprocessing.tiling")
    geometry = {"tile_size_um": 256.0, "tile_size_px": 224}
    tiles = tiling.tiles_with_cache(
        slide_path,
        **geometry,
        cache_dir=None,
        cache_tiles_ext="jpg",
        max_supertile_size_slide_px=1024,
        max_workers=1,
        brightness_cutoff=200,
        canny_cutoff=0.02,
        default_slide_mpp=None,
    )
    tiles = list(itertools.islice(tiles, TILE_COUNT))
    features = encoder(torch.stack([encoder.eval_transforms(tile.image) for tile in tiles]))
    with h5py.File(tmp_path / "bag.h5", "w") as file:
        file["feats"] = features.half()
        file["coords"] = np.float32([(tile.coordinates.x, tile.coordinates.y) for tile in tiles])
        file.attrs.update(geometry, unit="um", stamp_version="2.4.0")
    assert_reproduced(slide_path, tmp_path / "bag.h5")


def test_clam_bag_of_a_pyramid_level_is_reproduced(
    import_peer_module, encoder, data_directory, tmp_path
):
    slide_path = data_directory / "slides/TCGA-CR-7395-01A-01-TS1.svs"
    with h5py.File(tmp_path / "patches.h5", "w") as file:
        file["coords"] = feature_check.find_tissue_corners(slide_path, 512)[:TILE_COUNT]
        file["coords"].attrs.update(patch_level=1, patch_size=256)
    transform = import_peer_module("CLAM", "", "utils.transform_utils").get_eval_transforms(
        feature_check.IMAGENET_MEAN, feature_check.IMAGENET_STD, 224
    )
    dataset = import_peer_module("CLAM", "", "dataset_modules.dataset_h5").Whole_Slide_Bag_FP(
        tmp_path / "patches.h5", openslide.OpenSlide(slide_path), transform
    )
    (batch,) = torch.utils.data.DataLoader(dataset, TILE_COUNT)
    with h5py.File(tmp_path / "bag.h5", "w") as file:
        file["features"], file["coords"] = encoder(batch["img"]), batch["coord"].int()
    assert_reproduced(slide_path, tmp_path / "bag.h5")

"""Exchanges bags and coordinates with the code of CLAM, Trident and STAMP, on real slides."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import h5py
import numpy as np
import pytest
from data_server import serve_data_root
from hdf5_contents import describe_objects, read_dataset
from images import read_tiles
from peer_modules import import_peer_module  # noqa: F401
from program import run_program

torch, openslide = pytest.importorskip("torch"), pytest.importorskip("openslide")
cv2 = pytest.importorskip("cv2")

CMU, TCGA = "CMU-1-Small-Region.svs", "TCGA-CR-7395-01A-01-TS1.svs"
NDPI = "test3-TRITC 2 (560).ndpi"
# A slide, its flags, and the largest mean absolute error of a tile that another filter resamples.
# Each test also shows that a shift by 4 pixels exceeds that error.
LEVEL_0 = CMU, (), 0
LEVEL_1 = TCGA, ("--slide-mpp", 0.25), 0.01
BETWEEN_LEVELS = CMU, ("--mpp", 0.8, "--size", 224), 3
RESAMPLED_LEVEL_1 = NDPI, (), 1


class MeanColour(torch.nn.Module):
    """An encoder with 24 features in [0, 4), which the denoiser of `models_directory` accepts."""

    enc_name = None

    @staticmethod
    def eval_transforms(image):
        return torch.from_numpy(np.array(image, np.float32)).permute(2, 0, 1) / 64

    def forward(self, images):
        return torch.nn.functional.adaptive_avg_pool2d(images, (2, 4)).flatten(1)


@pytest.fixture
def trident(import_peer_module, monkeypatch):  # noqa: F811
    for name in ("geopandas", "shapely", "trident.segmentation_models.load"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock())
    module = import_peer_module("TRIDENT", "", "trident.wsi_objects.OpenSlideWSI")
    return lambda path, **options: module.OpenSlideWSI(
        str(path), lazy_init=False, max_workers=0, **options
    )


@pytest.fixture
def clam(import_peer_module):  # noqa: F811
    import_peer_module("CLAM", "", "utils.utils")
    return SimpleNamespace(
        files=importlib.import_module("utils.file_utils"),
        tiles=import_peer_module("CLAM", "", "dataset_modules.dataset_h5"),
        bags=importlib.import_module("dataset_modules.dataset_generic"),
    )


@pytest.fixture
def stamp(import_peer_module):  # noqa: F811
    for dependency in ("beartype", "jaxtyping"):
        pytest.importorskip(dependency)
    import_peer_module("STAMP", "src", "stamp.types")
    sys.modules["stamp"].__version__ = "2.5.0"
    return SimpleNamespace(
        data=importlib.import_module("stamp.modeling.data"),
        encoder=importlib.import_module("stamp.encoding.encoder"),
        preprocessing=importlib.import_module("stamp.preprocessing"),
    )


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def server_flags(data_directory, models_directory, encoder_directory, data_root):
    with serve_data_root(data_root, models_directory, "--encoder", encoder_directory) as flags:
        yield flags


@pytest.fixture
def extract_bag(data_directory, server_flags, tmp_path):
    """A function that returns the slide's path, the bag's path, and the tiles by their corners."""

    def extract(slide_name, tiling_flags, format_name):
        slide_path = data_directory / "slides" / slide_name
        flags = ("--encoder", "small", "--format", format_name, "--sample", 6, *server_flags)
        run_program("extract", slide_path, *tiling_flags, *flags, "--out", tmp_path / format_name)
        run_program("tiles", slide_path, *tiling_flags, "--out", tmp_path / "tiles")
        (bag_path,) = (tmp_path / format_name).rglob("*.h5")
        return slide_path, bag_path, read_tiles(tmp_path / "tiles")

    return extract


def assert_same_tiles(actual_tiles, expected_tiles, tolerance):
    """`actual_tiles` has pairs of a corner and a PIL image, which may have more pixels."""
    errors, shifted_errors = [], []
    for corner, image in actual_tiles:
        expected = expected_tiles[tuple(corner)].astype(float)
        actual = cv2.resize(np.asarray(image), expected.shape[:2], interpolation=cv2.INTER_AREA)
        errors.append(np.abs(actual - expected).mean())
        shifted_errors.append(np.abs(actual[4:] - expected[:-4]).mean())
    print(f"largest error {max(errors):.3f}; after a shift {max(shifted_errors):.3f}")
    assert len(errors) >= 4
    assert max(errors) <= tolerance < max(shifted_errors)


@pytest.mark.parametrize(
    ("format_name", "case"),
    [
        ("trident", LEVEL_0),
        ("trident", LEVEL_1),
        ("clam", BETWEEN_LEVELS),
        ("clam", RESAMPLED_LEVEL_1),
    ],
)
def test_clam_reads_our_tiles(clam, extract_bag, format_name, case):
    slide_name, flags, tolerance = case
    slide_path, bag_path, tiles = extract_bag(slide_name, flags, format_name)
    slide = openslide.OpenSlide(slide_path)
    dataset = clam.tiles.Whole_Slide_Bag_FP(bag_path, slide, lambda image: image)
    items = [dataset[index] for index in range(len(dataset))]
    assert_same_tiles([(item["coord"], item["img"]) for item in items], tiles, tolerance)


def test_clam_trains_from_our_directory(clam, extract_bag, tmp_path):
    pandas = pytest.importorskip("pandas")
    _, bag_path, _ = extract_bag(CMU, (), "clam")
    table = pandas.DataFrame({"slide_id": [bag_path.stem], "label": [1]})
    dataset = clam.bags.Generic_Split(table, str(tmp_path / "clam"))
    features, _ = dataset[0]
    np.testing.assert_array_equal(features, read_dataset(bag_path))
    dataset.load_from_h5(True)
    h5_features, _, coords = dataset[0]
    assert torch.equal(h5_features, features)
    assert coords.shape == (6, 2)


@pytest.mark.parametrize(
    ("format_name", "case"),
    [
        ("trident", LEVEL_0),
        ("trident", LEVEL_1),
        ("trident", BETWEEN_LEVELS),
        ("trident", RESAMPLED_LEVEL_1),
        ("clam", BETWEEN_LEVELS),
    ],
)
def test_trident_reads_our_tiles_and_features(trident, extract_bag, tmp_path, format_name, case):
    slide_name, flags, tolerance = case
    slide_path, bag_path, tiles = extract_bag(slide_name, flags, format_name)
    slide = trident(slide_path, **({"mpp": 0.25} if slide_name == TCGA else {}))
    images, encoder = [], MeanColour()
    encoder.eval_transforms = lambda image: images.append(image) or torch.zeros(3, 4, 4)
    path = slide.extract_patch_features(encoder, str(bag_path), str(tmp_path / "f"), device="cpu")
    coords = read_dataset(path, "coords")
    assert_same_tiles(zip(coords, images, strict=True), tiles, tolerance)

    slide_encoder = mock.Mock(precision=torch.float32, return_value=torch.zeros(1, 4))
    slide_encoder.enc_name = "mean"
    slide.extract_slide_features(str(bag_path), slide_encoder, str(tmp_path / "s"), device="cpu")
    batch, _ = slide_encoder.call_args.args
    np.testing.assert_array_equal(batch["features"][0], read_dataset(bag_path))
    np.testing.assert_array_equal(batch["coords"][0], coords)
    grid_step = np.diff(np.unique([x for x, _ in tiles])).min()
    assert batch["attributes"]["patch_size_level0"] == grid_step


@pytest.mark.parametrize("case", [LEVEL_0, BETWEEN_LEVELS])
def test_stamp_reads_our_tiles_and_features(stamp, extract_bag, case):
    slide_name, flags, tolerance = case
    slide_path, bag_path, tiles = extract_bag(slide_name, flags, "stamp")
    assert stamp.data.detect_feature_type(bag_path.parent) == "tile"
    dataset = stamp.data.BagDataset(
        bags=[[bag_path]], ground_truths=torch.ones(1, 1), transform=None
    )
    features, coords_um, _, _ = dataset[0]
    np.testing.assert_array_equal(features, read_dataset(bag_path, "feats"))
    _, geometry, extractor = stamp.encoder.Encoder._read_h5(
        SimpleNamespace(precision=torch.float32), str(bag_path)
    )
    assert extractor == "slideaug:small"
    assert geometry.tile_size_px == len(next(iter(tiles.values())))

    # STAMP's heatmaps read these regions.
    slide = openslide.OpenSlide(slide_path)
    slide_mpp = stamp.preprocessing.get_slide_mpp_(slide, default_mpp=None)
    size = (round(geometry.tile_size_um / slide_mpp),) * 2
    corners = torch.round(coords_um / slide_mpp).long().tolist()
    regions = [(corner, slide.read_region(corner, 0, size).convert("RGB")) for corner in corners]
    assert_same_tiles(regions, tiles, tolerance)


def test_programs_reject_a_bag_without_their_geometry(clam, trident, stamp, extract_bag, tmp_path):
    slide_name, flags, _ = BETWEEN_LEVELS
    slide_path, trident_path, _ = extract_bag(slide_name, flags, "trident")
    _, stamp_path, _ = extract_bag(slide_name, flags, "stamp")
    for path in (trident_path, stamp_path):
        with pytest.raises(KeyError, match="patch_level"):
            clam.tiles.Whole_Slide_Bag_FP(path, None)
    slide = trident(slide_path)
    with pytest.raises(KeyError, match="patch_size"), pytest.warns(match="Trident coords format"):
        slide.extract_patch_features(MeanColour(), str(stamp_path), str(tmp_path), device="cpu")
    with pytest.raises(KeyError, match="patch_embeddings"):
        stamp.data.BagDataset(bags=[[trident_path]], ground_truths=torch.ones(1), transform=None)[0]


def assert_tiles_have_features(slide_path, coords_path, features, output_directory):
    """Asserts that the tiles of `--coords` are those that MeanColour encoded as `features`.

    Skips the tiles that may cross the slide's edge, beyond which the peers read black pixels.
    """
    run_program("tiles", slide_path, "--coords", coords_path, "--out", output_directory)
    tiles = read_tiles(output_directory)
    assert len(tiles) == len(features)
    max_corner = np.subtract(openslide.OpenSlide(slide_path).dimensions, 514)
    images = [MeanColour.eval_transforms(tiles[key]) for key in tiles if all(key <= max_corner)]
    differences = MeanColour()(torch.stack(images))[:, None] - torch.from_numpy(features).float()
    max_distance = differences.norm(dim=2).amin(1).max()
    print(f"largest distance {max_distance:.4f} in {len(images)} tiles")
    assert len(images) >= 4
    assert max_distance < 0.03


def augment_in_every_location(bag_path, features_name, data_root, server_flags, output_directory):
    """Returns the augmented bags, after asserting that only their features differ."""
    expected = describe_objects(bag_path)
    features = expected.pop(features_name)
    output_paths = [output_directory / "uploaded.h5", output_directory / "remote.h5"]
    inputs = [(bag_path,), (bag_path.relative_to(data_root), "--remote")]
    for input_flags, output_path in zip(inputs, output_paths, strict=True):
        run_program("augment", *input_flags, *server_flags, "--model", "bags", "--out", output_path)
        actual = describe_objects(output_path)
        augmented_features = actual.pop(features_name)
        assert actual == expected
        assert augmented_features[:2] == features[:2]
        assert augmented_features[2] != features[2]
    return output_paths


def test_we_read_the_files_of_trident(trident, data_directory, data_root, server_flags, tmp_path):
    slide_path, directory = data_directory / "slides" / CMU, data_root / "10x_256px_0px_overlap"
    slide = trident(slide_path)
    coords_path = slide.extract_tissue_coords(10, 256, str(directory))
    for extension in ("h5", "pt"):
        features_directory = str(directory / f"features_{extension}")
        slide.extract_patch_features(
            MeanColour(), coords_path, features_directory, "cpu", extension
        )
    (bag_path,), (pickle_path,) = directory.glob("features_h5/*"), directory.glob("features_pt/*")
    assert_tiles_have_features(slide_path, directory, read_dataset(bag_path), tmp_path / "tiles")

    paths = augment_in_every_location(bag_path, "/features", data_root, server_flags, tmp_path)
    for path in paths:
        slide_encoder = mock.Mock(precision=torch.float32, return_value=torch.zeros(1, 4))
        slide_encoder.enc_name = "mean"
        slide.extract_slide_features(str(path), slide_encoder, str(tmp_path / "s"), device="cpu")
        assert slide_encoder.call_args.args[0]["attributes"]["patch_size_level0"] == 512

    flags = (*server_flags, "--model", "bags", "--strength", 0, "--out", tmp_path / "copy.pt")
    run_program("augment", pickle_path, *flags)
    copy = torch.load(tmp_path / "copy.pt", weights_only=False)
    np.testing.assert_array_equal(copy, read_dataset(bag_path))


def test_we_read_the_legacy_coordinates_of_trident(clam, trident, data_directory, tmp_path):
    slide_path, coords_path = data_directory / "slides" / CMU, str(tmp_path / "coords.h5")
    coords = np.array([(700, 800), (1000, 900), (900, 1500), (800, 2000)])
    attributes = {"patch_size": 128, "patch_level": 0, "custom_downsample": 2}
    clam.files.save_hdf5(coords_path, {"coords": coords}, {"coords": attributes})
    with pytest.warns(match="Trident coords format"):
        path = trident(slide_path).extract_patch_features(
            MeanColour(), coords_path, str(tmp_path / "features"), "cpu"
        )
    assert_tiles_have_features(slide_path, path, read_dataset(path), tmp_path / "tiles")


def test_we_read_the_files_of_stamp(stamp, data_directory, data_root, server_flags, tmp_path):
    slide_path = tmp_path / "slides" / CMU
    slide_path.parent.mkdir()
    slide_path.symlink_to(data_directory / "slides" / CMU)
    stamp.preprocessing.extract_(
        wsi_dir=slide_path.parent,
        output_dir=data_root,
        wsi_list=None,
        cache_dir=None,
        cache_tiles_ext="jpg",
        extractor=stamp.preprocessing.Extractor(
            model=MeanColour(), transform=MeanColour.eval_transforms, identifier="colour"
        ),
        tile_size_px=224,
        tile_size_um=128.0,
        max_workers=1,
        device="cpu",
        default_slide_mpp=None,
        brightness_cutoff=240,
        canny_cutoff=0.02,
        generate_hash=False,
    )
    (bag_path,) = data_root.glob("colour/*.h5")
    features = read_dataset(bag_path, "feats")
    assert_tiles_have_features(slide_path, bag_path.parent, features, tmp_path / "tiles")

    for path in augment_in_every_location(bag_path, "/feats", data_root, server_flags, tmp_path):
        with h5py.File(path) as file:
            geometry = stamp.data.get_coords(file)
        assert (geometry.tile_size_um, geometry.tile_size_px) == (128, 224)
        np.testing.assert_array_equal(geometry.coords_um, read_dataset(bag_path, "coords"))

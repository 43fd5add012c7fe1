"""Each view, compared with a standard library's result for the recorded parameters."""

import h5py
import numpy as np
import pytest
import torch
from images import create_image, read_tiles
from PIL import Image
from program import run_expecting_failure, run_program
from reference import compute_relative_error
from scipy import ndimage

color = pytest.importorskip("skimage.color")
transform = pytest.importorskip("skimage.transform")
torchstain = pytest.importorskip("torchstain")
functional = pytest.importorskip("torchvision.transforms.functional")

VIEWS = ["rotation", "elastic", "affine", "blur", "colour", "hed", "stain", "macenko", "reinhard"]
SEED = 4


def convert_to_tensor(tile):
    return torch.from_numpy(tile.copy()).permute(2, 0, 1)


def apply_rotation(tile, quarter_turn_count, is_mirrored):
    return np.rot90(tile, int(quarter_turn_count))[:, :: -1 if is_mirrored else 1]


def apply_affine(tile, *displacements):
    anchors = 127.5 + np.array([[1, 1], [1, -1], [-1, -1]]) * 256 / 3
    displaced_anchors = anchors + 256 * np.reshape(displacements, (3, 2))
    inverse = transform.AffineTransform.from_estimate(displaced_anchors, anchors)
    return transform.warp(tile, inverse, order=1, mode="reflect", preserve_range=True)


def apply_blur(tile, sigma):
    return ndimage.gaussian_filter(tile.astype(float), (sigma, sigma, 0), mode="mirror")


def apply_color_jitter(tile, brightness, contrast):
    brightened = functional.adjust_brightness(convert_to_tensor(tile) / 255, brightness)
    return 255 * functional.adjust_contrast(brightened, contrast).permute(1, 2, 0).numpy()


def apply_hed_jitter(tile, *parameters):
    """scikit-image measures concentrations in units of the optical density -log(1e-6)."""
    gains, offsets = parameters[:3], np.divide(parameters[3:], -np.log(1e-6))
    return 255 * color.hed2rgb(color.rgb2hed(tile) * gains + offsets)


def apply_view(input_path, output_directory, view, *flags):
    flags = ("--view", view, "--seed", SEED, "--out", output_directory, *flags)
    run_program("stylize", input_path, *flags)
    return read_tiles(output_directory)


@pytest.fixture(scope="module")
def slide_path(data_directory):
    return data_directory / "slides/CMU-1-Small-Region.svs"


@pytest.fixture(scope="module")
def original_tiles(slide_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    run_program("tiles", slide_path, "--out", directory)
    return read_tiles(directory)


@pytest.fixture(scope="module")
def bag(slide_path, encoder_directory, tmp_path_factory):
    """The slide's open bag, with every view and a second draw of `hed`."""
    directory = tmp_path_factory.mktemp("bag")
    flags = ("--encoder", encoder_directory, "--views", "all,hed", "--seed", SEED)
    run_program("extract", slide_path, "--out", directory, *flags)
    with h5py.File(directory / f"{slide_path.stem}.h5") as file:
        yield file


@pytest.fixture(scope="module")
def views_directory(slide_path, encoder_directory, tmp_path_factory):
    """Holds the slide's tiles for each view in tiles/VIEW/, and their features in VIEW.h5."""
    directory = tmp_path_factory.mktemp("views")
    for view in (*VIEWS, "style"):
        flags = ("--view", view, "--seed", SEED, "--out", directory / "tiles" / view)
        run_program("stylize", slide_path, *flags)
    run_program("extract", directory / "tiles", "--encoder", encoder_directory, "--out", directory)
    return directory


@pytest.mark.parametrize(
    ("view", "apply_reference", "parameter_ranges", "mean_tolerance", "max_tolerance"),
    [
        ("rotation", apply_rotation, [(0, 3), (0, 1)], 0, 0),
        ("affine", apply_affine, [(-0.1, 0.1)] * 6, 0.5, 7),
        ("blur", apply_blur, [(0.5, 1.5)], 0.5, 3),
        ("colour", apply_color_jitter, [(0.65, 1.35), (0.5, 1.5)], 0.5, 1.5),
        ("hed", apply_hed_jitter, [(0.95, 1.05)] * 3 + [(-0.05, 0.05)] * 3, 0.3, 0.51),
        ("stain", apply_hed_jitter, [(0.8, 1.2)] * 3 + [(-0.2, 0.2)] * 3, 0.3, 0.51),
    ],
    ids=["rotation", "affine", "blur", "colour", "hed", "stain"],
)
def test_random_view_matches_reference(
    original_tiles,
    bag,
    views_directory,
    view,
    apply_reference,
    parameter_ranges,
    mean_tolerance,
    max_tolerance,
):
    actual_tiles = read_tiles(views_directory / "tiles" / view)
    dataset = bag[f"views/{view}/parameters"]
    assert len(dataset.attrs["names"].split()) == dataset.shape[1]
    parameters, errors = dataset[()], []
    for (x, y), tile_parameters in zip(bag["coords"][()], parameters, strict=True):
        expected = apply_reference(original_tiles[x, y], *tile_parameters.tolist())
        errors.append(np.abs(actual_tiles[x, y] - expected.astype(float)))
    print(f"{view}: mean error {np.mean(errors):.3f}, maximum {np.max(errors):.2f}")
    assert np.mean(errors) <= mean_tolerance
    assert np.max(errors) <= max_tolerance
    lower, upper = np.transpose(parameter_ranges)
    assert ((parameters >= lower - 1e-6) & (parameters <= upper + 1e-6)).all()
    assert (np.ptp(parameters, 0) > 0.75 * (upper - lower)).all()


def test_elastic_displacements_match_blurred_noise(tmp_path):
    # Each pixel's red and green values are its row and column, so a result shows its displacement.
    ramp = np.stack([*np.indices((256, 256)), np.zeros((256, 256))], 2)
    for index in range(60):
        Image.fromarray(ramp.astype(np.uint8)).save(tmp_path / f"x{index}_y0.png")
    tiles = apply_view(tmp_path, tmp_path / "out", "elastic").values()
    actual = np.stack([(tile - ramp)[..., axis] for tile in tiles for axis in (0, 1)])
    noise = np.random.default_rng(0).uniform(-1, 1, actual.shape)
    expected = 2 * 256 * ndimage.gaussian_filter(noise, (0, 0.06 * 256, 0.06 * 256))
    actual, expected = actual[:, 40:-40, 40:-40], expected[:, 40:-40, 40:-40]
    assert actual.std() == pytest.approx(expected.std(), rel=0.06)
    # Differences over 20 pixels measure the smoothness of the field.
    actual, expected = actual[:, 20:] - actual[:, :-20], expected[:, 20:] - expected[:, :-20]
    assert actual.std() == pytest.approx(expected.std(), rel=0.06)


def compute_tissue_weights(tile):
    """0 for glass and 1 for tissue, as docs/methods.md defines them."""
    distance_from_white = 255 - tile.min(2) + np.ptp(tile, 2).astype(int)
    return np.clip((distance_from_white - 60) / 20, 0, 1)


def convert_tissue_to_tensor(tile):
    """Returns an image of one row that holds only the tissue pixels."""
    return convert_to_tensor(tile[compute_tissue_weights(tile) > 0][np.newaxis])


@pytest.mark.parametrize(
    ("view", "has_reference"), [("macenko", False), ("macenko", True), ("reinhard", True)]
)
def test_stain_normalization_matches_torchstain(data_directory, tmp_path, view, has_reference):
    tile_paths = sorted((data_directory / "tiles/panda").glob("*/*"))[::20]
    tiles = [np.asarray(Image.open(path).convert("RGB")) for path in tile_paths]
    for index, tile in enumerate(tiles):
        Image.fromarray(tile).save(tmp_path / f"x{index}_y0.png")
    normalizer = getattr(torchstain.normalizers, f"{view.title()}Normalizer")(backend="torch")
    if has_reference:
        normalizer.fit(convert_tissue_to_tensor(tiles[0]))
    flags = ("--reference", tile_paths[0]) if has_reference else ()
    actual_tiles, errors = apply_view(tmp_path, tmp_path / "out", view, *flags), []
    for index, tile in enumerate(tiles):
        result = normalizer.normalize(convert_tissue_to_tensor(tile))
        weights, normalized = compute_tissue_weights(tile), tile.astype(int)
        normalized[weights > 0] = (result[0] if view == "macenko" else result).numpy()[0]
        expected = tile + weights[..., np.newaxis] * (normalized - tile)
        errors.append(np.abs(actual_tiles[index, 0] - expected))
    print(f"{view}: mean error {np.mean(errors):.3f}, maximum {np.max(errors)}")
    assert np.mean(errors) < 0.8  # torchstain rounds down.
    assert np.quantile(errors, 0.999) <= 3


@pytest.mark.parametrize("view", [*VIEWS, "style"])
def test_extracted_view_matches_features_of_stylized_tiles(bag, views_directory, view):
    with h5py.File(views_directory / f"{view}.h5") as file:
        features_by_position = dict(zip(map(tuple, file["coords"]), file["features"], strict=True))
    expected = np.stack([features_by_position[tuple(position)] for position in bag["coords"]])
    actual = bag[f"views/{view}/features"][()]
    assert compute_relative_error(actual, expected, bag["features"][()]) < 0.05


def test_repeated_view_gets_independent_parameters(bag):
    assert (bag["views/hed/parameters"][()] != bag["views/hed-2/parameters"][()]).all()


@pytest.mark.parametrize("view", VIEWS)
def test_view_handles_uniform_and_degenerate_tiles(server, tmp_path, view):
    uniform_images = [Image.new("RGB", (64, 64), name) for name in ("white", "black", "orchid")]
    noisy_background = np.random.default_rng(0).integers(238, 244, (64, 64, 3), np.uint8)
    images = [
        *uniform_images,
        Image.fromarray(noisy_background),
        *(create_image(*size) for size in ((1, 1), (2, 90), (459, 200))),
        create_image(64, 64).convert("L"),
    ]
    for index, image in enumerate(images):
        image.save(tmp_path / f"x{index}_y0.png")
    results = apply_view(tmp_path, tmp_path / "out", view, "--server", server.address)
    for index, image in enumerate(images):
        assert results[index, 0].shape[1::-1] == image.size
    for index, max_range in enumerate([0, 0, 0, 16]):
        assert np.ptp(results[index, 0], (0, 1)).max() <= max_range
        if view not in ("colour", "hed", "stain"):
            assert np.abs(results[index, 0] - np.asarray(images[index], int)).max() <= 5


def test_inapplicable_flags_are_rejected(tmp_path):
    tile_path, blank_path = tmp_path / "tile.png", tmp_path / "blank.png"
    create_image(64, 64).save(tile_path)
    Image.new("RGB", (64, 64), "white").save(blank_path)
    command = ("stylize", tile_path, "--out", tmp_path / "out.png", "--view")
    assert "view must be one of original, rotation" in run_expecting_failure(*command, "sepia")
    assert "--reference" in run_expecting_failure(*command, "macenko", "--style", tile_path)
    assert "no tissue" in run_expecting_failure(*command, "macenko", "--reference", blank_path)

"""`extract --format`, `--sample` and `--coords`, read with h5py and PyTorch.

test_interchange_peers.py reads the same formats with the code of CLAM, Trident and STAMP.
"""

import shutil

import h5py
import numpy as np
import pytest
from data_server import serve_data_root
from hdf5_contents import read_dataset
from images import create_image, read_tiles, write_images
from program import Server, run_expecting_failure, run_program, run_trainer, run_unchecked

torch = pytest.importorskip("torch")
write_slide = pytest.importorskip("bench.slides").write_slide

SLIDE_MPP, DOWNSAMPLES = 0.5, (1, 4)
TILING_FLAGS = ("--size", 64, "--min-tissue", 0, "--region", "100,200,600,300")


@pytest.fixture(scope="module")
def slide_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("slides") / "a.tiff"
    write_slide(path, 2048, [create_image(256, 256, seed) for seed in range(7)])
    return path


@pytest.fixture(scope="module")
def server_flags(slide_path, encoder_directory):
    with serve_data_root(slide_path.parent, None, "--encoder", encoder_directory) as flags:
        yield (*flags, "--encoder", "small")


def read_geometries(path):
    """Maps each program that accepts the file to its corners and tile size, in level-0 pixels."""
    geometries = {}
    with h5py.File(path) as file:
        coords, attributes = file["coords"][()], file["coords"].attrs
        if "patch_level" in attributes:
            span = attributes["patch_size"] * DOWNSAMPLES[attributes["patch_level"]]
            geometries["clam"] = coords.tolist(), span
        if "target_magnification" in attributes:
            scale = attributes["level0_magnification"] / attributes["target_magnification"]
            assert round(attributes["patch_size"] * scale) == attributes["patch_size_level0"]
            geometries["trident"] = coords.tolist(), attributes["patch_size_level0"]
        if "feats" in file:
            span = round(file.attrs["tile_size_um"] / SLIDE_MPP)
            geometries["stamp"] = np.round(coords / SLIDE_MPP).tolist(), span
    return geometries


@pytest.mark.parametrize(
    ("format_name", "mpp", "bag_name", "expected_programs"),
    [
        ("trident", 0.5, "a.h5", {"clam", "trident"}),
        ("trident", 2, "a.h5", {"clam", "trident"}),
        ("trident", 1.3, "a.h5", {"trident"}),  # No level has this resolution.
        ("clam", 1.3, "h5_files/a.h5", {"clam", "trident"}),
        ("stamp", 1.3, "a.h5", {"stamp"}),
    ],
)
def test_programs_read_the_encoded_tiles_or_reject_the_bag(
    slide_path, server_flags, tmp_path, format_name, mpp, bag_name, expected_programs
):
    flags = (*server_flags, "--format", format_name, "--out")
    run_program("extract", slide_path, *TILING_FLAGS, "--mpp", mpp, *flags, tmp_path / "first")
    span = round(64 * mpp / SLIDE_MPP)
    corners = [[x, y] for y in range(200, 501 - span, span) for x in range(100, 701 - span, span)]
    bag_path = tmp_path / "first" / bag_name
    assert read_geometries(bag_path) == dict.fromkeys(expected_programs, (corners, span))

    coords_flags = ("--coords", tmp_path / "first", "--out", tmp_path / "second")
    run_program("extract", slide_path, *server_flags, *coords_flags)
    with h5py.File(tmp_path / "second/a.h5") as file:
        assert file["coords"][()].tolist() == corners
        assert file["coords"].attrs["patch_size"] == 64
        expected = read_dataset(bag_path, "feats" if format_name == "stamp" else "features")
        np.testing.assert_allclose(file["features"], expected, atol=1e-5)


def test_remote_slide_has_the_geometry_of_the_local_slide(slide_path, server_flags, tmp_path):
    flags = (*server_flags, *TILING_FLAGS, "--mpp", 2, "--format", "clam", "--out")
    run_program("extract", slide_path, *flags, tmp_path / "local")
    run_program("extract", slide_path.name, "--remote", *flags, tmp_path / "remote")
    local, remote = (read_geometries(path) for path in sorted(tmp_path.glob("*/h5_files/a.h5")))
    assert remote == local
    assert "clam" in remote


def test_micrometre_coordinates_round_trip_at_any_resolution(server_flags, tmp_path):
    rng = np.random.default_rng(0)
    slide_path = tmp_path / "a.png"
    create_image(300, 200).save(slide_path)
    for index, slide_mpp in enumerate(rng.uniform(0.1, 1, 3)):
        slide_flags = (slide_path, "--slide-mpp", slide_mpp)
        tiling_flags = ("--size", 32, "--mpp", slide_mpp * rng.uniform(1, 3), "--min-tissue", 0)
        bags, expected, actual = (tmp_path / f"{name}{index}" for name in "bea")
        format_flags = ("--format", "stamp", "--out", bags)
        run_program("extract", *slide_flags, *tiling_flags, *server_flags, *format_flags)
        run_program("tiles", *slide_flags, *tiling_flags, "--out", expected)
        run_program("tiles", *slide_flags, "--coords", bags, "--out", actual)
        assert len(read_tiles(expected)) >= 6
        np.testing.assert_equal(read_tiles(actual), read_tiles(expected))
    message = run_expecting_failure("tiles", slide_path, "--coords", bags, "--out", tmp_path / "c")
    assert "in micrometres" in message
    assert "--slide-mpp" in message


def test_stamp_coordinates_are_aligned_with_its_grid(slide_path, tmp_path):
    """100.1 micrometres are 200.2 pixels, and STAMP cuts blocks of five tiles of 201 pixels."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["coords"] = np.float32([(502.5 + 100.1 * index, 100.1) for index in range(5)])
        file.attrs.update(unit="um", tile_size_um=100.1, tile_size_px=32, stamp_version="2.5.0")
    run_program("tiles", slide_path, "--coords", tmp_path / "a.h5", "--out", tmp_path)
    assert read_tiles(tmp_path).keys() == {(201 * index, 201) for index in range(5, 10)}


def test_stamp_format_rejects_input_without_resolution(server_flags, tmp_path):
    flags = (*server_flags, "--format", "stamp", "--out", tmp_path / "bags")
    tiles_directory = write_images(tmp_path / "tiles", 2, 64)
    assert "requires slides" in run_expecting_failure("extract", tiles_directory, *flags)
    with h5py.File(tmp_path / "coords.h5", "w") as file:
        file.create_dataset("coords", data=[[0, 0]]).attrs.update(patch_size=32, patch_level=0)
    input_flags = (tiles_directory / "00.png", "--coords", tmp_path / "coords.h5")
    assert "--slide-mpp" in run_expecting_failure("extract", *input_flags, *flags)
    assert not list(tmp_path.glob("bags/*.h5"))


def test_stamp_format_resumes_and_stores_views(slide_path, server_flags, tmp_path):
    slideaug = pytest.importorskip("slideaug")
    flags = (*server_flags, *TILING_FLAGS, "--views", "hed", "--out", tmp_path)
    command = ("extract", slide_path, *flags)
    run_program(*command, "--format", "stamp")
    assert "1 already up to date" in run_program(*command, "--format", "stamp")
    assert "different settings" in run_expecting_failure(*command)
    original, view = slideaug.read_views(tmp_path / "a.h5")
    np.testing.assert_array_equal(original, read_dataset(tmp_path / "a.h5", "feats"))
    np.testing.assert_array_equal(view, read_dataset(tmp_path / "a.h5", "views/hed/features"))


def test_clam_copy_follows_its_bag(server_flags, tmp_path):
    tiles_directory = write_images(tmp_path / "a", 3, 40)
    bag_path, copy_path = tmp_path / "out/h5_files/a.h5", tmp_path / "out/pt_files/a.pt"
    flags = (*server_flags, "--format", "clam", "--out", tmp_path / "out")
    command = ("extract", tiles_directory, *flags)

    def assert_extraction(expected_count, *flags):
        assert f"extracted {expected_count} of 1 bags" in run_program(*command, *flags)
        assert torch.equal(torch.load(copy_path), torch.from_numpy(read_dataset(bag_path)))

    assert_extraction(1)
    copy_path.unlink()
    assert_extraction(0)
    bag_path.unlink()
    assert_extraction(1)

    # A copied directory has no extended attributes.
    (tmp_path / "out").rename(tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "out", copy_function=shutil.copyfile)
    assert_extraction(0)
    create_image(40, 40, seed=9).save(tiles_directory / "new.png")
    assert_extraction(1)
    assert len(torch.load(copy_path)) == 4

    torch.save(torch.ones(4, 32), copy_path)
    assert "a.pt: the file exists" in run_expecting_failure(*command)
    assert torch.equal(torch.load(copy_path), torch.ones(4, 32))
    assert_extraction(0, "--overwrite")
    assert "different settings" in run_expecting_failure(*command, "--sample", 2)
    assert_extraction(1, "--sample", 2, "--overwrite")
    assert len(torch.load(copy_path)) == 2


@pytest.mark.parametrize("program_name", ["clam", "trident"])
def test_output_directory_of_a_program_lists_each_slide_once(tmp_path, program_name):
    rng = np.random.default_rng(0)
    names = [f"s{index}" for index in range(8)]
    is_clam = program_name == "clam"
    bags_name, other_name = (
        ("h5_files", "pt_files") if is_clam else ("features_x", "slide_features_y")
    )
    root = tmp_path / "bags"
    for directory_name in ("patches", bags_name, other_name):
        (root / directory_name).mkdir(parents=True)
    for name in names:
        rows, coords = rng.random((20, 8), np.float32), np.zeros((20, 2), int)
        with h5py.File(root / bags_name / f"{name}.h5", "w") as file:
            file["features"], file["coords"] = rows, coords
        with h5py.File(root / "patches" / f"{name}{'' if is_clam else '_patches'}.h5", "w") as file:
            file["coords"] = coords
        if is_clam:
            torch.save(torch.from_numpy(rows), root / other_name / f"{name}.pt")
        else:
            with h5py.File(root / other_name / f"{name}.h5", "w") as file:
                file["features"] = np.ones(5, np.float32)
    labels = "".join(f"{name},{index % 2}\n" for index, name in enumerate(names))
    (tmp_path / "labels.csv").write_text("slide_id,label\n" + labels)
    label_flags = ("--labels", tmp_path / "labels.csv", "--folds", 2)
    run_trainer("folds", root, *label_flags, "--out", tmp_path / "folds")

    flags = ("--arch", "mlp", "--max-steps", 1, "--out", tmp_path / "model.safetensors")
    result = run_unchecked("train-denoiser", root, *flags)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("skipped 8 files") == 2
    assert "duplicate" not in result.stderr


def test_sample_has_the_rows_of_the_whole_bag(slide_path, server_flags, tmp_path):
    flags = (*server_flags, *TILING_FLAGS, "--views", "hed")

    def extract_rows(directory_name, *input_flags):
        """Maps each corner to the features of its view."""
        run_program("extract", *input_flags, *flags, "--out", tmp_path / directory_name)
        path = tmp_path / directory_name / "a.h5"
        corners = map(tuple, read_dataset(path, "coords"))
        return dict(zip(corners, read_dataset(path, "views/hed/features"), strict=True))

    whole = extract_rows("whole", slide_path)
    sample = extract_rows("sample", slide_path, "--sample", 5)
    assert len(sample) == 5
    assert list(sample) == [corner for corner in whole if corner in sample]
    np.testing.assert_allclose([whole[corner] for corner in sample], [*sample.values()], atol=1e-5)
    assert list(extract_rows("remote", "a.tiff", "--remote", "--sample", 5)) == list(sample)
    assert list(extract_rows("seed", slide_path, "--sample", 5, "--seed", 1)) != list(sample)

    command = ("extract", slide_path, *flags, "--out", tmp_path / "sample")
    assert "1 already up to date" in run_program(*command, "--sample", 5)
    assert "different settings" in run_expecting_failure(*command)


def test_sample_of_a_tile_directory_decodes_only_its_tiles(server_flags, tmp_path):
    tiles_directory = write_images(tmp_path / "a", 70, 16)
    command = ("extract", tiles_directory, *server_flags, "--sample", 3, "--key", "a", "--out")
    run_program(*command, tmp_path / "first")
    names = [name.decode() for name in read_dataset(tmp_path / "first/a.h5", "tiles")]
    assert len(set(names)) == 3
    for path in tiles_directory.iterdir():
        if path.name not in names:
            path.write_bytes(b"not an image")
    run_program(*command, tmp_path / "second")
    expected = read_dataset(tmp_path / "first/a.h5")
    np.testing.assert_allclose(read_dataset(tmp_path / "second/a.h5"), expected, atol=1e-5)

    create_image(16, 16, seed=999).save(tiles_directory / names[1])
    assert "extracted 1 of 1" in run_program(*command, tmp_path / "second")


def test_named_encoder_sets_the_default_tile_geometry(slide_path, tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("vit_small_patch14_dinov2", depth=1, img_size=224, num_classes=0)
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    encoder_flags = ("--encoder", f"stamp:dino-bloom={tmp_path / 'weights.pth'}")
    flags = ("--min-tissue", 0, "--sample", 1, "--format", "stamp", "--overwrite")
    command = ("extract", slide_path, *flags, "--out", tmp_path)

    def assert_geometry(expected_size, expected_micrometres, *flags):
        assert f"tiles: {expected_size} px" in run_program(*command, *flags)
        with h5py.File(tmp_path / "a.h5") as file:
            assert file.attrs["extractor"] == "dino-bloom"
            assert file.attrs["tile_size_px"] == expected_size
            assert file.attrs["tile_size_um"] == pytest.approx(expected_micrometres)

    assert_geometry(224, 256, *encoder_flags, "--precision", "fp32")
    with Server(None, *encoder_flags, "--precision", "fp32") as server:
        server_flags = ("--server", server.address, "--encoder", "stamp:dino-bloom")
        assert_geometry(224, 112, *server_flags, "--mpp", 0.5)
        assert_geometry(112, 128, *server_flags, "--size", 112)

"""`augment` changes only the features of another program's bag, wherever the model runs."""

import h5py
import numpy as np
import pytest
from data_server import serve_data_root
from hdf5_contents import describe_objects, read_dataset
from program import run_program, run_unchecked

ROW_COUNT = 40
ROWS = 4 * np.random.default_rng(0).random((ROW_COUNT, 24), np.float32)
COORDS = 256 * np.arange(2 * ROW_COUNT).reshape(-1, 2)
ROW_DATASETS = ("/feats", "/coords", "/names", "/annotations/is_tumour")


def write_bag(path, leading_shape=()):
    """Combines the layouts of STAMP and Trident with other types that h5py writes."""
    with h5py.File(path, "w") as file:
        rows = ROWS.astype(np.float16).reshape(*leading_shape, *ROWS.shape)
        file.create_dataset("feats", data=rows, compression="lzf").attrs["name"] = "slide µ"
        coords = file.create_dataset("coords", data=COORDS / np.float32(3), chunks=(1, 2))
        coords.attrs.update(patch_size=np.int16(256), level_dim=(7, 9), downsample=1.0)
        file.attrs.update(unit="um", tile_size_um=256.0, code=np.bytes_("ab"), is_final=True)
        file.attrs["empty"] = np.zeros(0)
        file["names"] = [f"tile {index}" for index in range(ROW_COUNT)]
        file["annotations/is_tumour"] = np.arange(ROW_COUNT) % 3 == 0
        file["annotations"].attrs["authors"] = ["a", "bc"]
        file["thumbnail"] = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
        file["version"] = 3
    return path


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def server_flags(models_directory, data_root):
    with serve_data_root(data_root, models_directory) as flags:
        yield (*flags, "--seed", 1)


@pytest.mark.parametrize("leading_shape", [(), (1,)])
def test_only_the_features_change(
    models_directory, data_root, server_flags, tmp_path, leading_shape
):
    path = write_bag(data_root / f"axes{len(leading_shape)}.h5", leading_shape)
    expected = describe_objects(path)
    input_features = expected.pop("/feats")
    for name, flags in {
        "local": (path, "--model", models_directory / "bags.safetensors", "--seed", 1),
        "server": (path, *server_flags),
        "remote": (path.name, "--remote", *server_flags),
    }.items():
        run_program("augment", *flags, "--out", tmp_path / f"{name}.h5")
        actual = describe_objects(tmp_path / f"{name}.h5")
        features = actual.pop("/feats")
        assert actual == expected
        assert features[:2] == input_features[:2]
        assert np.abs(np.subtract(features[2], input_features[2])).mean() > 0.02
        local_features = read_dataset(tmp_path / "local.h5", "feats")
        np.testing.assert_allclose(features[2], local_features, atol=0.02)


def test_remote_sample_selects_the_rows_of_every_dataset(data_root, server_flags, tmp_path):
    path = write_bag(data_root / "sampled.h5")
    command = ("augment", path.name, "--remote", *server_flags)
    run_program(*command, "--out", tmp_path / "whole.h5")
    output = run_program(*command, "--sample", 7, "--out", tmp_path / "sample.h5")
    row_indices = np.array(output.partition("rows: ")[2].split(), int)
    expected, actual = (describe_objects(tmp_path / name) for name in ("whole.h5", "sample.h5"))
    for name in ROW_DATASETS:
        dtype, shape, values = expected[name]
        expected[name] = dtype, (7, *shape[1:]), [values[index] for index in row_indices]
    np.testing.assert_allclose(actual.pop("/feats")[2], expected.pop("/feats")[2], atol=0.02)
    assert actual == expected

    # A retry compares the replies of two calls.
    run_program(*command, "--sample", 7, "--out", tmp_path / "again.h5")
    assert (tmp_path / "again.h5").read_bytes() == (tmp_path / "sample.h5").read_bytes()


def test_remote_reports_the_objects_that_it_omits(data_root, server_flags, tmp_path):
    outside_path = write_bag(tmp_path / "outside.h5")
    (tmp_path / "raw").write_bytes(bytes(8))
    path = write_bag(data_root / "linked.h5")
    expected_names = describe_objects(path).keys()
    with h5py.File(path, "a") as file:
        file.create_dataset("big", (17 << 20,), np.uint8, chunks=True)
        file["cycle/child"] = file.create_group("cycle")
        file["group/link"] = h5py.ExternalLink(outside_path, "names")
        file.create_dataset("raw", (8,), np.uint8, external=tmp_path / "raw")
    flags = ("--remote", *server_flags, "--out", tmp_path / "out.h5")
    result = run_unchecked("augment", path.name, *flags)
    assert result.returncode == 0, result.stderr
    assert "omits big, cycle, group, raw," in result.stderr
    assert describe_objects(tmp_path / "out.h5").keys() == expected_names


def test_both_copies_of_a_clam_bag_are_augmented_equally(server_flags, tmp_path):
    torch = pytest.importorskip("torch")
    for name in ("h5_files", "pt_files"):
        (tmp_path / "in" / name).mkdir(parents=True)
    with h5py.File(tmp_path / "in/h5_files/a.h5", "w") as file:
        file["features"], file["coords"] = ROWS, COORDS
    torch.save(torch.from_numpy(ROWS), tmp_path / "in/pt_files/a.pt")
    run_program("augment", tmp_path / "in", *server_flags, "--out", tmp_path / "out")
    features = read_dataset(tmp_path / "out/h5_files/a.h5")
    assert not np.allclose(features, ROWS, atol=0.02)
    np.testing.assert_allclose(torch.load(tmp_path / "out/pt_files/a.pt"), features, atol=1e-4)

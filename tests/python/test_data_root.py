"""Bags and slides that the server reads from its --data-root."""

import os
import shutil

import h5py
import numpy as np
import pytest
import torch
from images import read_tiles
from program import Server, run_expecting_failure, run_program

ROWS = 4 * np.random.default_rng(0).random((30_000, 24), np.float32)
COORDS = np.arange(60_000).reshape(-1, 2)
TOKEN = "a-token-for-these-tests"


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    """The served directory. The token file is in its parent."""
    directory = tmp_path_factory.mktemp("served") / "root"
    (directory / "site 1").mkdir(parents=True)
    with h5py.File(directory / "site 1/bag.h5", "w") as file:
        file["features"], file["coords"] = ROWS, COORDS
    torch.save(torch.from_numpy(ROWS).half(), directory / "half.pt")
    np.save(directory / "empty.npy", ROWS[:0])
    (directory.parent / "token").write_text(TOKEN + "\n")
    return directory


@pytest.fixture(scope="module")
def data_server(data_root, models_directory, encoder_directory):
    flags = ("--data-root", data_root, "--token-file", data_root.parent / "token")
    with Server(models_directory, *flags, "--encoder", encoder_directory) as server:
        yield server


@pytest.fixture(scope="module")
def server_flags(data_root, data_server):
    return (
        "--server",
        data_server.address,
        "--token-file",
        data_root.parent / "token",
        "--seed",
        2,
    )


@pytest.mark.parametrize("file_name", ["site 1/bag.h5", "half.pt", "empty.npy"])
def test_remote_bag_matches_uploaded_bag(data_root, server_flags, tmp_path, file_name):
    run_program("augment", data_root / file_name, "--out", tmp_path / "uploaded.npy", *server_flags)
    run_program("augment", file_name, "--remote", "--out", tmp_path / "remote.npy", *server_flags)
    actual, expected = np.load(tmp_path / "remote.npy"), np.load(tmp_path / "uploaded.npy")
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_sample_contains_reported_rows(server_flags, tmp_path):
    def fetch_bag(*flags):
        """Returns the reported row indices, the features and the coordinates."""
        command = ("augment", "site 1/bag.h5", "--remote", "--out", tmp_path / "out.h5")
        stdout = run_program(*command, *server_flags, *flags, "--overwrite")
        row_indices = np.array(stdout.partition("rows: ")[2].split(), int)
        with h5py.File(tmp_path / "out.h5") as file:
            return row_indices, file["features"][()], file["coords"][()]

    row_indices, features, coords = fetch_bag("--sample", 1000)
    assert len(set(row_indices)) == 1000
    assert abs(row_indices.mean() - 15_000) < 1000
    np.testing.assert_array_equal(coords, COORDS[row_indices])
    _, all_features, _ = fetch_bag()
    np.testing.assert_allclose(features, all_features[row_indices], atol=0.02)
    next_epoch_indices, _, _ = fetch_bag("--sample", 1000, "--epoch", 1)
    assert len(set(row_indices) & set(next_epoch_indices)) < 100
    oversized_sample_indices, _, _ = fetch_bag("--sample", 10**9)
    assert len(oversized_sample_indices) == len(ROWS)


def test_remote_slide_matches_uploaded_tiles(data_directory, data_root, server_flags, tmp_path):
    slide_path = data_root / "site 1/cmu.svs"
    shutil.copy(data_directory / "slides/CMU-1-Small-Region.svs", slide_path)
    for name, input_flags in (
        ("uploaded", (slide_path,)),
        ("remote", ("site 1/cmu.svs", "--remote", "--sample", 5)),
    ):
        flags = (*input_flags, "--out", tmp_path / name, "--region", "700,800,900,1500")
        run_program(
            "extract", *flags, *server_flags, "--encoder", "small", "--views", "hed,elastic"
        )
        run_program("stylize", *flags, *server_flags, "--view", "stain")
    with (
        h5py.File(tmp_path / "uploaded/cmu.h5") as uploaded_bag,
        h5py.File(tmp_path / "remote/cmu.h5") as remote_bag,
    ):
        all_positions = uploaded_bag["coords"][()].tolist()
        row_indices = list(map(all_positions.index, remote_bag["coords"][()].tolist()))
        assert len(row_indices) == 5 < len(all_positions)
        assert dict(remote_bag["coords"].attrs) == dict(uploaded_bag["coords"].attrs)
        for name in ("features", "views/hed/features", "views/elastic/parameters"):
            np.testing.assert_allclose(remote_bag[name], uploaded_bag[name][row_indices], atol=1e-4)
    uploaded_tiles, remote_tiles = (
        read_tiles(tmp_path / "uploaded"),
        read_tiles(tmp_path / "remote"),
    )
    assert len(remote_tiles) == 5
    for position, tile in remote_tiles.items():
        np.testing.assert_array_equal(tile, uploaded_tiles[position])


def test_files_outside_data_root_are_never_read(data_root, server_flags, tmp_path):
    # The sibling's path has the data root's path as a string prefix.
    sibling_directory = data_root.with_name("root-sibling")
    sibling_directory.mkdir()
    external_bag_path = sibling_directory / "bag.h5"
    shutil.copy(data_root / "site 1/bag.h5", external_bag_path)
    (data_root / "link.h5").symlink_to(external_bag_path)
    (data_root / "linked").symlink_to(sibling_directory)
    (data_root / "internal-link.h5").symlink_to("site 1/bag.h5")
    ROWS.tofile(sibling_directory / "raw")
    with h5py.File(data_root / "external.h5", "w") as file:
        file["features"] = h5py.ExternalLink(external_bag_path, "features")
    with h5py.File(data_root / "raw.h5", "w") as file:
        file.create_dataset("features", ROWS.shape, "f4", external=sibling_directory / "raw")
    with h5py.File(data_root / "virtual.h5", "w") as file:
        layout = h5py.VirtualLayout(ROWS.shape, "f4")
        layout[:] = h5py.VirtualSource(external_bag_path, "features", ROWS.shape)
        file.create_virtual_dataset("features", layout)
    os.mkfifo(data_root / "pipe.npy")

    command = ("augment", "--remote", "--out", tmp_path / "out.npy", *server_flags)
    escaping_paths = ["link.h5", "linked/bag.h5", "linked/none.h5", "../token", external_bag_path]
    paths_by_expected_error = {
        "outside the data root": escaping_paths,
        "is a link or an external dataset": ["external.h5", "raw.h5", "virtual.h5"],
        "is not a regular file": ["pipe.npy"],
        "slideaug: none.h5: cannot be read": ["none.h5"],
    }
    for expected_error, paths in paths_by_expected_error.items():
        for path in paths:
            assert expected_error in run_expecting_failure(*command, path), path
    assert not (tmp_path / "out.npy").exists()
    run_program(*command, "internal-link.h5")


def test_every_method_requires_token(data_root, data_server, server, tmp_path, monkeypatch):
    serve_command = ("serve", "--listen", "127.0.0.1:0")
    assert "needs a token" in run_expecting_failure(*serve_command, "--data-root", data_root)
    augment_command = ("augment", "half.pt", "--remote", "--out", tmp_path / "out.npy")
    commands = [
        ("inspect",),
        augment_command,
        ("stylize", "a.svs", "--remote", "--out", tmp_path),
        ("extract", "a.svs", "--remote", "--out", tmp_path, "--encoder", "small"),
    ]
    for token, expected_error in (
        ("", "requires a token"),
        (TOKEN[:-1] + "?", "the token is invalid"),
        ("é\x01", "the token is invalid"),
    ):
        monkeypatch.setenv("SLIDEAUG_TOKEN", token)
        for command in commands:
            message = run_expecting_failure(*command, "--server", data_server.address)
            assert expected_error in message
    assert "16 to 1024" in run_expecting_failure(*serve_command)
    monkeypatch.setenv("SLIDEAUG_TOKEN", TOKEN)
    run_program(*augment_command, "--server", data_server.address)
    message = run_expecting_failure(*augment_command, "--server", server.address)
    assert "the server was started without --data-root" in message

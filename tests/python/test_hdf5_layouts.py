"""Reading and writing HDF5 bags with h5py's filters and with CLAM's chunks."""

import h5py
import numpy as np
import pytest
from program import measure_peak_memory_bytes, run_expecting_failure, run_program, run_unchecked

ROWS = np.random.default_rng(0).integers(0, 8, (600, 24)).astype(np.float32) / 4
FILTERS = {
    "lzf": {"compression": "lzf"},
    "lzf-combined": {"compression": "lzf", "shuffle": True, "fletcher32": True, "chunks": (7, 5)},
    "lzf-single-row": {"compression": "lzf", "chunks": (1, 24)},
    "gzip": {"compression": "gzip", "shuffle": True},
    "szip": {"compression": "szip"},
    "fletcher32": {"fletcher32": True},
    "scaleoffset": {"scaleoffset": 6},
}


def test_builtin_filters_are_read_and_preserved(tmp_path, server):
    np.save(tmp_path / "plain.npy", ROWS)
    for name, options in FILTERS.items():
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file.create_dataset("features", data=ROWS, **options)
            file.create_dataset("coords", data=np.ones((600, 2), np.int32), compression="lzf")
    flags = ("--out", tmp_path / "out", "--server", server.address, "--seed", 1)
    result = run_unchecked("augment", tmp_path, *flags, "--skip-distribution-check")
    assert (result.returncode, result.stderr) == (0, "")
    expected_rows = np.load(tmp_path / "out/plain.npy")
    for name, options in FILTERS.items():
        with h5py.File(tmp_path / f"out/{name}.h5") as file:
            assert file["features"].compression == options.get("compression")
            np.testing.assert_allclose(file["features"], expected_rows, atol=1e-4, err_msg=name)


def test_unavailable_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "bag.h5", "w") as file:
        options = {"compression": 32001, "allow_unknown_filter": True, "chunks": (1, 24)}
        dataset = file.create_dataset("features", (1, 24), np.float32, **options)
        dataset.id.write_direct_chunk((0, 0), bytes(96))
    assert "HDF5 filter 32001" in run_expecting_failure("inspect", tmp_path / "bag.h5")


@pytest.fixture(scope="module")
def chunked_bag_paths(tmp_path_factory):
    """The same bag, contiguous and in chunks of one row."""
    directory = tmp_path_factory.mktemp("chunks")
    rows = np.tile(ROWS, (100, 1))
    rows[:, 0] = np.arange(len(rows))
    for name, chunk_row_count in (("contiguous.h5", None), ("chunked.h5", 1)):
        with h5py.File(directory / name, "w") as file:
            for dataset_name, data in (("features", rows), ("coords", rows[:, :2].astype(int))):
                chunks = chunk_row_count and (chunk_row_count, data.shape[1])
                dataset = file.create_dataset(dataset_name, data.shape, data.dtype, chunks=chunks)
                for start in range(0, len(data), 500):
                    dataset[start : start + 500] = data[start : start + 500]
    return directory / "contiguous.h5", directory / "chunked.h5"


def test_memory_is_independent_of_chunk_shape(chunked_bag_paths, tmp_path, server):
    flags = ("--out", tmp_path, "--server", server.address, "--strength", 0)
    contiguous_bytes, chunked_bytes = (
        measure_peak_memory_bytes("augment", path, *flags) for path in chunked_bag_paths
    )
    assert chunked_bytes - contiguous_bytes < 40e6
    run_program("augment", tmp_path / "chunked.h5", *flags[2:], "--out", tmp_path / "rows.npy")
    with h5py.File(chunked_bag_paths[0]) as file:
        np.testing.assert_array_equal(np.load(tmp_path / "rows.npy"), file["features"])

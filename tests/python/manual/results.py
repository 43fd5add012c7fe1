"""Checks of the results that several pages produce."""

import h5py
import numpy as np
from PIL import Image

from manual.inputs import read_table


def check_study(directory, patient_count, methods=("none", "default")):
    """Returns the last row of summary.csv for each method."""
    summary = {row["method"]: row for row in read_table(directory / "summary.csv")}
    assert tuple(summary) == methods
    for row in summary.values():
        assert int(row["patients"]) == patient_count
        assert 0 <= float(row["auc_low"]) <= float(row["auc_high"]) <= 1
    assert "AUC" in (directory / "report.html").read_text()
    return summary


def read_features(path):
    with h5py.File(path) as file:
        return file["features"][()]


def check_augmented_rows(rows, original_rows):
    assert rows.shape == original_rows.shape
    assert np.isfinite(rows).all()
    assert (rows != original_rows).any(axis=1).all()


def read_bag_views(path):
    """Returns an array (views, rows, features), after checking that each view changes the rows."""
    original_rows = read_features(path)
    with h5py.File(path) as file:
        views = [group["features"][()] for group in file["views"].values()]
    for rows in views:
        check_augmented_rows(rows, original_rows)
    return np.stack([original_rows, *views])


def check_augmented_tiles(output_directory, input_directory):
    """Asserts that each input has a result of its size that is neither equal to it nor blank."""
    input_paths = sorted(input_directory.glob("*.png"))
    assert input_paths
    for path in input_paths:
        tile, result = (np.asarray(Image.open(p)) for p in (path, output_directory / path.name))
        assert result.shape == tile.shape
        assert (result != tile).any()
        assert np.ptp(result) > 0

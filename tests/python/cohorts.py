"""Small synthetic cohorts for the trainer's tests."""

import h5py
import numpy as np
import pytest

pd = pytest.importorskip("pandas")

FEATURE_COUNT = 24


def create_cohort(
    directory, patient_count=36, class_count=2, slides_per_patient=1, signal=1.5, seed=0
):
    """Writes bags/ and labels.csv in `directory`, and returns the label table.

    Class k adds `signal` to feature k in a third of the rows of a bag.
    """
    rng, records = np.random.default_rng(seed), []
    (directory / "bags").mkdir()
    for patient_index in range(patient_count):
        for slide_index in range(slides_per_patient):
            slide_id, class_index = f"{patient_index:03}.{slide_index}", patient_index % class_count
            rows = rng.normal(size=(rng.integers(9, 20), FEATURE_COUNT)).astype(np.float32)
            rows[::3, class_index] += signal
            with h5py.File(directory / f"bags/{slide_id}.h5", "w") as file:
                file["features"], file.attrs["slideaug_format"] = rows, 1
                file["coords"] = rng.integers(9999, size=(len(rows), 2))
                file["views/blur/features"] = rows + rng.normal(0, 0.3, rows.shape)
                file["views/blur"].attrs["view"] = "blur"
            site = f"s{patient_index // 6}"
            records.append((f"p{patient_index:03}", slide_id, "abc"[class_index], site))
    labels = pd.DataFrame(records, columns=["case_id", "slide_id", "label", "site"])
    labels.to_csv(directory / "labels.csv", index=False)
    return labels


def get_cohort_flags(directory):
    return directory / "bags", "--labels", directory / "labels.csv"


def read_report_table(path):
    return pd.read_csv(path, dtype={"id": str, "patient": str})


def read_split(path):
    """Maps "train", "val" and "test" to sets of slide IDs."""
    table = pd.read_csv(path, dtype=str)
    return {subset: set(table[subset].dropna()) for subset in ("train", "val", "test")}

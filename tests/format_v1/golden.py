"""Stores golden results and compares new results with them.

A case returns a dict. Its `Floats` and `Pixels` values are compared within a tolerance. All other
values are JSON and must match exactly.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

EXACT_RESULTS_PATH = Path(__file__).with_name("golden.json")
ARRAYS_PATH = Path(__file__).with_name("golden.npz")
# 0.3.0 normalised glass as if it were tissue. tests/python/test_views.py checks the current values.
CORRECTED_RESULTS = {
    *("tile-views:macenko.pixels", "tile-views:reinhard.pixels"),
    *("extract-slide:views.macenko.features", "extract-slide:views.reinhard.features"),
}


@dataclass
class Floats:
    """Values whose error has an L2 norm of at most `tolerance` times the golden values' norm."""

    values: np.ndarray
    tolerance: float = 1e-4

    def measure_error(self, expected):
        return np.linalg.norm(self.values - expected.astype(float)) / np.linalg.norm(expected)


@dataclass
class Pixels:
    """8-bit images, each with an RMS error of at most `tolerance` levels."""

    values: np.ndarray
    tolerance: float = 0.5

    def measure_error(self, expected):
        return np.sqrt(np.square(self.values - expected.astype(float)).mean((-3, -2, -1))).max()


def split_results(results):
    """Returns the exact results and the approximate results."""
    approximate = {
        name: result for name, result in results.items() if isinstance(result, Floats | Pixels)
    }
    exact = {name: result for name, result in results.items() if name not in approximate}
    return json.loads(json.dumps(exact)), approximate


def write_golden(results_by_case):
    case_texts, arrays = [], {}
    for case_name, results in results_by_case.items():
        exact, approximate = split_results(results)
        lines = [f"\n  {json.dumps(name)}: {json.dumps(value)}" for name, value in exact.items()]
        case_texts.append(f"{json.dumps(case_name)}: {{{','.join(lines)}}}")
        arrays |= {f"{case_name}:{name}": result.values for name, result in approximate.items()}
    EXACT_RESULTS_PATH.write_text("{\n" + ",\n".join(case_texts) + "\n}\n")
    np.savez_compressed(ARRAYS_PATH, **arrays)


def list_golden_cases():
    return list(json.loads(EXACT_RESULTS_PATH.read_text()))


def read_golden(case_name):
    """Returns a case's exact results and its arrays."""
    prefix = f"{case_name}:"
    with np.load(ARRAYS_PATH) as archive:
        arrays = {
            key.removeprefix(prefix): archive[key] for key in archive if key.startswith(prefix)
        }
    return json.loads(EXACT_RESULTS_PATH.read_text())[case_name], arrays


def drop_input_hashes(name, value):
    """Removes the hashes of inputs, which now cover all of their contents, from an exact result."""
    if name == "training_bags":
        return len(value.split())
    if name == "@recipe":
        return {field: json.loads(value)[field] for field in ("settings", "precision")}
    return value


def find_mismatches(case_name, results):
    """Returns one message for each result that is missing, unexpected or different."""
    exact, approximate = split_results(results)
    expected_exact, expected_arrays = read_golden(case_name)
    if differing_names := set(results) ^ {*expected_exact, *expected_arrays}:
        return [f"missing or unexpected results: {sorted(differing_names)}"]
    mismatches = [
        f"{name}: expected {expected_exact[name]}; got {value}"
        for name, value in exact.items()
        if drop_input_hashes(name, value) != drop_input_hashes(name, expected_exact[name])
    ]
    for name, result in approximate.items():
        expected = expected_arrays[name]
        if (shape := np.shape(result.values)) != expected.shape:
            mismatches.append(f"{name}: expected shape {expected.shape}; got {shape}")
        elif f"{case_name}:{name}" in CORRECTED_RESULTS:
            continue
        elif not (error := result.measure_error(expected)) <= result.tolerance:
            mismatches.append(f"{name}: error must be at most {result.tolerance}; got {error:.3g}")
    return mismatches

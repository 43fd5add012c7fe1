"""Checks that the files and the seeded results of slideaug 0.3.0 still hold.

tests/format_v1/README.md describes the fixtures.
"""

from contextlib import ExitStack
from functools import cache

import h5py
import numpy as np
import pytest
from format_v1.cases import CPU_CASES, SERVING_CASES
from format_v1.fixtures import BAG_DIRECTORY, INPUT_DIRECTORY, start_server
from format_v1.golden import find_mismatches, list_golden_cases
from program import run_trainer_expecting_failure


@pytest.fixture(scope="module")
def get_server(tmp_path_factory):
    """A function that returns the server of a device, which it starts on first use."""
    with ExitStack() as stack:
        yield cache(
            lambda device: stack.enter_context(
                start_server(tmp_path_factory.mktemp("format_v1"), device)
            )
        )


def assert_matches_golden(case_name, results):
    mismatches = find_mismatches(case_name, results)
    assert not mismatches, "\n".join(mismatches)


@pytest.mark.parametrize("case_name", SERVING_CASES)
def test_serving_matches_golden_results(case_name, device, get_server, tmp_path):
    assert_matches_golden(case_name, SERVING_CASES[case_name](tmp_path, get_server(device)))


@pytest.mark.parametrize("case_name", CPU_CASES)
def test_commands_match_golden_results(case_name, get_server, tmp_path):
    assert_matches_golden(case_name, CPU_CASES[case_name](tmp_path, get_server("cpu")))


def test_stored_denoiser_is_rejected_for_its_training_patients(get_server, tmp_path):
    """The bags are copies in another format and precision than the denoiser read."""
    for path in BAG_DIRECTORY.glob("*/*.h5"):
        with h5py.File(path) as file:
            np.save(tmp_path / path.stem, file["features"][()].astype(np.float64))
    message = run_trainer_expecting_failure(
        *("mil", tmp_path, "--labels", INPUT_DIRECTORY / "labels.csv", "--folds", 2),
        *("--augment", "augdiff", "--model", "paired-mlp", *get_server("cpu").flags),
        *("--out", tmp_path / "out"),
    )
    assert "test patients of fold 0" in message


def test_every_golden_result_has_a_case():
    assert sorted(list_golden_cases()) == sorted([*SERVING_CASES, *CPU_CASES])

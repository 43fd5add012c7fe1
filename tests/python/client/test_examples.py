"""Runs the scripts in examples/, and counts the rows that they send to the server."""

import os
import sys

import numpy as np
import pytest
import torch
from cohorts import create_cohort
from program import REPOSITORY_ROOT, run_tool

EXAMPLES = REPOSITORY_ROOT / "examples"
EPOCH_COUNT = 10


@pytest.fixture(autouse=True)
def make_examples_importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def run_example(name, server, directory, *flags):
    """Returns the final score, and the augmented rows as a fraction of those of all epochs."""
    from abmil import read_bag, read_table, split_by_patient

    def count_served_rows():
        return server.scrape_metrics()["slideaug_rows_total", "bags"]

    initial_row_count = count_served_rows()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    arguments = (EXAMPLES / name, "bags", "labels.csv", server.address, *flags)
    output = run_tool(sys.executable, *arguments, cwd=directory, env=environment)
    training_rows, _ = split_by_patient(read_table(directory / "labels.csv"))
    row_count = sum(len(read_bag(directory / "bags", row)) for row in training_rows)
    served_fraction = (count_served_rows() - initial_row_count) / (EPOCH_COUNT * row_count)
    return float(output.split()[-1]), served_fraction


def test_abmil_augments_exactly_the_training_bags(server, tmp_path):
    create_cohort(tmp_path, patient_count=60, signal=6)
    accuracy, served_fraction = run_example("abmil.py", server, tmp_path)
    assert accuracy > 0.8
    assert served_fraction == 1


def test_lightning_ranks_share_the_bags_and_augment_half_of_them(server, tmp_path):
    pytest.importorskip("lightning")
    create_cohort(tmp_path, patient_count=60, signal=6)
    flags = ("--accelerator", "cpu", "--devices", 2)
    accuracy, served_fraction = run_example("lightning_ddp.py", server, tmp_path, *flags)
    assert accuracy > 0.8
    assert 0.4 < served_fraction < 0.6
    (checkpoint_path,) = tmp_path.rglob("*.ckpt")
    assert torch.load(checkpoint_path)["global_step"] == EPOCH_COUNT * 42 // 2


def test_survival_augments_exactly_the_training_bags(server, tmp_path):
    labels = create_cohort(tmp_path, patient_count=80, slides_per_patient=2, signal=6)
    rng = np.random.default_rng(0)
    death_times = np.where(labels.label == "a", 5, 60) * rng.uniform(0.8, 1.2, 80).repeat(2)
    censoring_times = rng.uniform(0, 150, 80).repeat(2)
    labels["survival_months"] = np.minimum(death_times, censoring_times)
    labels["censorship"] = (censoring_times < death_times).astype(int)
    labels.to_csv(tmp_path / "labels.csv", index=False)
    c_index, served_fraction = run_example("survival.py", server, tmp_path)
    assert c_index > 0.65  # Perfect separation of the two groups gives about 0.75.
    assert served_fraction == 1


def test_split_keeps_the_slides_of_a_patient_together():
    from abmil import split_by_patient

    rows = [{"case_id": str(index % 20), "slide_id": str(index)} for index in range(60)]
    training, held_out = ({row["case_id"] for row in subset} for subset in split_by_patient(rows))
    assert (len(training), len(held_out), training & held_out) == (14, 6, set())


def test_survival_statistics_equal_those_of_scikit_survival():
    from survival import compute_c_index, compute_cox_loss

    metrics = pytest.importorskip("sksurv.metrics")
    from sksurv.linear_model import CoxPHSurvivalAnalysis
    from sksurv.util import Surv

    rng = np.random.default_rng(0)
    covariates, events = rng.integers(4, size=(60, 2)).astype(float), rng.random(60) < 0.6
    times = covariates[:, 0] + rng.integers(1, 8, 60)  # Times and risks both have ties.
    fit = CoxPHSurvivalAnalysis().fit(covariates, Surv.from_arrays(events, times))
    coefficients = torch.tensor(fit.coef_, requires_grad=True)
    arguments = (torch.tensor(covariates) @ coefficients, torch.tensor(times), torch.tensor(events))
    compute_cox_loss(*arguments).backward()
    assert coefficients.grad.abs().max() < 1e-6  # The fit minimizes the loss.
    risks = arguments[0].detach()
    expected = metrics.concordance_index_censored(events, times, risks.numpy())[0]
    assert compute_c_index(risks, *arguments[1:]) == pytest.approx(expected)

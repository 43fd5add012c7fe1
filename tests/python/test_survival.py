"""Survival studies, checked against scikit-survival."""

import re

import numpy as np
import pytest
from cohorts import create_cohort, get_cohort_flags, read_report_table
from program import run_trainer
from report_page import ReportParser

pytest.importorskip("sksurv")
from sksurv.compare import compare_survival
from sksurv.metrics import concordance_index_censored
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv


@pytest.fixture(scope="module")
def study_directory(build_once):
    """Patients of class b have five times the hazard. The times are integers, so some are tied."""

    def run_study(directory):
        labels = create_cohort(directory, patient_count=60, slides_per_patient=2, signal=4)
        rng = np.random.default_rng(0)
        event_times = np.ceil(rng.exponential(np.tile([30, 6], 30))).repeat(2)
        follow_up_times = rng.integers(1, 60, 60).repeat(2)
        labels["survival_months"] = np.minimum(event_times, follow_up_times)
        labels["censorship"] = (follow_up_times < event_times).astype(int)
        labels.loc[labels.index % 8 < 4, "site"] = "large"
        labels.loc[(labels.censorship == 1) & (labels.index < 30), "site"] = "no events"
        labels.drop(columns="label").to_csv(directory / "labels.csv", index=False)
        flags = ("--augment", "none,mixup", "--folds", 3, "--fractions", 1, "--repeats", 1)
        flags += ("--epochs", 4, "--rate", 1e-3, "--out", directory / "study")
        run_trainer("study", *get_cohort_flags(directory), *flags)

    return build_once("survival_study", run_study)


def compute_c_index(run):
    return concordance_index_censored(run.event == 1, run.time, run.risk, tied_tol=0)[0]


def test_c_index_matches_scikit_survival(study_directory):
    predictions = read_report_table(study_directory / "study/predictions.csv")
    patients = read_report_table(study_directory / "labels.csv").groupby("case_id").first()
    assert len(predictions) == 2 * len(patients)
    assert list(predictions.event) == list(1 - patients.censorship[predictions.patient])
    assert list(predictions.time) == list(patients.survival_months[predictions.patient])
    expected = predictions.groupby(["method", "fold"]).apply(compute_c_index)
    runs = read_report_table(study_directory / "study/runs.csv").set_index(["method", "fold"])
    np.testing.assert_allclose(runs.c_index[expected.index], expected, atol=1e-8)
    summary = read_report_table(study_directory / "study/summary.csv").set_index("method")
    for method, row in summary.iterrows():
        assert row.c_index == pytest.approx(expected[method].mean())
        assert 0.5 < row.c_index_low < row.c_index < row.c_index_high
    assert summary.gain["mixup"] == pytest.approx((expected["mixup"] - expected["none"]).mean())


@pytest.mark.filterwarnings("ignore:invalid value encountered in scalar divide")
def test_site_results_match_scikit_survival(study_directory):
    sites = read_report_table(study_directory / "labels.csv").groupby("case_id").site.first()
    predictions = read_report_table(study_directory / "study/predictions.csv")
    groups = predictions.groupby([predictions.patient.map(sites), "method"])
    results = read_report_table(study_directory / "study/site_results.csv")
    results = results.set_index(["site", "method"])
    assert len(results) == len(groups)
    for key, cases in groups:
        assert (results.patients[key], results.events[key]) == (len(cases), cases.event.sum())
        try:
            expected = compute_c_index(cases)
        except ValueError:  # scikit-survival refuses a group without a comparable pair.
            expected = np.nan
        assert results.c_index[key] == pytest.approx(expected, nan_ok=True)
    large_site = results.loc["large", "mixup"]
    assert large_site.c_index_low < large_site.c_index < large_site.c_index_high
    assert large_site.gain == pytest.approx(large_site.c_index - results.c_index["large", "none"])
    assert "C-index undefined" in results.note["no events", "none"]
    heading = f"no events {results.patients['no events', 'none']} patients (events: 0)"
    rows = ReportParser(study_directory / "study").find_rows(heading)
    assert rows == [["Undefined: no comparable pair of patients"]]


def test_kaplan_meier_plot_matches_scikit_survival(study_directory):
    run = read_report_table(study_directory / "study/predictions.csv").query("method == 'none'")
    is_high_risk = run.risk > run.groupby("fold").risk.transform("median")
    figure = (study_directory / "study/report.html").read_text().split("<figure>")[1]
    p_value = compare_survival(Surv.from_arrays(run.event == 1, run.time), is_high_risk)[1]
    assert f"log-rank p{'&lt;0.001' if p_value < 0.001 else f'={p_value:.3f}'}" in figure
    max_time = float(re.findall(r'y="321"[^>]*>([\d.]+)<', figure)[-1])
    paths = re.findall(r'class="line" stroke[^>]* d="([^"]+)"', figure)
    for path, group in zip(paths, (run[~is_high_risk], run[is_high_risk]), strict=True):
        x, y = np.array(re.findall(r"[\d.]+", path), float).reshape(-1, 2).T / 300
        times, expected = kaplan_meier_estimator(group.event == 1, group.time)
        point_indices = np.searchsorted(x * max_time, times + 0.1) - 1
        np.testing.assert_allclose(1 - y[point_indices], expected, atol=1e-3)


def test_predict_reproduces_the_risks_of_the_study(study_directory, tmp_path):
    model_path = study_directory / "study/runs/none/labels-1_fold-0_repeat-0.safetensors"
    run_trainer("predict", study_directory / "bags", "--model", model_path, "--out", tmp_path)
    predicted = read_report_table(tmp_path / "predictions.csv")
    survival = predicted.filter(like="survival_at_").to_numpy()
    assert survival.shape == (120, 4)
    assert (np.diff(survival) < 0).all()
    np.testing.assert_allclose(predicted.risk, 1 - survival.mean(1), atol=1e-8)
    run = read_report_table(study_directory / "study/predictions.csv")
    run = run.query("method == 'none' and fold == 0")
    patient_risks = predicted.risk.groupby("p" + predicted.id.str[:3]).mean()
    np.testing.assert_allclose(patient_risks[run.patient], run.risk, atol=1e-6)

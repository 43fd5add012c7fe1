"""The contents of report.html, and site_results.csv compared with scikit-learn."""

import datetime
import hashlib
import os
import re
import shlex

import numpy as np
import pytest
from cohorts import create_cohort, get_cohort_flags, pd, read_report_table
from program import Server, run_program, run_trainer
from report_page import ReportParser

metrics = pytest.importorskip("sklearn.metrics")

METHODS = ["none", "noise:2"]
SITE_SIZES = {"large": 60, "=small": 4, "one class": 8, "": 4}


@pytest.fixture(scope="module")
def study_directory(build_once):
    """Each patient has two slides. The last patient's slides are from two sites."""

    def run_study(directory):
        labels = create_cohort(directory, patient_count=76, slides_per_patient=2, signal=1)
        labels["site"] = np.repeat(list(SITE_SIZES), 2 * np.array(list(SITE_SIZES.values())))
        labels.loc[labels.site == "one class", "label"] = "a"
        labels.assign(site=[*labels.site[:-2], "large", "=small"]).to_csv(directory / "labels.csv")
        labels.to_csv(directory / "expected_sites.csv")
        flags = ("--augment", ",".join(METHODS), "--folds", 3, "--repeats", 2, "--fractions", 1)
        flags += ("--epochs", 2, "--rate", 2e-3, "--out", directory)
        run_trainer("study", *get_cohort_flags(directory), *flags)

    return build_once("report_study", run_study)


@pytest.fixture(scope="module")
def predictions(study_directory):
    labels = pd.read_csv(study_directory / "expected_sites.csv", dtype=str, keep_default_na=False)
    table = read_report_table(study_directory / "predictions.csv")
    return table.assign(site=table.id.map(labels.set_index("slide_id").site))


@pytest.fixture(scope="module")
def site_results(study_directory):
    table = read_report_table(study_directory / "site_results.csv").fillna({"site": "", "note": ""})
    return table.assign(site=table.site.str.removeprefix("'")).set_index(["site", "method"])


def compute_auc(cases):
    if cases.label.nunique() < 2:
        return np.nan
    return metrics.roc_auc_score(cases.label == "b", cases.p_b)


def test_site_results_match_scikit_learn(predictions, site_results):
    repeats = predictions.groupby(["site", "method", "repeat"])
    for column, gain_column, compute_metric in (
        ("auc", "gain", compute_auc),
        ("accuracy", "accuracy_gain", lambda run: metrics.accuracy_score(run.label, run.predicted)),
    ):
        expected = repeats.apply(compute_metric).groupby(["site", "method"]).mean()
        np.testing.assert_allclose(site_results[column][expected.index], expected, atol=1e-8)
        expected_gains = expected[:, METHODS[1]] - expected[:, "none"]
        gains = site_results[gain_column][:, METHODS[1]][expected_gains.index]
        np.testing.assert_allclose(gains, expected_gains, atol=1e-8)
    baseline = site_results.xs("none", level="method")
    assert baseline.patients.to_dict() == SITE_SIZES
    assert list(baseline.cases) == list(2 * baseline.patients)
    assert list(baseline.patients_b) == [30, 0, 2, 2]
    assert baseline.gain.isna().all()


def test_site_interval_matches_a_bootstrap_of_patients_and_repeats(predictions, site_results):
    rng, cases = np.random.default_rng(0), predictions.query("site == 'large'").sort_values("id")
    is_positive = (cases.drop_duplicates("id").label == "b").to_numpy()
    weights = rng.multinomial(60, np.full(60, 1 / 60), size=8000).repeat(2, axis=1)
    positives, negatives = weights[:, is_positive], weights[:, ~is_positive]
    repeat_weights = rng.multinomial(2, [0.5, 0.5], size=len(weights)).T / 2
    aucs = dict.fromkeys(METHODS, 0)
    for (method, repeat), run in cases.groupby(["method", "repeat"]):
        scores = run.p_b.to_numpy()
        concordance = np.greater.outer(scores[is_positive], scores[~is_positive])
        concordant_weights = (positives @ concordance * negatives).sum(1)
        pair_weights = positives.sum(1) * negatives.sum(1)
        aucs[method] += repeat_weights[repeat] * concordant_weights / pair_weights
    row = site_results.loc["large", METHODS[1]]
    for name, values in (("auc", aucs[METHODS[1]]), ("gain", aucs[METHODS[1]] - aucs["none"])):
        expected = np.quantile(values, [0.025, 0.975])
        actual = [row[f"{name}_low"], row[f"{name}_high"]]
        np.testing.assert_allclose(actual, expected, atol=0.06 * np.ptp(expected))


def test_undefined_scores_and_omitted_intervals_are_explained(study_directory, site_results):
    report = ReportParser(study_directory)
    assert "AUC undefined: only one class" in site_results.note["one class", "none"]
    assert report.find_rows("one class 8 patients (a: 8)")[0] == ["Undefined: only one class"]
    small_site = site_results.loc["=small", "none"]
    assert small_site[["auc_low", "accuracy_low"]].isna().all()
    assert "interval omitted" in small_site.note
    cells = report.find_rows("=small 4 patients (a: 2, b: 2)")[0]
    assert cells[0] == f"{small_site.auc:.3f} no interval"
    assert report.find_rows("(no site, or several) 4 patients (a: 2, b: 2)")


def format_estimate(row, name, template="{} {} to {}"):
    values = (row[name + suffix] for suffix in ("", "_low", "_high"))
    return template.format(*(f"{100 * x:+.1f}" if name == "gain" else f"{x:.3f}" for x in values))


def test_page_shows_the_values_of_the_tables(study_directory, predictions, site_results):
    report = ReportParser(study_directory)
    site = site_results.loc["large", METHODS[1]]
    cells = report.find_rows("large 60 patients (a: 30, b: 30)")[0]
    assert cells[1:] == [format_estimate(site, "auc"), format_estimate(site, "gain")]
    training_counts = []
    for fold_index, cases in predictions.groupby("fold"):
        [cells] = report.find_rows(str(fold_index))
        assert cells[2] == f"{cases.patient.nunique()} ({cases.id.nunique()})"
        assert sum(int(cell.split()[0]) for cell in cells[:3]) == 76
        training_counts.append(cells[0].split()[0])
    for run in read_report_table(study_directory / "runs.csv").itertuples():
        counts = f"{training_counts[run.fold]} training, {run.cases // 2} scored"
        [cells] = report.find_rows(f"Fold {run.fold}, repeat {run.repeat} {counts}")
        assert cells[METHODS.index(run.method)].startswith(f"{run.auc:.3f} ")
    summary = read_report_table(study_directory / "summary.csv").iloc[1]
    [verdict_cells] = report.find_rows("noise:2 (Gaussian noise)")
    for cell, name in zip(verdict_cells, ("auc", "gain"), strict=False):
        assert cell == format_estimate(summary, name, "{} ({} to {})")
    tests = ("delong", "paired_t", "permutation")
    values = [summary[f"{kind}_{test}"] for test in tests for kind in "pq"]
    expected_cells = ["<0.001" if value < 0.001 else f"{value:.3f}" for value in values]
    assert expected_cells in report.find_rows("noise:2")


def test_page_states_the_design(study_directory):
    report = ReportParser(study_directory)
    for text in (
        "152 slides of 76 patients from 3 sites",
        "a: 42 patients, 84 slides",
        "By patient. 3-fold cross-validation",
        "may be higher than at a new hospital",
        "Its standard deviation is 2 times that of each feature",
        "Benjamini-Hochberg correction for 1 gain.",
        f"slideaug {run_trainer('--version').strip()}",
    ):
        assert text in report.text


def test_hardest_cases_have_the_lowest_probabilities(study_directory, predictions):
    probabilities = predictions.p_a.where(predictions.label == "a", predictions.p_b)
    expected = probabilities.groupby(predictions.id).mean().nsmallest(10)
    actual = read_report_table(study_directory / "hardest_cases.csv").set_index("id").probability
    pd.testing.assert_series_equal(actual, expected, check_names=False)


def test_page_counts_exclusions_and_has_no_identifier_or_token(tmp_path, models_directory):
    labels = create_cohort(tmp_path, patient_count=20, slides_per_patient=2)
    for path in list((tmp_path / "bags").iterdir()):
        path.rename(path.with_name(f"private-{path.name}"))
    labels[["case_id", "slide_id"]] = "private-" + labels[["case_id", "slide_id"]]
    labels["split"] = np.where(labels.index < 13, "test", "train")
    labels.loc[38, "label"], labels.loc[39, "slide_id"] = None, "private-absent"
    labels.to_csv(tmp_path / "labels.csv", index=False)
    flags = ("--splits", tmp_path / "labels.csv", "--drop-missing", "--drop-shared", "--epochs", 1)
    environment = {**os.environ, "SLIDEAUG_TOKEN": "private-token-0123456789"}
    with Server(models_directory, env=environment) as server:
        flags += ("--server", server.address, "--augment", "augdiff:0.5", "--out", tmp_path)
        output = run_trainer("mil", *get_cohort_flags(tmp_path), *flags, env=environment)
    assert "have no label (private-019.0) and are excluded" in output
    report = ReportParser(tmp_path)
    assert "private" not in report.source + (tmp_path / "site_results.csv").read_text()
    for text in (
        "1 listed slides have no label and are excluded",
        "1 listed slides have no file in",
        "1 patients are in more than one partition and are kept only in test",
        "1 files are not listed in --splits and are not used",
        "1 fold from the user's split tables",
        '"whitened-mlp" replaces the features of each training tile',
        "at strength 0.5",
    ):
        assert text in report.text


def test_study_records_its_command_and_models_and_resumes_to_the_same_page(tmp_path):
    create_cohort(tmp_path, patient_count=24)
    (tmp_path / "reference").mkdir()
    reference = create_cohort(tmp_path / "reference", patient_count=24, seed=1)
    reference[["slide_id", "site"]].to_csv(tmp_path / "reference/labels.csv")
    directory = tmp_path / "it's <b> {{ date }}"
    arguments = ("study", *get_cohort_flags(tmp_path), "--by-site", "--out", directory)
    arguments += ("--folds", 2, "--repeats", 1, "--fractions", 1, "--epochs", 1)
    arguments += ("--reference-bags", tmp_path / "reference/bags")
    arguments += ("--reference-labels", tmp_path / "reference/labels.csv")
    start_date = datetime.datetime.now(datetime.UTC).date().isoformat()
    run_program(*arguments)
    report = ReportParser(directory)
    [date] = re.findall(r'<meta name="date" content="(.+)">', report.source)
    assert start_date <= date <= datetime.datetime.now(datetime.UTC).date().isoformat()
    [command] = re.findall(r"Command (slideaug .+?) Models", report.text)
    assert shlex.split(command) == ["slideaug", *map(str, arguments)]
    for fold_index in range(2):
        model_bytes = (directory / f"models/default-fold-{fold_index}.safetensors").read_bytes()
        [cells] = report.find_rows(f"default, fold {fold_index}")
        assert cells[1].startswith(hashlib.sha256(model_bytes).hexdigest())
    for text in (
        "By site. 2-fold",
        "from 4 sites of 24 reference bags",
        "features of altered images, random feature shifts, whitening, averaged predictions",
        "one of these views: original, blur",
    ):
        assert text in report.text

    earlier_source = report.source.replace(date, "2020-02-29")
    (directory / "report.html").write_text(earlier_source)
    (directory / "runs/default/labels-1_fold-1_repeat-0.safetensors").unlink()
    (directory / "models/default-fold-0.safetensors").unlink()
    run_program(*arguments)
    assert (directory / "report.html").read_text() == earlier_source

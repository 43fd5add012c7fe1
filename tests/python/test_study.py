"""The statistics of a study, compared with SciPy and scikit-learn, and its HTML report."""

import numpy as np
import pytest
from cohorts import create_cohort, get_cohort_flags, pd, read_report_table
from program import run_trainer
from report_page import ReportParser

stats = pytest.importorskip("scipy.stats")
metrics = pytest.importorskip("sklearn.metrics")

LOCAL_METHODS = ["none", "noise", "dropout", "mixup", "pseudo-bags", "patch"]


@pytest.fixture(scope="module")
def study_directory(server, tmp_path_factory):
    """Holds a study of the default methods, with three classes and two slides per patient."""
    directory = tmp_path_factory.mktemp("study")
    create_cohort(directory, class_count=3, slides_per_patient=2)
    flags = ("--folds", 2, "--repeats", 3, "--fractions", "0.5,1", "--epochs", 2, "--rate", 2e-3)
    server_flags = ("--server", server.address)
    run_trainer("study", *get_cohort_flags(directory), *flags, *server_flags, "--out", directory)
    return directory


def compute_macro_auc(predictions):
    labels = [label for label in "abc" if f"p_{label}" in predictions]
    return np.mean(
        [
            metrics.roc_auc_score(predictions.label == label, predictions[f"p_{label}"])
            for label in labels
        ]
    )


def test_methods_share_patients_and_give_distinct_predictions(study_directory):
    methods = list(read_report_table(study_directory / "summary.csv").method.unique())
    predictions_by_method = read_report_table(study_directory / "predictions.csv").groupby("method")
    assert methods == [*LOCAL_METHODS, "default"]
    assert predictions_by_method.id.apply(tuple).nunique() == 1
    assert predictions_by_method.p_a.apply(tuple).nunique() == len(methods)


def test_scores_match_scikit_learn(study_directory):
    run_columns = ["label_fraction", "method", "fold", "repeat"]
    runs = read_report_table(study_directory / "runs.csv").set_index(run_columns)
    for key, cases in read_report_table(study_directory / "predictions.csv").groupby(run_columns):
        probabilities = cases[["p_a", "p_b", "p_c"]]
        expected_auc = metrics.roc_auc_score(cases.label, probabilities, multi_class="ovr")
        assert runs.auc[key] == pytest.approx(expected_auc)
        expected_accuracy = metrics.accuracy_score(cases.label, cases.predicted)
        assert runs.accuracy[key] == pytest.approx(expected_accuracy)
    summary = read_report_table(study_directory / "summary.csv").set_index(run_columns[:2])
    np.testing.assert_allclose(summary.auc.sort_index(), runs.auc.groupby(run_columns[:2]).mean())


def test_paired_tests_match_scipy(study_directory):
    runs = read_report_table(study_directory / "runs.csv")
    aucs = runs.groupby(["label_fraction", "method"]).auc.apply(np.array)
    summary = read_report_table(study_directory / "summary.csv").query("method != 'none'")
    for row in summary.itertuples():
        method_aucs = aucs[row.label_fraction, row.method]
        baseline_aucs = aucs[row.label_fraction, "none"]
        expected_p = np.nan_to_num(stats.ttest_rel(method_aucs, baseline_aucs).pvalue, nan=1)
        assert row.p_paired_t == pytest.approx(expected_p, rel=1e-4)
        # Gains are integer counts of concordant pairs, so that ties compare exactly.
        gains = np.round((method_aucs - baseline_aucs) * 3 * 12 * 24)
        sign_flip_test = stats.permutation_test([gains], np.sum, permutation_type="samples")
        assert row.p_permutation == pytest.approx(sign_flip_test.pvalue)
    for test_name in ("delong", "paired_t", "permutation"):
        expected_q = stats.false_discovery_control(summary[f"p_{test_name}"])
        np.testing.assert_allclose(summary[f"q_{test_name}"], expected_q, rtol=1e-6)


def compute_concordance(predictions):
    """Returns a (positives, negatives) matrix that is 1 where the positive scores higher."""
    scores = (predictions.p_b[predictions.label == label].to_numpy() for label in "ba")
    return np.greater.outer(*scores).astype(float)


@pytest.mark.parametrize("slides_per_patient", [1, 3])
def test_delong_test_and_bootstrap_match_their_definitions(tmp_path, slides_per_patient):
    labels = create_cohort(tmp_path, patient_count=120, slides_per_patient=slides_per_patient)
    splits_path = tmp_path / "splits.csv"
    labels.assign(split=np.where(labels.site < "s17", "test", "train")).to_csv(splits_path)
    flags = ("--splits", splits_path, "--epochs", 2, "--augment", "none,noise:3", "--out", tmp_path)
    assert "cannot be tested with one run" in run_trainer(
        "mil", *get_cohort_flags(tmp_path), *flags
    )
    row = read_report_table(tmp_path / "summary.csv").iloc[1]
    predictions = read_report_table(tmp_path / "predictions.csv")
    baseline, candidate = (cases for _, cases in predictions.groupby("method", sort=False))

    # A patient's slides form a cluster (Obuchowski, 1997). With one slide, this is DeLong's test.
    gains = compute_concordance(candidate) - compute_concordance(baseline)
    components = [gains.mean(axis).reshape(-1, slides_per_patient).mean(1) for axis in (0, 1)]
    variance = sum(component.var(ddof=1) / len(component) for component in components)
    expected_p = 2 * stats.norm.sf(abs(gains.mean()) / variance**0.5)
    assert row.p_delong == pytest.approx(expected_p, rel=1e-5 if slides_per_patient == 1 else 0.1)

    patient_count = len(baseline) // slides_per_patient
    is_positive = (baseline.label == "b").to_numpy()

    def compute_resampled_gain(patient_indices):
        weights = np.bincount(patient_indices, minlength=patient_count).repeat(slides_per_patient)
        positive_weights, negative_weights = weights[is_positive], weights[~is_positive]
        pair_count = positive_weights.sum() * negative_weights.sum()
        return positive_weights @ gains @ negative_weights / pair_count

    interval = stats.bootstrap(
        [np.arange(patient_count)], compute_resampled_gain, method="percentile", rng=0
    ).confidence_interval
    assert row.gain == pytest.approx(compute_macro_auc(candidate) - compute_macro_auc(baseline))
    tolerance = 0.08 * np.ptp(interval)
    np.testing.assert_allclose([row.gain_low, row.gain_high], interval, atol=tolerance)


@pytest.mark.parametrize(
    ("methods", "verdict", "other_verdict"),
    [("noise:10,none,noise:9.99", "better", "worse"), ("none,noise:10,noise:0", "worse", "better")],
)
def test_report_distinguishes_significant_difference_from_noise(
    tmp_path, methods, verdict, other_verdict
):
    create_cohort(tmp_path, patient_count=120, signal=2)
    flags = ("--folds", 2, "--repeats", 4, "--fractions", 1, "--epochs", 3, "--out", tmp_path)
    run_trainer("study", *get_cohort_flags(tmp_path), *flags, "--augment", methods)
    verdicts = read_report_table(tmp_path / "summary.csv").verdict
    assert list(verdicts[1:]) == [verdict, "within the noise"]
    text = ReportParser(tmp_path).text
    assert f"Clearly {verdict} than the baseline: {methods.split(',')[1]}." in text
    assert f"No method was clearly {other_verdict} than the baseline." in text


def test_report_is_self_contained_and_has_plots(study_directory):
    report = ReportParser(study_directory)
    links = [value for name, value in report.attributes if name in ("src", "href")]
    assert all(link[0] == "#" and ("id", link[1:]) in report.attributes for link in links)
    for text in ("ROC curves", "image-augmented", "Gain in points"):
        assert text in report.text


def test_markup_and_spreadsheet_formulas_are_escaped(tmp_path):
    labels, cohort_flags = create_cohort(tmp_path, patient_count=10), get_cohort_flags(tmp_path)
    slide_ids = ["=SUM(1,2)", "<script>alert(1)<", '"><img src=x>', "{{ cohort }}", "@a;b", "-1+2"]
    for old_id, new_id in zip(labels.slide_id, slide_ids, strict=False):
        (tmp_path / f"bags/{old_id}.h5").rename(tmp_path / f"bags/{new_id}.h5")
    labels.loc[:5, "slide_id"] = slide_ids
    labels["site"] = labels.slide_id[:6]  # The page shows sites, but no slide IDs.
    labels.replace({"label": {"a": "<u>&amp;", "b": "+B"}}).to_csv(tmp_path / "labels.csv")
    run_trainer("mil", *cohort_flags, "--folds", 2, "--epochs", 1, "--out", tmp_path)
    report = ReportParser(tmp_path)
    assert not report.tags & {"script", "img", "u"}
    assert all(text in report.text for text in [*slide_ids, "<u>&amp;"])
    sites = pd.read_csv(tmp_path / "site_results.csv").site.dropna()
    assert not sites.str.match("[=+@-]").any()
    cells = pd.read_csv(tmp_path / "predictions.csv", dtype=str)
    assert not cells.stack().str.match("[=+@-]").any()
    assert set(slide_ids) <= set(cells.id.str.removeprefix("'"))
    # A split table with escaping apostrophes can be read back.
    run_trainer("folds", *cohort_flags, "--folds", 2, "--out", tmp_path / "folds")
    flags = ("--splits", tmp_path / "folds", "--out", tmp_path / "round_trip")
    assert "10 files" in run_trainer("folds", *cohort_flags, *flags)

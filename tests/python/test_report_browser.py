"""The layout of report.html in Chromium, on screen and in print."""

import re
import shutil

import pytest
from cohorts import create_cohort, get_cohort_flags, pd
from program import run_program, run_tool, run_trainer
from report_page import ReportParser, find_layout_problems, open_report

LONG_NAME = "Universitaetsklinikum_" * 5
MARKUP = '<img src="missing.png"><script>console.log(1)</script>'


@pytest.mark.parametrize("is_survival", [False, True])
def test_long_names_and_many_methods_fit(tmp_path, is_survival):
    directory = tmp_path / LONG_NAME
    directory.mkdir()
    labels = create_cohort(directory, class_count=3)
    labels["site"] = labels.site.replace({"s0": LONG_NAME, "s1": MARKUP, "s2": "St Mary " * 20})
    labels["label"] = labels.label.replace({"a": LONG_NAME, "b": MARKUP})
    if is_survival:
        labels = labels.drop(columns="label").assign(time=1e4 * (1 + labels.index), event=1)
    labels.to_csv(directory / "labels.csv", index=False)
    long_method = "patch" + ":blur" * 20
    methods = ["none", long_method, "default", *(f"noise:{amount}" for amount in range(1, 8))]
    flags = ("--augment", ",".join(methods), "--folds", 2, "--repeats", 1, "--fractions", "0.5,1")
    run_trainer("study", *get_cohort_flags(directory), *flags, "--epochs", 1, "--out", directory)
    with open_report(directory) as page:
        assert find_layout_problems(page) == []
        assert MARKUP in page.inner_text("body")


def test_lung_report_fits_and_prints_every_site(data_directory, tmp_path):
    labels_path = data_directory / "bags/lung/labels.csv"
    flags = ("--labels", labels_path, "--by-site", "--folds", 2, "--repeats", 1, "--epochs", 1)
    flags += ("--fractions", 0.25, "--out", tmp_path)
    run_program("study", data_directory / "bags/lung/pt_files", *flags)
    report = ReportParser(tmp_path)
    assert "TCGA-" not in report.source
    assert "AUC: undefined at every site" in report.text
    assert "Every site has only one class" in report.text
    with open_report(tmp_path) as page:
        assert find_layout_problems(page) == []
        page.pdf(path=tmp_path / "report.pdf", format="A4")
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not installed")
    text = run_tool("pdftotext", "-layout", tmp_path / "report.pdf", "-")
    assert "than the baseline" in text.split("\f")[0]
    site_text = text.split("Results at each site")[-1]
    printed_sites = set(re.findall(r"^\s*(\w\w) +[01]\.\d{3} ", site_text, re.MULTILINE))
    assert printed_sites == set(pd.read_csv(labels_path, dtype=str).site)
    assert len(printed_sites) == 66


def test_layout_script_detects_each_problem(tmp_path):
    (tmp_path / "report.html").write_text(
        '<pre style="width: 20px">overflowing</pre><hr style="width: 2000px">'
        '<table><tr><td style="word-break: break-all; width: 1px">0.125</td></tr></table>'
        '<svg><text y="20">first</text><text y="25">second</text><text y="999">outside</text>'
        '<text y="90" font-size="4">tiny</text></svg>'
    )
    with open_report(tmp_path) as page:
        problems = {problem.partition(": ")[2] for problem in find_layout_problems(page)}
    assert problems == {
        "page overflow",
        "text overflow: overflowing",
        "broken word: 0.125",
        "overlapping label: second",
        "clipped label: outside",
        "small label: tiny",
    }

"""The quick start.

SLIDEAUG_QUICK_START_DOWNLOADS may name a directory with the README's real downloads, under the
base names of their URLs. The study then runs at full size, and must reproduce the README's figures.
"""

import os
import re
import tarfile
import zipfile
from pathlib import Path

import pytest
from program import REPOSITORY_ROOT

from manual import inputs
from manual.results import check_study, read_bag_views

ARCHIVE_NAME = "c22f0ecf40fe6bba965e7c79d48808d1cf6a66c8.tar.gz"
SITES_NAME = "tcga-institution-sites.csv"
REAL_DOWNLOADS = os.environ.get("SLIDEAUG_QUICK_START_DOWNLOADS")

REPLACEMENTS = {"slideaug study bags/": f"slideaug study bags/ {inputs.SHORT_STUDY_FLAGS}"}
if not REAL_DOWNLOADS:
    REPLACEMENTS["--fractions 0.25"] = "--fractions 0.25 --epochs 5"


def write_downloads(directory):
    """Imitates HIPT's archive. The reference's lung bags stand for two other cancers."""
    torch = pytest.importorskip("torch")
    cohort, reference = inputs.get_lung_bags()
    tree = directory / "HIPT"
    bags_directory = tree / "3-Self-Supervised-Eval/vit256mean_tcga_slide_embeddings"
    bags_directory.mkdir(parents=True)
    for bag in cohort + reference:
        torch.save(torch.from_numpy(bag.rows), bags_directory / f"{bag.slide_id}.pt")
    label_lines = ["slide_id,oncotree_code", *(f"{bag.slide_id}.svs,{bag.label}" for bag in cohort)]
    with zipfile.ZipFile(tree / "tcga_lung_subset.csv.zip", "w") as archive:
        archive.writestr("../tcga_lung_subset.csv.zip", "\n".join(label_lines))
    with tarfile.open(directory / ARCHIVE_NAME, "w:gz") as archive:
        archive.add(tree, tree.name)
    site_lines = [f"{bag.site};Hospital {bag.site};Lung {bag.label}" for bag in cohort]
    site_lines += [f"{bag.site};Hospital {bag.site};Other {bag.label}" for bag in reference]
    (directory / SITES_NAME).write_text("\n".join(["TSS Code;Source Site;Study Name", *site_lines]))


def prepare(session):
    session.get_fixture("require_hub_model")(inputs.RESNET18_REPOSITORY)
    inputs.link_repository_paths(session.directory, "examples")
    if REAL_DOWNLOADS:
        for name in (ARCHIVE_NAME, SITES_NAME):
            (session.downloads_directory / name).symlink_to(Path(REAL_DOWNLOADS, name).resolve())
    else:
        write_downloads(session.downloads_directory)
    inputs.write_example_slide(session.downloads_directory / "CMU-1-Small-Region.svs")


def write_own_cohort(session):
    directory = session.directory / "quickstart"
    inputs.write_slide_cohort(directory / "slides", directory / "labels.csv")


BEFORE = {"extract slides/": write_own_cohort}


def check(session):
    directory = session.directory / "quickstart"
    patient_count = 862 if REAL_DOWNLOADS else len(inputs.get_lung_bags()[0])
    summary = check_study(directory / "lung-study", patient_count)
    assert "site whitening" in session.get_output("--out lung-study/")
    if REAL_DOWNLOADS:
        readme = (REPOSITORY_ROOT / "README.md").read_text()
        for method, auc in re.findall(r"^(none|default) +([\d.]+)", readme, re.MULTILINE):
            assert float(summary[method]["auc"]) == pytest.approx(float(auc), abs=0.01)
        assert summary["default"]["verdict"] == "better"

    views = read_bag_views(directory / "example/CMU-1-Small-Region.h5")
    assert views.shape[::2] == (3, 512)
    check_study(directory / "study", inputs.SLIDE_COUNT)
    session.run_python(
        "assert augmented_bag.shape == bag.shape == (len(bag), 192)\n"
        "assert augmented_bag.isfinite().all() and (augmented_bag != bag).any(1).all()"
    )

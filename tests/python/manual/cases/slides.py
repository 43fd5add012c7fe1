import shutil

import h5py
import numpy as np
import torch

from manual import inputs
from manual.results import check_study, read_bag_views, read_features

REPLACEMENTS = {
    "slideaug study bags/": f"slideaug study bags/ {inputs.SHORT_STUDY_FLAGS}",
    "--out paired-study/": f"{inputs.SHORT_STUDY_FLAGS} --denoiser-steps 2 --out paired-study/",
    "slideaug train-denoiser": "slideaug train-denoiser --max-steps 2",
    "--encoder resnet18": "--encoder resnet18 --input-size 64",
}


def prepare(session):
    session.get_fixture("require_hub_model")(inputs.RESNET18_REPOSITORY)
    inputs.write_slide_cohort(session.directory / "slides", session.directory / "labels.csv")
    inputs.write_slide(session.directory / "new_slides/new.svs", 1, inputs.SLIDE_COUNT)


def write_existing_bags(session):
    """Copies the extracted bags without their views."""
    directory = session.directory
    shutil.copytree(directory / "bags", directory / "existing_bags")
    for path in directory.glob("existing_bags/*.h5"):
        with h5py.File(path, "r+") as file:
            del file["views"]
    test_bags = shutil.ignore_patterns("slide-[0-3].h5")
    shutil.copytree(directory / "existing_bags", directory / "train_bags", ignore=test_bags)


BEFORE = {"check-bags": write_existing_bags}


def check(session):
    directory = session.directory
    assert "0.5" in session.get_output("slideaug inspect")
    assert (directory / "tiles/slide-1.thumbnail.jpg").exists()
    assert read_bag_views(directory / "bags/slide-1.h5").shape == (9, 1, 512)
    for name in ("study", "paired-study"):
        check_study(directory / name, inputs.SLIDE_COUNT)
    assert len(inputs.read_table(directory / "predicted/predictions.csv")) == 1
    session.run_python(
        "assert (views == training_bag).all(-1).any(0).all()\n"
        "assert abs(probabilities.sum() - 1) < 1e-5"
    )
    clam_rows = torch.load(directory / "clam_features/pt_files/slide-1.pt")
    np.testing.assert_allclose(clam_rows, read_features(directory / "bags/slide-1.h5"), atol=1e-3)
    assert "cosine" in session.get_output("check-bags")
    assert "paired" in session.run_shell("slideaug inspect models/paired.safetensors")

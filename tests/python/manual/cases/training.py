import shutil

from manual import inputs
from manual.results import check_study

REPLACEMENTS = {"--model 'fold-{fold}'": f"--model 'fold-{{fold}}' {inputs.SHORT_STUDY_FLAGS}"}
PATIENT_COUNT = inputs.COHORT_SITE_COUNT * inputs.PATIENTS_PER_SITE


def prepare(session):
    directory = session.directory
    inputs.write_cohort(directory / "bags", directory / "labels.csv")
    shutil.copytree(directory / "bags", directory / "new_bags")


def check(session):
    directory = session.directory
    methods = {row["method"] for row in inputs.read_table(directory / "study/summary.csv")}
    assert {"none", "default"} < methods
    check_study(directory / "parts", PATIENT_COUNT, ("none", "default", "default:no-shift"))
    assert len(inputs.read_table(directory / "predicted/predictions.csv")) == PATIENT_COUNT

import numpy as np

from manual import inputs
from manual.results import check_augmented_rows, check_study, read_features

REPLACEMENTS = {"slideaug study": f"slideaug study {inputs.SHORT_STUDY_FLAGS}"}


def rename_bags(bags, prefix):
    """The guide's cohort is the reader's own, so it has no TCGA barcodes."""
    return [
        bag._replace(slide_id=f"{prefix}-{index}", case_id=f"patient-{index}")
        for index, bag in enumerate(bags, 1)
    ]


def prepare(session):
    directory = session.directory
    *bags, new_bag = rename_bags(inputs.get_lung_bags()[0], "slide")
    inputs.write_bags(directory / "bags", bags)
    inputs.write_table(directory / "labels.csv", inputs.Bag._fields[:4], [b[:4] for b in bags])
    inputs.write_bags(directory / "new_bags", rename_bags([new_bag], "new"))
    inputs.write_reference(directory / "reference", directory / "reference.csv")


def write_histaug_checkpoint(session):
    """A small seeded network stands for the published one, whose repository is not reachable."""
    import torch

    from bench.histaug_network import TRANSFORM_NAMES, HistAugNetwork, HistAugShape

    torch.manual_seed(0)
    shape = HistAugShape(inputs.FEATURE_COUNT, chunk_size=2, depth=2, num_heads=2)
    HistAugNetwork(shape, TRANSFORM_NAMES).save_pretrained(session.directory / "histaug-uni")


BEFORE = {"class Abmil": inputs.seed_torch, "import-histaug": write_histaug_checkpoint}


def check(session):
    directory = session.directory
    for name in ("study", "histaug-study"):
        check_study(directory / name, len(list(directory.glob("bags/*"))))
    (prediction,) = inputs.read_table(directory / "predicted/predictions.csv")
    assert "new-1" in prediction.values()
    training_paths = list(directory.glob("folds/fold-0/*.h5"))
    assert len(training_paths) > 20
    for path in training_paths:
        check_augmented_rows(read_features(directory / "epoch-1" / path.name), read_features(path))
    # The reloaded classifier fits its training bags, so the loop has trained it.
    correct = "[int(model(bag[None]).argmax()) == target for bag, target in dataset]"
    assert float(session.run_python(f"print(sum({correct}) / len(dataset))")) > 0.75
    np.testing.assert_allclose(
        float(session.run_python("print(float(probabilities.sum()))")), 1, 1e-5
    )

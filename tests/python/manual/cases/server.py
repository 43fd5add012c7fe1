import re

import numpy as np
from program import run_program

from manual import inputs
from manual.results import check_augmented_rows, read_features


def prepare(session):
    bags = inputs.get_lung_bags()[0]
    large_bag = bags[0]._replace(slide_id="slide-1", rows=np.vstack([bag.rows for bag in bags]))
    bags_directory = session.directory / "cohort/bags"
    inputs.write_bags(bags_directory, [large_bag, *bags])
    model_path = session.directory / "models/lung.safetensors"
    run_program("train-denoiser", bags_directory, "--out", model_path)


def check(session):
    directory = session.directory
    assert re.search("lung.*strap", session.get_output("slideaug inspect"), re.DOTALL)
    rows = read_features(directory / "augmented.h5")
    check_augmented_rows(rows, read_features(directory / "cohort/bags/slide-1.h5"))
    session.run_python("import numpy; numpy.save('from_python.npy', augmented_bag)")
    np.testing.assert_allclose(np.load(directory / "from_python.npy"), rows, atol=1e-5)
    assert read_features(directory / "sampled.h5").shape == (512, inputs.FEATURE_COUNT)
    assert re.search('"AugmentBag"} [1-9]', session.get_output("/metrics"))
    assert (directory / "token").stat().st_mode & 0o077 == 0

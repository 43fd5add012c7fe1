import json
import shutil

import numpy as np
from nginx import run_nginx
from program import augment_rows


def prepare(session):
    (session.directory / "models").mkdir()
    model_path = session.get_fixture("models_directory") / "bags.safetensors"
    shutil.copy(model_path, session.directory / "models")


def check_proxy(session, block):
    """The bag is larger than nginx's default limit."""
    rows = np.tile(np.load(session.get_fixture("models_directory") / "bag.npy"), (10, 1))
    flags = ("--server", session.get_address(50052), "--no-shared-memory", "--strength", 0)
    with run_nginx(session.directory, session.localize_text(block.text)):
        np.testing.assert_array_equal(augment_rows(rows, *flags), rows)


RUNNERS = {"nginx": check_proxy}


def check(session):
    output = session.get_output("grpcurl")
    models = json.loads(output[output.index("{") :])["models"]
    assert [model["name"] for model in models] == ["bags", "strap"]

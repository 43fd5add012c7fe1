"""The model card's recipe and measurements, with a tiny random teacher and two steps."""

import re
import shutil

import pytest
from program import PROGRAM

from manual import inputs

REPLACEMENTS = {f"--max-steps {count}": "--max-steps 2" for count in (4000, 2300, 5000)}


def prepare(session):
    pytest.importorskip("torch")
    from bench.strap import Strap, create_decoder, create_encoder

    directory = session.directory
    (directory / "build").symlink_to(PROGRAM.parents[1])
    inputs.link_repository_paths(directory, "bench")
    network = Strap(create_encoder((8, 0, 8, 0, 16)), create_decoder(16, (8, 0, 8, 0, 3)))
    network.randomize_weights().save_weights(directory)
    for index, name in enumerate(("colorectal", "osteosarcoma", "AMi-Br/patches", "panda")):
        inputs.write_tiles(directory / name, 2, size=256, first_index=2 * index)
    inputs.write_slide(directory / "CMU-1-Small-Region.svs", tiles_per_side=1)
    inputs.write_paintings(directory / "paintings")
    shutil.copytree(directory / "paintings", directory / "training")
    inputs.write_paintings(directory / "unseen", 1)


def check(session):
    assert "adain-student" in session.run_shell("slideaug inspect strap.safetensors")
    assert re.search(r"strap.safetensors \| [\d.]+%", session.get_output("bench.chromatin"))
    assert re.search(r"student [\d.]+ ", session.get_output("bench.student_fidelity"))

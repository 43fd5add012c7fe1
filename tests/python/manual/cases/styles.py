import pytest

from manual import inputs
from manual.results import check_augmented_tiles

TRAINING_FLAGS = "--max-steps 2 --batch 2 --crop 32"
REPLACEMENTS = {
    "slideaug distill-style": f"slideaug distill-style {TRAINING_FLAGS}",
    "slideaug train-style": f"slideaug train-style {TRAINING_FLAGS}",
    "--out paper/": "--content-size 64 --out paper/",
}


def prepare(session):
    pytest.importorskip("torch")
    from bench.strap import Strap, create_decoder, create_encoder

    directory = session.directory
    inputs.write_tiles(directory / "tiles", 4)
    inputs.write_paintings(directory / "paintings")
    # The depth of the paper's network, at a small width.
    network = Strap(
        create_encoder((8, 8, 0, 8, 8, 0, 8, 8, 8, 8, 0, 16)),
        create_decoder(16, (8, 0, 8, 8, 8, 8, 0, 8, 8, 0, 8, 3)),
    )
    network.randomize_weights().save_weights(directory)
    (directory / "encoder.pth").rename(directory / "vgg_normalised.pth")


def check(session):
    directory = session.directory
    for name in ("styled", "milder", "paper", "fast"):
        check_augmented_tiles(directory / name, directory / "tiles")
    assert list(directory.glob("student*.png")), "the contact sheet is missing"
    assert "adain" in session.run_shell("slideaug inspect trained.safetensors")

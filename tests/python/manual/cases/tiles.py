import numpy as np
from PIL import Image

from manual import inputs
from manual.results import check_augmented_tiles, check_study

TILES_PER_CLASS = 6
REPLACEMENTS = {"--repeats 3": "--folds 2 --epochs 1 --input-size 32 --batch 2"}


def prepare(session):
    session.get_fixture("require_hub_model")(inputs.RESNET18_REPOSITORY)
    directory, rows = session.directory, []
    for label in ("normal", "tumour"):
        inputs.write_tiles(directory / "tiles" / label, TILES_PER_CLASS, first_index=len(rows))
        rows += [(f"{label}/{i}.png", label, f"{label}-{i}") for i in range(TILES_PER_CLASS)]
    inputs.write_table(directory / "tiles.csv", ("path", "label", "case_id"), rows)
    (directory / "masks").mkdir()
    Image.fromarray(5 * np.tri(64, dtype=np.uint8)).save(directory / "masks/0.png")


BEFORE = {"v2.Compose": inputs.seed_torch}


def check(session):
    directory = session.directory
    for name in ("composed", "styled"):
        check_augmented_tiles(directory / name, directory / "tiles/tumour")
    session.run_python("""
assert images.shape == (8, 3, 64, 64) and 0 <= images.min() < images.max() <= 1
assert augmented_image.shape == image.shape and augmented_mask.shape == mask.shape
assert result["image"].shape == (64, 64, 3) and result["image"].dtype == np.float32
# One call may skip the view, because p is 0.8.
arrays = {"image": image.permute(1, 2, 0).numpy(), "mask": mask[0].numpy()}
for masks in (
    np.stack([transform(image, mask)[1][0] for _ in range(10)]),
    np.stack([pipeline(**arrays)["mask"] for _ in range(10)]),
):
    assert set(np.unique(masks)) == {0, 5} and (masks != arrays["mask"]).any()
""")
    check_study(directory / "tile-study", 2 * TILES_PER_CLASS, ("none", "stain", "default"))

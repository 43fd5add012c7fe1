from manual import inputs
from manual.results import check_augmented_tiles, read_bag_views


def prepare(session):
    session.get_fixture("require_hub_model")(inputs.RESNET18_REPOSITORY)
    inputs.write_tiles(session.directory / "tiles", 3)
    inputs.write_slide(session.directory / "slides/a.svs", tiles_per_side=1)


def check(session):
    check_augmented_tiles(session.directory / "preview", session.directory / "tiles")
    assert read_bag_views(session.directory / "bags/a.h5").shape == (6, 1, 512)

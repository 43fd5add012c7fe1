"""Composed views, and prediction averaged over views."""

import h5py
import numpy as np
import pytest
import torch
from program import Server, run_program
from slideaug import (
    Client,
    Error,
    average_predictions,
    compose_view,
    format_step,
    generate_views,
    read_views,
)

TILES = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), np.uint8)


def test_view_text_has_no_exponent():
    step = format_step("stain", p=1e-7, scale=(np.float32(0.5), 2), shift=[-1e20, 1e20])
    assert compose_view("rotation", step) == (
        f"rotation+stain@p=0.0000001@scale=0.5..2@shift=-1{'0' * 20}..1{'0' * 20}"
    )


@pytest.mark.parametrize(
    "build_view",
    [
        lambda: format_step("stain", scale=(1, 2, 3)),
        lambda: format_step("stain", scale="wide"),
        lambda: format_step("stain+blur", p=1),
        lambda: compose_view(["stain", "blur"]),
        compose_view,
    ],
)
def test_malformed_view_is_rejected(build_view):
    with pytest.raises((TypeError, ValueError), match="must be"):
        build_view()


def test_server_validates_steps_and_settings(client):
    with pytest.raises(Error, match="scale") as error_info:  # The error lists the valid settings.
        client.stylize_tiles(TILES[0], view=format_step("stain", unknown=1))
    assert error_info.value.code == "INVALID_ARGUMENT"


def test_embedding_has_one_row_per_repetition_and_obeys_ranges(encoder_directory):
    view = compose_view("rotation", format_step("stain", scale=(1.1, 1.2)))
    with Server(None, "--encoder", encoder_directory, "--precision", "fp32") as server:
        embedding = Client(server.address).embed_slide(TILES, views=f"3x{view}", seed=1)
    assert embedding.features.shape == (len(TILES), 3, 32)
    assert [info.text for info in embedding.views] == [view] * 3
    names = [name for info in embedding.views for name in info.parameter_names]
    scales = embedding.parameters[:, [name.startswith("stain.scale") for name in names]]
    assert 1.1 - 1e-6 <= scales.min() < 1.11
    assert 1.19 < scales.max() <= 1.2 + 1e-6


def test_stored_views_equal_those_of_extract(encoder_directory, tmp_path):
    from images import write_images

    write_images(tmp_path / "tiles/slide", 3, 32)
    flags = ("--encoder", encoder_directory, "--views", "2xcomposed,blur", "--out", tmp_path)
    run_program("extract", tmp_path / "tiles", *flags)
    with h5py.File(tmp_path / "slide.h5") as file:
        expected = [file["features"][()]]
        expected += [group["features"][()] for group in file["views"].values()]
    assert len({features.tobytes() for features in expected}) == 4
    actual = average_predictions(np.square, read_views(tmp_path / "slide.h5"))
    np.testing.assert_allclose(actual, np.square(expected).mean(0), rtol=1e-5)

    with h5py.File(tmp_path / "plain.h5", "w") as file:
        file["features"] = expected[0]
    with pytest.raises(ValueError, match=r"plain\.h5: the bag stores no views"):
        read_views(tmp_path / "plain.h5")


def test_generated_views_are_distinct_and_reproducible(client, models_directory):
    bag = torch.from_numpy(np.load(models_directory / "bag.npy")[:50]).float()
    expected = [bag, *(client.augment_bag(bag, seed=0, epoch=epoch) for epoch in range(3))]
    assert torch.pdist(torch.stack(expected).flatten(1)).min() > 0.1
    actual = average_predictions(torch.square, generate_views(bag, client, 3))
    torch.testing.assert_close(actual, torch.stack(expected).square().mean(0), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("views", [[], np.ones((5, 2, 8))])
def test_ambiguous_or_empty_views_are_rejected(views):
    with pytest.raises((TypeError, ValueError), match="bags must"):
        average_predictions(np.sum, views)

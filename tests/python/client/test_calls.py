"""The Python client matches the command line's results and preserves the input's format."""

import pickle
import shutil

import h5py
import numpy as np
import pytest
import slideaug
import torch
from PIL import Image
from program import Server, augment_rows, run_program

ROWS = 4 * np.random.default_rng(0).random((300, 24), np.float32)
TILES = np.random.default_rng(0).integers(0, 256, (3, 40, 50, 3), np.uint8)
STYLE_OPTIONS = {"styles": TILES[2], "content_size": 64, "seed": 1}


@pytest.mark.parametrize("row_count", [0, 1, 49, 30_000])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_bag_matches_command_line(client, server, row_count, dtype):
    rows = 4 * np.random.default_rng(row_count).random((row_count, 24)).astype(dtype)
    result = client.augment_bag(rows, seed=5, epoch=2, strength=0.2)
    flags = ("--server", server.address, "--seed", 5, "--epoch", 2, "--strength", 0.2)
    assert (result.dtype, result.shape) == (rows.dtype, rows.shape)
    np.testing.assert_allclose(result, augment_rows(rows, *flags), atol=2e-3)


@pytest.mark.parametrize(
    "convert_format",
    [
        np.asfortranarray,
        lambda rows: rows.astype(">f4"),
        lambda rows: rows[None],
        lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
        lambda rows: torch.tensor(rows, requires_grad=True),
        lambda rows: torch.tensor(rows.T.copy()).T[None],
    ],
)
def test_result_has_input_format_and_input_is_unmodified(client, convert_format):
    bag = convert_format(ROWS.copy())
    result = client.augment_bag(bag, seed=1)
    assert (type(result), result.dtype, result.shape) == (type(bag), bag.dtype, bag.shape)
    np.testing.assert_array_equal(
        np.reshape(result.tolist(), ROWS.shape), client.augment_bag(ROWS, seed=1)
    )
    np.testing.assert_array_equal(np.reshape(bag.tolist(), ROWS.shape), ROWS)


def test_tensor_keeps_dtype_and_device(client, device):
    bag = torch.tensor(ROWS).to(device, torch.bfloat16)
    result = client.augment_bag(bag, seed=1)
    assert (result.dtype, result.device) == (bag.dtype, bag.device)
    torch.testing.assert_close(result, client.augment_bag(bag.float(), seed=1).bfloat16())
    assert torch.equal(client.augment_bag(bag, strength=0), bag)
    assert client.augment_bag(bag[0]).shape == (24,)
    assert client.augment_bag(torch.empty(0)).shape == (0,)


@pytest.mark.parametrize("convert_format", [np.array, torch.tensor])
def test_out_receives_result_in_place(client, convert_format):
    bag = convert_format(ROWS)
    assert client.augment_bag(bag, seed=1, out=bag) is bag
    np.testing.assert_array_equal(bag, client.augment_bag(ROWS, seed=1))
    for invalid_output, expected_message in (
        (convert_format(ROWS.T.copy()).T, "out must be contiguous"),
        (convert_format(ROWS.astype("f8")), "out must have the bag's dtype and shape.*float64"),
        (bag[1:], r"out must have the bag's dtype and shape.*\(299, 24\)"),
    ):
        with pytest.raises(ValueError, match=expected_message):
            client.augment_bag(bag, out=invalid_output)


def test_generated_seed_is_reported_and_reproduces_result(client):
    result, accepted = client.augment_bag(ROWS), client.accepted
    assert not np.allclose(result, client.augment_bag(ROWS))
    unpickled_client = pickle.loads(pickle.dumps(client))
    np.testing.assert_array_equal(unpickled_client.augment_bag(ROWS, seed=accepted.seed), result)
    assert not np.allclose(result, client.augment_bag(ROWS, seed=accepted.seed, key="other"))
    assert accepted.model.digest == client.list_models()[0].digest


@pytest.mark.parametrize(
    ("bag", "options", "error_type", "expected_message"),
    [
        (ROWS.astype(int), {}, TypeError, "got int64"),
        (np.stack([ROWS, ROWS]), {}, ValueError, r"got \(2, 300, 24\)"),
        (np.tile(ROWS[:, :7], (3000, 1)), {}, slideaug.Error, "features per row; got 7"),
        (np.vstack([ROWS, ROWS * np.nan]), {}, slideaug.Error, "row 300 holds NaN"),
        (ROWS, {"model": "ünknown %41"}, slideaug.Error, "no model is named 'ünknown %41'"),
    ],
)
def test_invalid_bag_is_rejected_and_client_stays_usable(
    client, bag, options, error_type, expected_message
):
    with pytest.raises(error_type, match=expected_message):
        client.augment_bag(bag, **options)
    np.testing.assert_array_equal(client.augment_bag(ROWS, strength=0), ROWS)


def test_tiles_match_command_line_in_every_format(client, server, tmp_path):
    input_directory, output_directory = tmp_path / "input", tmp_path / "output"
    input_directory.mkdir()
    for index, tile in enumerate(TILES):
        Image.fromarray(tile).save(input_directory / f"{index}.png")
    style_path = input_directory / "2.png"
    flags = ("--server", server.address, "--style", style_path, "--content-size", 64, "--seed", 1)
    run_program("stylize", input_directory, "--out", output_directory, *flags)
    expected = np.stack([Image.open(output_directory / f"{index}.png") for index in range(3)])
    for convert_format in (
        np.copy,
        lambda tiles: tiles / 255,
        lambda tiles: torch.tensor(tiles).permute(0, 3, 1, 2),
        lambda tiles: torch.tensor(tiles).permute(0, 3, 1, 2) / 255,
    ):
        batch, expected_batch = convert_format(TILES), convert_format(expected)
        torch.testing.assert_close(client.stylize_tiles(batch, **STYLE_OPTIONS), expected_batch)
        single_result = client.stylize_tiles(batch[0], **STYLE_OPTIONS)
        torch.testing.assert_close(single_result, expected_batch[0])
    images = [Image.fromarray(TILES[0]), Image.fromarray(TILES[1]).convert("RGBA")]
    results = client.stylize_tiles(images, **{**STYLE_OPTIONS, "styles": style_path})
    assert [image.mode for image in results] == ["RGB", "RGB"]
    np.testing.assert_array_equal(np.stack(results), expected[:2])
    assert client.stylize_tiles(TILES[:0], **STYLE_OPTIONS).shape == (0, 40, 50, 3)


def test_transparency_is_composited_on_white(client):
    result = client.stylize_tiles(Image.new("RGBA", (9, 7)), view="original")
    assert np.asarray(result).min() == 255


def test_invalid_tiles_are_rejected(client):
    with pytest.raises(ValueError, match="before normalizing"):
        client.stylize_tiles((TILES / 255 - 0.5) / 0.2, view="blur")
    with pytest.raises(ValueError, match="RGB"):
        client.stylize_tiles(TILES[0, ..., 0], view="blur")
    with pytest.raises(slideaug.Error, match="tile 1: ") as error_info:
        client.stylize_tiles([TILES[0], b"not an image"], view="blur")
    assert (error_info.value.code, error_info.value.retry_in) == ("INVALID_ARGUMENT", None)


def test_embed_slide_matches_extract_command(
    data_directory, encoder_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLIDEAUG_TOKEN", "0123456789abcdef")
    slide_path = shutil.copy(next(data_directory.glob("slides/CMU-1*.svs")), tmp_path / "a.svs")
    encoder_flags = ("--encoder", encoder_directory)
    flags = (*encoder_flags, "--views", "hed", "--out", tmp_path, "--seed", 3)
    run_program("extract", slide_path, *flags)
    with Server(None, *encoder_flags, "--data-root", tmp_path) as server:
        client = slideaug.Client(server.address)
        embedding = client.embed_slide("a.svs", views=["original", "hed"], seed=3)
        sampled_embedding = client.embed_slide("a.svs", sample=5)
        assert client.embed_slide(TILES).features.shape == (3, 32)
        with pytest.raises(slideaug.Error, match="outside"):
            client.embed_slide("../a.svs")
    with h5py.File(tmp_path / "a.h5") as bag:
        np.testing.assert_array_equal(embedding.coords, bag["coords"])
        expected = np.stack([bag["features"], bag["views/hed/features"]], axis=1)
        np.testing.assert_allclose(embedding.features, expected, atol=1e-4)
        np.testing.assert_array_equal(embedding.parameters, bag["views/hed/parameters"])
    all_coords = embedding.coords.tolist()
    sampled_indices = [all_coords.index(coords) for coords in sampled_embedding.coords.tolist()]
    assert len(sampled_indices) == 5
    np.testing.assert_allclose(
        sampled_embedding.features, embedding.features[sampled_indices, 0], atol=1e-4
    )

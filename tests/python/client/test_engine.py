"""slideaug.Engine accepts the inputs of a Client, and gives the results of the server."""

import shutil
import threading

import numpy as np
import pytest
import slideaug
import torch
from engine_inputs import ROWS, TILES, call_every_method, create_items
from program import Server
from slideaug._output_pool import OutputPool


def test_results_equal_the_servers(engine, remote, device):
    actual, expected = call_every_method(engine, device), call_every_method(remote, device)
    assert engine.accepted == remote.accepted
    # The site model and the views are exact. Other results depend on the batch through rounding.
    for index, tolerance in enumerate((0, 1e-2, 0, 0, 1, 1e-2)):
        torch.testing.assert_close(actual[index], expected[index], rtol=0, atol=tolerance)
    assert engine.list_models() == remote.list_models()
    torch.testing.assert_close(
        slideaug.Whitening.fetch(engine, "site").state_dict(),
        slideaug.Whitening.fetch(remote, "site").state_dict(),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_strided_tensors_with_gradients_equal_the_servers(engine, remote, device, dtype):
    bag = torch.tensor(ROWS.T.copy(), dtype=dtype, device=device, requires_grad=True).T[::3]
    tiles = torch.tensor(TILES / 255, dtype=dtype, device=device, requires_grad=True)
    options = {"view": "hed", "seed": 2, "key": "a"}
    for call in (
        lambda backend: backend.augment_bag(bag, "site", seed=2),
        lambda backend: backend.stylize_tiles(tiles.permute(0, 3, 2, 1), **options),
        lambda backend: backend.stylize_tiles(tiles.permute(0, 3, 1, 2), **options),
    ):
        result = call(engine)
        assert not result.requires_grad and not result.is_inference()
        torch.testing.assert_close(result, call(remote), rtol=0, atol=0)


def test_result_is_independent_of_thread_count(all_models_directory):
    engines = [slideaug.Engine(all_models_directory, "cpu", threads=count) for count in (1, 3)]
    rng = np.random.default_rng(0)
    for row_count in (1, 2, 17, 721, *rng.integers(1, 9000, 4)):
        bag = ROWS[rng.choice(len(ROWS), row_count)]
        bag.flags.writeable = False
        np.testing.assert_array_equal(*(each.augment_bag(bag, "site", seed=1) for each in engines))


@pytest.mark.parametrize("convert_format", [np.asarray, torch.from_numpy])
def test_permuted_tiles_keep_their_strides(cpu_engine, convert_format):
    options = {"view": "composed", "seed": 1}
    expected = cpu_engine.stylize_tiles(TILES, **options).transpose(0, 3, 1, 2)
    for index in (0, slice(None)):
        tiles = convert_format(TILES.transpose(0, 3, 1, 2)[index])
        result = np.asarray(cpu_engine.stylize_tiles(tiles, **options))
        np.testing.assert_array_equal(result, expected[index])
        assert result.strides == expected[index].strides


def test_dlpack_input_is_accepted(cpu_engine):
    class ForeignArray:
        __dlpack__, __dlpack_device__ = ROWS.__dlpack__, ROWS.__dlpack_device__

    expected = cpu_engine.augment_bag(ROWS, "site", seed=1)
    np.testing.assert_array_equal(cpu_engine.augment_bag(ForeignArray(), "site", seed=1), expected)


def test_slide_equals_the_servers(data_directory, encoder_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("SLIDEAUG_TOKEN", "0123456789abcdef")
    shutil.copy(next(data_directory.glob("slides/CMU-1*.svs")), tmp_path / "a.svs")
    engine = slideaug.Engine(encoders=[encoder_directory], data_root=tmp_path)
    with Server(None, "--encoder", encoder_directory, "--data-root", tmp_path) as server:
        actual, expected = (
            backend.embed_slide("a.svs", views=["original", "hed"], sample=20, seed=3)
            for backend in (engine, slideaug.Client(server.address))
        )
    np.testing.assert_array_equal(actual.coords, expected.coords)
    np.testing.assert_array_equal(actual.parameters, expected.parameters)
    np.testing.assert_allclose(actual.features, expected.features, atol=1e-2)
    with pytest.raises(slideaug.Error, match="outside"):
        engine.embed_slide("../a.svs")


def test_bundled_style_model_is_available(device):
    engine = slideaug.Engine(device=device)
    result = engine.stylize_tiles(TILES[0], content_size=64, seed=1)
    assert engine.accepted.model.name == "strap"
    assert result.shape == TILES[0].shape and (result != TILES[0]).mean() > 0.5
    assert [(model.name, model.styles > 0) for model in engine.list_models()] == [("strap", True)]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"models_directory": "missing"}, "missing"),
        ({"styles": "missing"}, "missing"),
        ({"device": "tpu"}, "device must be"),
        ({"precision": "fp4"}, "precision must be"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_invalid_option_is_rejected_at_construction(options, expected_message):
    with pytest.raises((slideaug.Error, ValueError), match=expected_message):
        slideaug.Engine(**options)


@pytest.mark.parametrize("options", [{}, {"mask": 1}, {"lengths": 2}])
def test_prefetcher_equals_the_servers_and_starts_no_thread(engine, remote, device, options):
    options = {"seed": 1, "model": "site", "skip_distribution_check": True, **options}
    expected = list(slideaug.Prefetcher(create_items(device), remote, **options))
    threads, actual = set(threading.enumerate()), []
    for item in slideaug.Prefetcher(iter(create_items(device)), engine, **options):
        assert set(threading.enumerate()) <= threads
        actual.append(item)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    moved = list(slideaug.Prefetcher(create_items("cpu"), engine, output_device=device, **options))
    torch.testing.assert_close([item[0] for item in moved], [item[0] for item in expected])
    unmoved = list(slideaug.Prefetcher(create_items("cpu"), engine, **options))
    torch.testing.assert_close([item[0] for item in unmoved], [item[0].cpu() for item in expected])


def test_error_in_last_item_ends_the_pass(engine, device):
    bags = [torch.from_numpy(rows).to(device) for rows in (ROWS, np.vstack([ROWS, ROWS * np.nan]))]
    with pytest.raises(slideaug.Error, match="row 700 holds NaN"):
        list(slideaug.Prefetcher(bags, engine, model="site"))


def test_output_memory_is_reused_only_after_its_last_reference():
    pool, shape, dtype = OutputPool(), (1024, 512), np.dtype("f4")
    result = pool.allocate_array(shape, dtype)
    address, tensor = result.ctypes.data, torch.from_numpy(result[3:].view(np.int16))
    del result
    other_result = pool.allocate_array(shape, dtype)
    assert other_result.ctypes.data != address
    del tensor
    assert pool.allocate_array(shape, dtype).ctypes.data == address

"""The asynchronous calls of slideaug.Engine, on a GPU and on an emulated one."""

import copy
import gc
from unittest.mock import Mock

import numpy as np
import pytest
import slideaug
import torch
from engine_inputs import ROWS, TILES, call_every_method, create_items


@pytest.fixture
def gpu_engine(engine, device):
    if device == "cpu":
        pytest.skip("requires a GPU")
    return engine


@pytest.fixture
def emulated_engine(all_models_directory, encoder_directory, monkeypatch):
    """Treats host tensors as GPU tensors, which a CPU processes with the code for a GPU."""
    engine = slideaug.Engine(all_models_directory, "cpu", encoders=encoder_directory)
    native_engine = engine._get_engine("cpu")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    for name in ("Event", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0, raising=False)
    vars(engine).update(_gpu_index=0, _follows_tensors=True)
    engine._engines["cuda:0"] = native_engine
    return engine


def test_device_path_equals_host_path(all_models_directory, encoder_directory, request):
    def call_wrappers(engine):
        options = {"seed": 1, "model": "site", "skip_distribution_check": True}
        return [
            list(slideaug.Prefetcher(iter(create_items("cpu")), engine, **options, **padding))
            for padding in ({}, {"mask": 1}, {"lengths": 2})
        ] + [list(slideaug.generate_views(torch.from_numpy(ROWS), engine, 2, model="site"))]

    host_engine = slideaug.Engine(all_models_directory, "cpu", encoders=encoder_directory)
    expected, expected_items = call_every_method(host_engine), call_wrappers(host_engine)
    engine = request.getfixturevalue("emulated_engine")
    actual = call_every_method(engine)
    for index, tolerance in enumerate((1e-5, 1e-2, 1, 1.01 / 255, 1, 1e-2)):
        torch.testing.assert_close(actual[index], expected[index], rtol=0, atol=tolerance)
    torch.testing.assert_close(call_wrappers(engine), expected_items)


def test_deferred_error_is_raised_later_or_logged(emulated_engine, caplog):
    invalid_bag = torch.from_numpy(ROWS) * np.nan
    emulated_engine.augment_bag(invalid_bag, "site", key="slide-7", epoch=3)
    with pytest.raises(slideaug.Error, match=r"key 'slide-7' and epoch 3.*row 0 holds NaN"):
        emulated_engine.augment_bag(ROWS, "site")
    emulated_engine.stylize_tiles(torch.full((3, 8, 8), 2.0), view="stain")
    with pytest.raises(slideaug.Error, match="earlier call for tiles"):
        emulated_engine.synchronize()
    with pytest.raises(slideaug.Error, match="earlier call for a bag"):
        list(slideaug.Prefetcher([invalid_bag], emulated_engine, model="site"))

    engine = copy.copy(emulated_engine)
    engine._engines["cuda:0"] = emulated_engine._get_engine("cpu")
    engine.augment_bag(invalid_bag, "site")
    del engine
    assert "row 0 holds NaN" in caplog.text


def test_gpu_call_is_ordered_on_current_stream_and_does_not_wait(gpu_engine):
    bag, tiles = torch.from_numpy(ROWS).cuda(), torch.from_numpy(TILES).cuda()

    def call(bag, tiles):
        return [
            gpu_engine.augment_bag(bag, "site", seed=1, key="a"),
            gpu_engine.stylize_tiles(tiles, view="composed", seed=1, key="a"),
        ]

    expected = call(bag, tiles)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for cycle_count in (1, 1 << 30):  # The first round fills the stream's memory cache.
            stream.synchronize()
            inputs = torch.zeros_like(bag), torch.zeros_like(tiles)
            torch.cuda._sleep(cycle_count)
            (sleep_end := torch.cuda.Event()).record()
            actual = call(inputs[0].copy_(bag), inputs[1].copy_(tiles))
        assert not sleep_end.query()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_gpu_error_is_reported_once_and_names_its_call(gpu_engine, all_models_directory, caplog):
    bag = torch.from_numpy(ROWS).cuda()
    for report in (gpu_engine.synchronize, lambda: gpu_engine.augment_bag(bag, "site")):
        gpu_engine.augment_bag(bag * np.nan, "site", key="slide-7", epoch=3)
        torch.cuda.synchronize()
        with pytest.raises(slideaug.Error, match=r"key 'slide-7' and epoch 3.*row 0 holds NaN"):
            report()
        gpu_engine.synchronize()
    slideaug.Engine(all_models_directory, "cuda").augment_bag(bag * np.nan, "site")
    gc.collect()
    assert "row 0 holds NaN" in caplog.text

"""slideaug.Engine shares a process with PyTorch, and neither affects the other."""

import json
import os
import shutil
import sys
from contextlib import ExitStack, contextmanager

import pytest
import slideaug
import torch
from engine_inputs import STYLE_OPTIONS, TILES, call_every_method
from program import run_program, run_tool
from slideaug._extension import find_extension
from torch.utils._python_dispatch import TorchDispatchMode


class RejectingMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        raise AssertionError(f"the caller's dispatch mode received {function}")


@contextmanager
def use_unusual_settings(device):
    with ExitStack() as stack:
        for getter, setter, value in (
            (torch.get_default_dtype, torch.set_default_dtype, torch.float64),
            (torch.get_num_threads, torch.set_num_threads, 3),
            (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
        ):
            stack.callback(setter, getter())
            setter(value)
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=True))
        stack.enter_context(torch.autocast(device))
        stack.enter_context(torch.device("meta"))
        yield


def describe_settings(device):
    return (
        torch.get_num_threads(),
        torch.__config__.parallel_info(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device),
        torch.get_float32_matmul_precision(),
        torch.backends.cudnn.allow_tf32,
        torch.get_rng_state().numpy().tobytes(),
        device == "cuda" and (torch.cuda.current_stream(), torch.cuda.get_rng_state().tolist()),
    )


def test_settings_and_engine_are_independent(all_models_directory, encoder_directory, device):
    def create_engine():
        options = {"encoders": encoder_directory, "precision": "fp32", "threads": 2}
        return slideaug.Engine(all_models_directory, device, **options)

    settings = describe_settings(device)
    engine = create_engine()
    expected = call_every_method(engine, device)
    assert describe_settings(device) == settings
    with use_unusual_settings(device):
        settings = describe_settings(device)
        actual = call_every_method(create_engine(), device)
        assert describe_settings(device) == settings
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    with RejectingMode():
        engine.stylize_tiles(TILES, **STYLE_OPTIONS)


def test_loading_changes_no_openmp_setting_and_import_loads_no_libtorch():
    script = """
import ctypes, pathlib, slideaug
assert "libtorch" not in pathlib.Path("/proc/self/maps").read_text()
import torch
openmp = ctypes.CDLL(torch._C.__file__)
def describe(): return torch.get_num_threads(), openmp.omp_get_dynamic()
expected = describe()
slideaug.Engine(device="cpu")
assert describe() == expected, describe()
"""
    run_tool(sys.executable, "-c", script)


def test_extension_exports_one_symbol_and_links_no_grpc():
    if not shutil.which("nm"):
        pytest.skip("requires nm")
    symbols = run_tool("nm", "--dynamic", "--defined-only", "--just-symbols", find_extension())
    assert symbols.split() == ["PyInit_slideaug_native"]
    assert "grpc" not in run_tool("objdump", "--private-headers", find_extension())


def test_other_pytorch_version_is_rejected_before_loading(tmp_path):
    (tmp_path / "slideaug_native.abi3.so").touch()
    versions = {"slideaug": run_program("--version").strip(), "torch": "1.2.3"}
    (tmp_path / "slideaug_native.json").write_text(json.dumps(versions))
    script = "import slideaug\ntry: slideaug.Engine()\nexcept ImportError as error: print(error)"
    search_path = os.pathsep.join([str(tmp_path), *sys.path])
    output = run_tool(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": search_path})
    assert f"requires torch 1.2.3; got {torch.__version__.partition('+')[0]}" in output

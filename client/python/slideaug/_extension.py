"""Finds and loads slideaug_native, the extension that is installed with the slideaug program."""

import ctypes
import importlib.metadata
import importlib.util
import os
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from slideaug_launcher import (
    EXTENSION_NAME,
    find_compatible_torch,
    find_wheel_prefix,
    read_build_versions,
    select_cuda_proxy,
)

FALLBACK = "or call a server with slideaug.Client"

extension: Any = None
extension_lock = threading.Lock()


def find_extension() -> Path:
    """Searches Python's path, the engine wheel, Python's prefix, and the program on PATH."""
    if (spec := importlib.util.find_spec(EXTENSION_NAME)) and spec.origin:
        return Path(spec.origin)
    prefixes = [find_wheel_prefix(), Path(sys.prefix)]
    if program := shutil.which("slideaug"):
        prefixes.append(Path(program).resolve().parents[1])
    for prefix in filter(None, prefixes):
        if (path := prefix / f"lib/slideaug/{EXTENSION_NAME}.abi3.so").exists():
            return path
    raise ImportError(
        "slideaug.Engine requires the slideaug-engine wheel, which is not installed; run `make "
        f"wheel` and `pip install dist/*.whl` in a clone of slideaug, {FALLBACK}"
    )


def check_client_version(library_directory: Path) -> None:
    expected = read_build_versions(library_directory)["slideaug"]
    with suppress(importlib.metadata.PackageNotFoundError):
        if (actual := importlib.metadata.version("slideaug")) != expected:
            raise ImportError(
                f"the engine in {library_directory} requires slideaug {expected}; got {actual}; "
                f"install both from one release, {FALLBACK}"
            )


def import_extension(path: Path) -> Any:
    check_client_version(path.parent)
    cuda_proxy_path = select_cuda_proxy(path.parent, find_compatible_torch(path.parent))
    # The extension then uses the LibTorch and OpenMP that are loaded, instead of a second copy.
    importlib.import_module("torch")
    spec = importlib.util.spec_from_file_location(EXTENSION_NAME, path)
    assert spec and spec.loader
    try:
        if cuda_proxy_path.exists():
            ctypes.CDLL(str(cuda_proxy_path))
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (ImportError, OSError) as error:
        raise ImportError(
            f"cannot load {path}: {error}; install the wheels of `make wheel`, which include their "
            f"libraries (see docs/installing.md), {FALLBACK}"
        ) from error
    return module


def load_extension() -> Any:
    global extension
    if extension is None:
        with extension_lock:
            if extension is None:
                extension = import_extension(find_extension())
    return extension


def get_bundled_directory() -> Path:
    return Path(load_extension().__file__).resolve().parents[2] / "share/slideaug"


def reset_lock() -> None:
    global extension_lock
    extension_lock = threading.Lock()


os.register_at_fork(after_in_child=reset_lock)

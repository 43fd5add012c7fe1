"""Connects the binaries of the slideaug-engine wheel to the PyTorch of this Python environment.

This module is outside the slideaug package so that a command starts without importing NumPy.
"""

import importlib.util
import json
import os
import re
import runpy
import signal
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

EXTENSION_NAME = "slideaug_native"
CUDA_MAJOR_VERSION = "13"


class TorchInstallation(NamedTuple):
    directory: Path
    cuda_version: str | None


def find_package_directory(name: str) -> Path | None:
    """Does not import the package."""
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def find_wheel_prefix() -> Path | None:
    return find_package_directory("slideaug_engine")


def read_build_versions(library_directory: Path) -> dict[str, str]:
    """Returns the versions of slideaug and torch that the binaries were built from."""
    return dict(json.loads((library_directory / f"{EXTENSION_NAME}.json").read_text()))


def find_compatible_torch(library_directory: Path) -> TorchInstallation:
    """Raises ImportError unless PyTorch has the minor release that the binaries were built for.

    LibTorch has no stable ABI, so another one could corrupt memory instead of failing. Patch
    releases share their ABI; pre-releases do not.
    """
    expected_version = read_build_versions(library_directory)["torch"]
    expected_release = expected_version.rpartition(".")[0]
    actual_version, remedy = "none", f"run `pip install 'torch=={expected_release}.*'`"
    if directory := find_package_directory("torch"):
        attributes = runpy.run_path(str(directory / "version.py"))
        actual_version = attributes["__version__"].partition("+")[0]
        if match := re.fullmatch(r"(\d+)\.(\d+)\.\d+(\.post\d+)?", actual_version):
            if f"{match[1]}.{match[2]}" == expected_release:
                return TorchInstallation(directory, attributes["cuda"])
            if (int(match[1]), int(match[2])) >= (2, 11):
                remedy += f", or install the wheels that `make wheel TORCH={actual_version}` builds"
    raise ImportError(
        f"the engine in {library_directory} requires torch {expected_version}; got "
        f"{actual_version}; {remedy}"
    )


def select_cuda_proxy(library_directory: Path, torch: TorchInstallation) -> Path:
    """Returns the variant of the library that deploy/wheel/relocate.py substitutes for CUDA's.

    The file exists only in a relocated CUDA build.
    """
    has_cuda = (torch.cuda_version or "").partition(".")[0] == CUDA_MAJOR_VERSION
    return library_directory / ("cuda" if has_cuda else "no_cuda") / "libslideaug_cuda.so"


def list_library_directories(library_directory: Path) -> list[Path]:
    torch = find_compatible_torch(library_directory)
    package_directories = [torch.directory.parent, *map(Path, filter(None, sys.path))]
    return [
        select_cuda_proxy(library_directory, torch).parent,
        # A conda package of PyTorch has only links here.
        (torch.directory / "lib/libtorch_cpu.so").resolve().parent,
        # As in PyTorch itself, NVIDIA's wheels may be in any directory of sys.path.
        *(path for root in package_directories for path in sorted(root.glob("nvidia/*/lib"))),
    ]


def execute_program(name: str, needs_torch: bool) -> NoReturn:
    """Replaces this process, so that signals and the exit status need no forwarding."""
    if not (prefix := find_wheel_prefix()):
        sys.exit(f"{name}: the package slideaug_engine is missing; reinstall slideaug-engine")
    environment = dict(os.environ)
    if needs_torch:
        try:
            directories = list(map(str, list_library_directories(prefix / "lib/slideaug")))
        except ImportError as error:
            sys.exit(f"{name}: {error}")
        directories += filter(None, [environment.get("LD_LIBRARY_PATH")])
        environment["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys(directories))
    # Python ignores these signals, and exec would keep them ignored.
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signal_number, signal.SIG_DFL)
    os.execve(prefix / "bin" / name, [name, *sys.argv[1:]], environment)


def execute_slideaug() -> NoReturn:
    prints_help = len(sys.argv) == 1 or sys.argv[-1] in ("-h", "--help", "--version")
    execute_program("slideaug", needs_torch=not prints_help)


def execute_trainer() -> NoReturn:
    execute_program("slideaug-trainer", needs_torch=True)

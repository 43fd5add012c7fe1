"""Writes the client wheel, and packs the binaries of a build as the engine wheel."""

import argparse
import importlib.metadata
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from deploy.wheel.licenses import copy_conda_licenses
from deploy.wheel.relocate import (
    add_environment_argument,
    list_binaries,
    read_symbols,
    relocate_prefix,
    run_tool,
)

REPOSITORY_ROOT = Path(__file__).parents[2]
PACKAGE_NAME = "slideaug_engine"

# A lower bound on torch would make pip replace the user's PyTorch. Without one, pip installs the
# right release in a new environment, and slideaug_launcher.py refuses an older one.
METADATA = """\
Metadata-Version: 2.4
Name: slideaug-engine
Version: {wheel_version}
Summary: The programs, server and in-process engine of slideaug, for PyTorch {torch_release}
License-Expression: Apache-2.0 AND LGPL-2.1-only AND LicenseRef-Third-Party
Requires-Python: {python_specifier}
Requires-Dist: slideaug=={version}
Requires-Dist: nanobind-backend>=1.0,<2
Requires-Dist: torch<{next_torch_release}
"""
WHEEL = """\
Wheel-Version: 1.0
Generator: slideaug
Root-Is-Purelib: false
Tag: cp310-abi3-manylinux_2_{glibc_minor}_x86_64
"""
ENTRY_POINTS = """\
[console_scripts]
slideaug = slideaug_launcher:execute_slideaug
slideaug-trainer = slideaug_launcher:execute_trainer
"""


def find_required_glibc_minor(prefix: Path) -> int:
    symbols = read_symbols("--undefined-only", *list_binaries(prefix))
    return max(map(int, re.findall(r"@GLIBC_2\.(\d+)", " ".join(symbols))))


def find_distribution(name: str, environments: list[Path]) -> importlib.metadata.Distribution:
    """An environment is either a conda prefix or the directory of a Python package."""
    search_path = [
        str(directory)
        for environment in environments
        for directory in (environment.parent, *environment.glob("lib/python3.*/site-packages"))
    ]
    return next(iter(importlib.metadata.distributions(name=name, path=search_path)))


def copy_python_licenses(distribution: importlib.metadata.Distribution, directory: Path) -> None:
    (directory / distribution.name).mkdir()
    pattern = f"{distribution.name}-*.dist-info/**/LICENSE"
    # The shortest path is the project's own licence; the others belong to its dependencies.
    path = min(Path(str(distribution.locate_file(""))).glob(pattern), key=lambda p: len(p.parts))
    shutil.copy(path, directory / distribution.name)


def write_metadata(root: Path, license_directory: Path, python_specifier: str) -> None:
    prefix = root / PACKAGE_NAME
    versions = json.loads((prefix / "lib/slideaug/slideaug_native.json").read_text())
    major, minor, _ = map(int, versions["torch"].split("."))
    wheel_version = f"{versions['slideaug']}+torch{major}.{minor}"
    directory = root / f"{PACKAGE_NAME}-{wheel_version}.dist-info"
    directory.mkdir()
    license_directory = license_directory.rename(directory / "licenses")
    metadata = METADATA.format(
        version=versions["slideaug"],
        wheel_version=wheel_version,
        torch_release=f"{major}.{minor}",
        next_torch_release=f"{major}.{minor + 1}",
        python_specifier=python_specifier,
    )
    for path in filter(Path.is_file, sorted(license_directory.rglob("*"))):
        metadata += f"License-File: {path.relative_to(license_directory)}\n"
    (directory / "METADATA").write_text(metadata)
    (directory / "WHEEL").write_text(WHEEL.format(glibc_minor=find_required_glibc_minor(prefix)))
    (directory / "entry_points.txt").write_text(ENTRY_POINTS)


def stage_engine_wheel(build_directory: Path, environments: list[Path], root: Path) -> None:
    prefix = root / PACKAGE_NAME
    run_tool("cmake", "--install", build_directory, "--prefix", prefix, "--component", "programs")
    (prefix / "__init__.py").touch()
    libraries = relocate_prefix(prefix, environments)

    license_directory = prefix / "share/slideaug/licenses"
    copy_conda_licenses(libraries, environments, license_directory)
    torch = find_distribution("torch", environments)
    for distribution in (torch, find_distribution("nanobind", environments)):
        copy_python_licenses(distribution, license_directory)
    shutil.copy(REPOSITORY_ROOT / "LICENSE", license_directory)
    shutil.copy(REPOSITORY_ROOT / "models/README.md", license_directory / "MODELS.md")
    write_metadata(root, license_directory, torch.metadata["Requires-Python"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build_directory", type=Path)
    parser.add_argument("output_directory", type=Path, help="its earlier wheels are removed")
    add_environment_argument(parser)
    arguments = parser.parse_args()

    output_directory = arguments.output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    # `pip install dist/*.whl` fails if there are two engine wheels.
    for path in output_directory.glob("slideaug[-_]*.whl"):
        path.unlink()
    pip_flags = ("--no-deps", "--wheel-dir", output_directory)
    run_tool(sys.executable, "-m", "pip", "wheel", *pip_flags, REPOSITORY_ROOT / "client/python")
    with tempfile.TemporaryDirectory() as root:
        stage_engine_wheel(arguments.build_directory, arguments.environments, Path(root))
        run_tool(sys.executable, "-m", "wheel", "pack", "--dest-dir", output_directory, root)
    for path in sorted(output_directory.glob("slideaug*.whl")):
        print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()

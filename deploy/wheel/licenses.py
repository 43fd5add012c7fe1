"""Collects the licences of the third-party code in the engine wheel."""

import json
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

# Conda packages that are compiled into the binaries, so that no shared library identifies them.
HEADER_PACKAGES = (
    "cli11",
    "highfive",
    "indicators",
    "inja",
    "libboost-headers",
    "nlohmann_json",
    "xxhash",
)
INDEX_HEADER = """\
The engine includes these conda-forge packages. Each directory here holds the licence of one of
them, of nanobind, of PyTorch (whose headers are compiled in) or of OpenSlide's openslide-bin.
The recipes at https://github.com/conda-forge/feedstocks locate their sources. The shared libraries
are in slideaug_engine/lib/slideaug under renamed sonames, and can be replaced there.

"""


def copy_conda_licenses(
    libraries: Iterable[Path], environments: Sequence[Path], output_directory: Path
) -> None:
    """Copies the licences of the packages that own `libraries`, and of HEADER_PACKAGES."""
    library_paths = {path.resolve() for path in libraries}
    index_lines = {}
    for environment in map(Path.resolve, environments):
        for record_path in environment.glob("conda-meta/*.json"):
            record = json.loads(record_path.read_text())
            name, files = record["name"], [environment / file for file in record["files"]]
            if name not in HEADER_PACKAGES and library_paths.isdisjoint(files):
                continue
            index_lines[name] = f"{name} {record['version']}: {record['license']}\n"
            license_paths = [
                *Path(record["extracted_package_dir"]).glob("info/licenses/**/*"),
                *(file for file in files if file.is_relative_to(environment / "share/licenses")),
            ]
            if not license_paths:
                raise FileNotFoundError(
                    f"conda's package cache has no licence of {name}; if the cache was cleaned, "
                    f"delete {environment} so that make creates it again"
                )
            for index, path in enumerate(filter(Path.is_file, sorted(license_paths))):
                (output_directory / name).mkdir(exist_ok=True)
                shutil.copyfile(path, output_directory / name / f"{index + 1}-{path.name}")
    index_text = INDEX_HEADER + "".join(sorted(index_lines.values()))
    (output_directory / "THIRD_PARTY.txt").write_text(index_text)

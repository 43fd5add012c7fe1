"""Enforces the include rules of docs/architecture.md."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]

CORE_LAYERS = [
    "core/base",
    "core/api",
    "core/io",
    "core/transforms",
    "core/runtime",
    "core/ops",
    "core/models",
    "core/training",
    "core/engine",
]
TRAINER_LAYERS = [
    f"client/trainer/{name}"
    for name in ("tables", "stats", "cohort", "report", "experiment", "mil", "tiles")
]
CLIENT_LAYERS = ["core/base", "core/api", "proto", "client/cpp", "client/command_line"]
TRAINER_DEPENDENCIES = {*CORE_LAYERS, *CLIENT_LAYERS} - {"core/engine"}


def allow_earlier_layers(layers, dependencies=()):
    return {layer: {*dependencies, *layers[: index + 1]} for index, layer in enumerate(layers)}


# For each directory, the directories that it may include.
ALLOWED_INCLUDES = {
    **allow_earlier_layers(CORE_LAYERS),
    **allow_earlier_layers(CLIENT_LAYERS),
    **allow_earlier_layers([*TRAINER_LAYERS, "client/trainer"], TRAINER_DEPENDENCIES),
    "core/engine": set(CORE_LAYERS) - {"core/training"},
    "server": {"core/base", "core/api", "core/engine", "proto", "server"},
    "cli": {*CORE_LAYERS, *CLIENT_LAYERS, "server", "cli"},
    "bindings/python": {
        "core/base",
        "core/api",
        "core/io",
        "core/transforms",
        "core/engine",
        "proto",
        "bindings/python",
    },
    "bench": {"core/base", "core/api", "proto", "bench"},
    "examples": {"client/cpp"},
}

# For each library, the path prefixes that must not include its headers.
FORBIDDEN_LIBRARY_USERS = {
    r"ATen|c10|torch": (*CORE_LAYERS[:4], "core/engine", *CLIENT_LAYERS, "server"),
    r"grpc|grpcpp": ("core", "bindings"),
    r"slideaug/v1": ("core",),
    r"opencv2": ("core/base", "core/api", "core/engine", "proto", "server", "client", "cli"),
}
TOP_LEVEL_DIRECTORIES = {directory.partition("/")[0] for directory in ALLOWED_INCLUDES} | {"tests"}


def find_layer(path):
    layers = [layer for layer in ALLOWED_INCLUDES if path.startswith(f"{layer}/")]
    return max(layers, key=len, default=None)


def is_project_path(path):
    return path.partition("/")[0] in TOP_LEVEL_DIRECTORIES


def is_violation(path, included_path):
    if is_project_path(included_path):
        return find_layer(included_path) not in ALLOWED_INCLUDES[find_layer(path)]
    return any(
        re.match(f"({library})/", included_path) and path.startswith(prefixes)
        for library, prefixes in FORBIDDEN_LIBRARY_USERS.items()
    )


def sort_top_level_directories(includes):
    """Raises graphlib.CycleError if the directories include each other."""
    dependencies = defaultdict(set)
    for path, included_path in includes:
        directory, included_directory = path.partition("/")[0], included_path.partition("/")[0]
        if is_project_path(included_path) and directory != included_directory:
            dependencies[directory].add(included_directory)
    return list(graphlib.TopologicalSorter(dependencies).static_order())


@pytest.fixture(scope="module")
def includes():
    """Every (source path, included path) pair in the repository."""
    return [
        (str(path.relative_to(REPOSITORY_ROOT)), included_path)
        for directory in sorted(TOP_LEVEL_DIRECTORIES)
        for path in (REPOSITORY_ROOT / directory).rglob("*")
        if path.suffix in (".h", ".cc", ".cu")
        for included_path in re.findall(r'^#include ["<](.+)[">]', path.read_text(), re.MULTILINE)
    ]


def test_sources_include_only_allowed_layers(includes):
    product_includes = [pair for pair in includes if not pair[0].startswith("tests/")]
    assert {find_layer(path) for path, _ in product_includes} == set(ALLOWED_INCLUDES)
    assert [pair for pair in product_includes if is_violation(*pair)] == []


def test_top_level_directories_have_no_cycle(includes):
    assert sort_top_level_directories(includes)[:2] == ["core", "proto"]


def test_cycle_is_detected(includes):
    with pytest.raises(graphlib.CycleError):
        sort_top_level_directories([*includes, ("client/trainer/main.cc", "cli/flags.h")])


@pytest.mark.parametrize(
    ("path", "included_path"),
    [
        ("core/runtime/x.cc", "core/ops/layers.h"),
        ("core/ops/x.cc", "core/models/style/bank.h"),
        ("core/models/x.cc", "core/training/optimizer.h"),
        ("core/engine/x.cc", "core/training/optimizer.h"),
        ("core/engine/x.cc", "proto/convert.h"),
        ("core/io/bags/x.cc", "ATen/ATen.h"),
        ("core/io/bags/x.cc", "core/unlisted/x.h"),
        ("proto/x.cc", "core/io/images/codec.h"),
        ("client/cpp/x.cc", "core/io/images/codec.h"),
        ("client/trainer/mil/x.cc", "core/engine/engine.h"),
        ("client/trainer/main.cc", "cli/flags.h"),
        ("client/trainer/stats/x.cc", "client/trainer/report/report.h"),
        ("server/x.cc", "client/cpp/client.h"),
        ("bindings/python/x.cc", "grpcpp/grpcpp.h"),
        ("cli/x.cc", "tests/support/fixtures.h"),
    ],
)
def test_violation_is_detected(path, included_path):
    assert is_violation(path, included_path)

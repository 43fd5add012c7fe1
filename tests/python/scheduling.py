"""A pytest plugin that divides the cores and the tests among xdist workers.

pyproject.toml loads it with `-p`, before NumPy and PyTorch read the OpenMP variables.
"""

import os

import pytest

# Slowest first, so that no worker starts a slow module while the others are finishing.
SLOW_MODULES = (
    "test_wheels",
    "test_pages",
    "test_load",
    "test_faults",
    "test_tile_trainer",
    "test_demo",
    "test_lung",
    "test_encoders",
    "test_bag_files",
    "test_view_denoisers",
    "test_slides",
    "test_stylize",
    "test_mil",
    "test_views",
    "test_student",
    "test_install",
    "test_format_v1",
    "test_loaders",
    "test_style_training",
)

if worker_count := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    # The programs inherit these variables. `--threads` overrides the thread count.
    core_count = len(os.sched_getaffinity(0))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, core_count // worker_count)))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def _get_start_rank(item):
    module_name = item.path.stem
    return SLOW_MODULES.index(module_name) if module_name in SLOW_MODULES else len(SLOW_MODULES)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Keeps the CPU tests of a module on one worker, which builds the module's fixtures once.

    GPU tests are distributed individually, because they mostly wait for CUDA to initialize.
    """
    for item in items:
        if "cuda" not in item.name:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    yield
    items.sort(key=lambda item: (_get_start_rank(item), item.path))

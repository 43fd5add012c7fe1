"""The stress tests run in short forms, or at full size if SLIDEAUG_LONG_TESTS is set."""

import numpy as np
import pytest
from program import run_program

pytest.importorskip("grpc")


@pytest.fixture(scope="session")
def wide_models_directory(build_once):
    """Holds bag.npy and its denoiser `m`, which passes the first of 1,536 features through."""

    def train_model(directory):
        rows = np.random.default_rng(0).random((600, 1536), np.float32)
        rows[:, 0] = 0
        np.save(directory / "bag.npy", rows)
        flags = ("--out", directory / "m.safetensors", "--max-steps", 1)
        run_program("train-denoiser", directory / "bag.npy", "--arch", "mlp", *flags)

    return build_once("wide", train_model)


@pytest.fixture(scope="session")
def chunk(wide_models_directory):
    """160 rows for the model `m`, which take 1 MB."""
    return np.load(wide_models_directory / "bag.npy")[:160]


@pytest.fixture(params=[(), ("--no-shared-memory",)], ids=["shared_memory", "grpc"])
def transport_flags(request):
    """Selects what carries the data of the C++ client."""
    return request.param

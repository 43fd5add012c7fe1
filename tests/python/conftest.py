"""Fixtures that several test modules use.

PyTorch is imported only inside fixtures, because the xdist controller loads this file too.
"""

import fcntl
import os
import shutil
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from program import Server, run_expecting_failure, run_program

# huggingface_hub passes this value to epoll, which overflows above 24 days. An inherited value can
# be larger, so it is replaced before the package is imported.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "120"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise its import sends a request to PyPI.


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """A function (name, build) that returns a directory which all pytest workers share.

    The first caller with a given name runs `build(directory)` under a file lock. Tests must not
    modify the directory.
    """
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def get_directory(name, build):
        directory, completion_marker = root / "shared" / name, root / f"{name}.complete"
        with (root / f"{name}.lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir(parents=True)
                build(directory)
                completion_marker.touch()
        return directory

    return get_directory


@pytest.fixture(scope="session")
def data_directory():
    if "SLIDEAUG_TEST_DATA" not in os.environ:
        pytest.skip("SLIDEAUG_TEST_DATA is not set")
    return Path(os.environ["SLIDEAUG_TEST_DATA"])


@pytest.fixture(scope="session")
def peer_directory():
    """A function that returns the source directory of another project, or skips the test."""

    def get_directory(name):
        root = os.environ.get("SLIDEAUG_PEER_SOURCES")
        if not root or not Path(root, name).is_dir():
            pytest.skip(f"SLIDEAUG_PEER_SOURCES does not name a directory that contains {name}")
        return Path(root, name)

    return get_directory


@pytest.fixture(scope="session")
def is_long_run():
    """Whether tests use their full-size inputs. The default is a short form."""
    return "SLIDEAUG_LONG_TESTS" in os.environ


@pytest.fixture(scope="session")
def require_hub_model():
    """A function that skips the test unless a Hugging Face model is cached or downloadable."""
    hub = pytest.importorskip("huggingface_hub")

    def require_model(repository_id):
        if hub.try_to_load_from_cache(repository_id, "config.json"):
            return
        try:
            # One bounded request, because huggingface_hub retries for long without a network.
            urllib.request.urlopen(hub.hf_hub_url(repository_id, "config.json"), timeout=10).close()
            hub.hf_hub_download(repository_id, "config.json")
        except OSError as error:
            pytest.skip(f"cannot download {repository_id}: {error}")

    return require_model


@pytest.fixture(scope="session")
def has_gpu(build_once):
    def probe_device(directory):
        flags = ("--model", directory / "missing.safetensors", "--device", "cuda")
        (directory / "stderr").write_text(run_expecting_failure("bench", *flags))

    return " 0 GPUs" not in (build_once("gpu_probe", probe_device) / "stderr").read_text()


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request, has_gpu):
    if request.param == "cuda" and not has_gpu:
        pytest.skip("no GPU")
    if request.param == "cuda":
        # References run on the device under test, and must not round to TF32.
        pytest.importorskip("torch").backends.cudnn.allow_tf32 = False
    return request.param


@pytest.fixture(scope="session")
def models_directory(build_once):
    """Holds `bags`, a 24-feature denoiser of bag.npy, and `tiles`, a small random style model."""

    def create_models(directory):
        from bench.strap import Strap, create_decoder, create_encoder

        rng = np.random.default_rng(0)
        # At this scale, the model accepts the rows of cohorts.py and uniform rows in [0, 4).
        rows = 0.65 * np.abs(rng.normal(size=(3000, 6)) @ rng.normal(size=(6, 24)))
        np.save(directory / "bag.npy", rows)
        flags = ("--out", directory / "bags.safetensors", "--max-steps", 200)
        run_program("train-denoiser", directory / "bag.npy", "--arch", "mlp", *flags)
        network = Strap(create_encoder((8, 0, 16)), create_decoder(16, (8, 0, 3)))
        weight_flags = network.randomize_weights().save_weights(directory)
        run_program("import-adain", *weight_flags, "--out", directory / "tiles.safetensors")

    return build_once("models", create_models)


@pytest.fixture(scope="session")
def server(models_directory):
    """One server per pytest worker, so a test sees no other test's calls in progress."""
    with Server(models_directory) as server:
        yield server


@pytest.fixture(scope="session")
def encoder_directory(build_once):
    """The encoder `small`: a ResNet with 32 features and random weights, in timm's layout."""
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")

    def save_encoder(directory):
        torch.manual_seed(0)
        model = timm.models.ResNet(
            timm.models.resnet.BasicBlock,
            layers=(1, 1),
            channels=(64, 32),
            num_classes=0,
            zero_init_last=False,
        )
        torch.save(model.state_dict(), directory / "pytorch_model.bin")
        (directory / "config.json").write_text('{"pretrained_cfg": {"input_size": [3, 32, 32]}}')

    return build_once("small", save_encoder)

import shutil

import numpy as np
import pytest
from program import Server, run_program

slideaug = pytest.importorskip("slideaug")


@pytest.fixture
def client(server):
    return slideaug.Client(server.address)


@pytest.fixture(scope="module")
def all_models_directory(build_once, models_directory):
    """Adds the site model `site`, which has a whitening."""
    from engine_inputs import ROWS

    def create_models(directory):
        rng, table = np.random.default_rng(0), ["slide_id,case_id,site"]
        (cohort := directory / "cohort").mkdir()
        for index, site_offset in enumerate(np.repeat(0.3 * rng.normal(size=(6, 24)), 5, axis=0)):
            bag = ROWS[rng.choice(len(ROWS), 50)] + site_offset
            np.save(cohort / f"s{index}.npy", bag.astype(np.float32))
            table.append(f"s{index},p{index},site {index // 5}")
        (labels_path := directory / "labels.csv").write_text("\n".join(table))
        flags = ("--reference-bags", cohort, "--reference-labels", labels_path)
        np.save(bag_path := directory / "bag.npy", ROWS)
        run_program("train-denoiser", bag_path, *flags, "--out", directory / "site.safetensors")
        for path in models_directory.glob("*.safetensors"):
            shutil.copy(path, directory)

    return build_once("engine_models", create_models)


@pytest.fixture(scope="module")
def engine(all_models_directory, encoder_directory, device):
    return slideaug.Engine(all_models_directory, device, encoders=encoder_directory)


@pytest.fixture(scope="module")
def cpu_engine(all_models_directory):
    return slideaug.Engine(all_models_directory, "cpu", threads=2)


@pytest.fixture(scope="module")
def remote(all_models_directory, encoder_directory, device):
    flags = ("--device", device, "--encoder", encoder_directory)
    with Server(all_models_directory, *flags) as server:
        yield slideaug.Client(server.address)

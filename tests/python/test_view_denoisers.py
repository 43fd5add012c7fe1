"""Denoisers that are trained on the views in a bag."""

import os
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from program import Server, augment_rows, run_expecting_failure, run_program
from reference import SIGMA, ReferenceDenoiser, ReferenceUNet, compute_relative_error
from safetensors import safe_open
from safetensors.torch import load_file, save_file

VIEWS = ("original", "blur", "hed")  # In the order of a model's view indices.
VIEW_OFFSETS = {"hed": np.eye(24)[0] * 6, "blur": np.eye(24)[1] * 6}
ROWS = np.random.default_rng(1).normal(size=(900, 24)).astype(np.float32)


@pytest.fixture(scope="module")
def bags_directory(build_once):
    """Holds ten bags, in which each view adds its offset to one feature."""

    def write_bags(directory):
        rng = np.random.default_rng(0)
        for slide_index in range(10):
            with h5py.File(directory / f"{slide_index}.h5", "w") as file:
                file["features"] = rows = rng.normal(size=(300, 24)).astype(np.float32)
                file.attrs["slideaug_format"] = 1
                for view, offset in VIEW_OFFSETS.items():
                    file[f"views/{view}/features"] = rows + offset
                    file[f"views/{view}"].attrs["view"] = view

    return build_once("view_bags", write_bags)


@pytest.fixture(scope="module")
def conditional_model_path(bags_directory, build_once):
    def train_model(directory):
        flags = ("--out", directory / "conditional.safetensors", "--max-steps", 1000)
        stdout = run_program("train-denoiser", bags_directory, "--conditional", *flags)
        assert "in the views original blur hed, 8100 training rows" in stdout

    return build_once("conditional", train_model) / "conditional.safetensors"


@pytest.fixture(scope="module")
def conditional_server(conditional_model_path, device):
    flags = ("--device", device, "--precision", "fp32")
    with Server(conditional_model_path.parent, *flags) as server:
        yield server


def count_rows_by_view(actual, rows_by_view, tolerance):
    """Asserts that each row of `actual` matches one view's row, and counts the rows per view."""
    errors = np.abs(np.stack(rows_by_view) - actual).max(2)
    assert errors.min(0).max() < tolerance
    return np.bincount(errors.argmin(0), minlength=len(rows_by_view))


def test_conditional_model_moves_rows_toward_requested_view(
    conditional_model_path, conditional_server, device
):
    flags = ("--server", conditional_server.address, "--seed", 1, "--strength", 1)
    for view_index, view in enumerate(VIEWS):
        actual = augment_rows(ROWS, *flags, "--view", view)
        np.testing.assert_allclose(actual.mean(0), VIEW_OFFSETS.get(view, 0), atol=1)
        reference = ReferenceDenoiser(conditional_model_path, view_index, device)
        assert compute_relative_error(actual, reference.augment(ROWS, 1, 20), ROWS) < 1e-4


def test_one_view_is_drawn_per_bag(conditional_server):
    raw_client = pytest.importorskip("raw_client")

    def count_rows(seed):
        def augment_with_views(*views):
            header = {"randomness": {"seed": seed}, "views": views}
            return raw_client.augment_chunk(channel, ROWS, **header)

        rows_by_view = [augment_with_views(view) for view in VIEWS]
        return count_rows_by_view(augment_with_views(), rows_by_view, 1e-3)

    with raw_client.open_channel(conditional_server.address) as channel:
        row_counts = np.stack([count_rows(seed) for seed in range(6)])
    assert (row_counts.max(1) == len(ROWS)).all()
    assert len(set(row_counts.argmax(1))) > 1
    description = run_program("inspect", "--server", conditional_server.address)
    assert "views: original blur hed" in description


def test_view_per_row_draws_one_view_per_row(conditional_model_path, conditional_server, device):
    flags = ("--server", conditional_server.address, "--seed", 0, "--view-per-row")
    rows_by_view = [
        ReferenceDenoiser(conditional_model_path, view_index, device).augment(ROWS, 0, 7)
        for view_index in range(len(VIEWS))
    ]
    actual = augment_rows(ROWS, *flags, "--strength", 0.35)
    np.testing.assert_allclose(count_rows_by_view(actual, rows_by_view, 1e-3), 300, atol=60)
    actual = augment_rows(ROWS, *flags, "--strength", 0.35, "--view", "hed,blur")
    assert count_rows_by_view(actual, rows_by_view, 1e-3)[0] == 0


def test_unavailable_views_are_rejected(
    bags_directory, conditional_model_path, models_directory, tmp_path
):
    command = ("augment", bags_directory / "0.h5", "--out", tmp_path, "--view", "affine", "--model")
    assert "trained on (original, blur, hed); got affine" in run_expecting_failure(
        *command, conditional_model_path
    )
    assert "is not conditioned on views" in run_expecting_failure(
        *command, models_directory / "bags.safetensors"
    )
    command = ("train-denoiser", "--out", tmp_path / "m.safetensors")
    message = run_expecting_failure(*command, models_directory / "bag.npy", "--conditional")
    assert "contain no views" in message
    message = run_expecting_failure(*command, bags_directory, "--views", "affine")
    assert "no bag contains the view 'affine'" in message


def randomize_zero_initialized_weights(model_path):
    """Returns a copy of a UNet in which every residual branch and view affects the output."""
    metadata, weights = safe_open(model_path, "np").metadata(), load_file(model_path)
    torch.manual_seed(0)
    for name, tensor in weights.items():
        if tensor.ndim == 2 and tensor.abs().max() < 1e-3:
            std = 1 if name == "unet.views" else 0.5 * tensor.shape[1] ** -0.5
            weights[name] = std * torch.randn_like(tensor)
    save_file(weights, model_path.with_stem("randomized"), metadata)
    return model_path.with_stem("randomized")


def test_unet_matches_convolutional_reference(bags_directory, tmp_path, device):
    trained_path, rows = tmp_path / "unet.safetensors", ROWS[:20]
    flags = ("--arch", "unet", "--conditional", "--max-steps", 2, "--device", device)
    run_program("train-denoiser", bags_directory, "--out", trained_path, *flags)
    assert safe_open(trained_path, "np").get_tensor("unet.out.weight").any()
    model_path = randomize_zero_initialized_weights(trained_path)
    reference = ReferenceUNet(model_path, device=device)

    with Server(model_path, "--device", device, "--precision", "fp32") as server:
        flags = ("--server", server.address, "--seed", 5)
        actual = augment_rows(rows, *flags, "--view", "hed")
        per_row_actual = augment_rows(rows, *flags, "--view-per-row", "--strength", 0.1)
    expected = reference.augment(rows, 5, 8, view_index=2)
    without_network = reference.augment(rows, 5, 8, use_network=False)
    assert compute_relative_error(actual, expected, without_network) < 1e-3
    rows_by_view = [reference.augment(rows, 5, 2, view_index) for view_index in range(len(VIEWS))]
    assert count_rows_by_view(per_row_actual, rows_by_view, 1e-4).min() > 0


def test_slide_is_extracted_trained_on_and_served(data_directory, require_hub_model, tmp_path):
    """Runs the commands of docs/slides.md, with fewer training steps."""
    require_hub_model("timm/resnet18.a1_in1k")
    slide_path = data_directory / "slides/CMU-1-Small-Region.svs"
    bag_path, output_path = tmp_path / f"bags/{slide_path.stem}.h5", tmp_path / "augmented.h5"
    model_path = tmp_path / "models/cmu.safetensors"
    flags = ("--encoder", "resnet18", "--views", "augdiff", "--out", bag_path.parent)
    run_program("extract", slide_path, *flags)
    flags = ("--conditional", "--out", model_path, "--max-steps", 100)
    run_program("train-denoiser", bag_path.parent, *flags)
    with Server(model_path.parent) as server:
        command = ("augment", bag_path, "--out", output_path, "--server", server.address)
        run_program(*command, "--view", "hed")
        message = run_expecting_failure(*command, "--encoder", "uni")
        assert "trained on encoder 'timm/resnet18.a1_in1k'" in message
    with h5py.File(bag_path) as bag, h5py.File(output_path) as augmented_bag:
        np.testing.assert_array_equal(augmented_bag["coords"], bag["coords"])
        features = (torch.from_numpy(file["features"][()]) for file in (bag, augmented_bag))
        assert 0.5 < torch.cosine_similarity(*features).mean() < 0.99


@pytest.mark.skipif("SLIDEAUG_LONG_TESTS" not in os.environ, reason="takes half an hour")
def test_mlp_outperforms_unet_on_new_patients(data_directory, require_hub_model):
    """SLIDEAUG_LONG_TESTS names a directory that caches the bags and the models between runs."""
    require_hub_model("timm/resnet18.a1_in1k")
    cache_directory = Path(os.environ["SLIDEAUG_LONG_TESTS"])
    flags = ("--encoder", "resnet18", "--views", "augdiff", "--out", cache_directory / "idc")
    run_program("extract", data_directory / "tiles/idc", *flags)
    bag_paths = np.random.default_rng(0).permutation(sorted(cache_directory.glob("idc/*.h5")))
    training_paths, held_out_paths = np.split(bag_paths, [round(0.7 * len(bag_paths))])
    training_directory = cache_directory / "training"
    training_directory.mkdir(exist_ok=True)
    for path in training_paths:
        (training_directory / path.name).unlink(missing_ok=True)
        (training_directory / path.name).symlink_to(path.resolve())
    mlp_path, unet_path = cache_directory / "mlp.safetensors", cache_directory / "unet.safetensors"
    if not unet_path.exists():
        start_time = time.monotonic()
        run_program("train-denoiser", training_directory, "--out", mlp_path, "--arch", "mlp")
        mlp_minutes = (time.monotonic() - start_time) / 60
        print(f"the MLP trained for {mlp_minutes:.1f} minutes; the UNet gets three times as long")
        flags = ("--out", unet_path, "--arch", "unet", "--minutes", 3 * mlp_minutes)
        print(run_program("train-denoiser", training_directory, *flags))

    mlp, unet, rng = ReferenceDenoiser(mlp_path), ReferenceUNet(unet_path), np.random.default_rng(0)
    for timestep in (51, 151, 351):
        sigma, errors = SIGMA[timestep], []
        for path in held_out_paths:
            with h5py.File(path) as file:
                rows = file["features"][()]
            noise = torch.from_numpy(rng.normal(size=rows.shape))
            noisy = mlp.standardize(rows) + sigma * noise
            predictions = (model.predict_noise(noisy, sigma) for model in (mlp, unet))
            errors.append([(prediction - noise).square().mean() for prediction in predictions])
        bootstrap_means = rng.choice(errors, (2000, len(errors))).mean(1)
        lower, upper = np.quantile(bootstrap_means, [0.025, 0.975], axis=0).round(3)
        print(f"t = {timestep}: MLP and UNet {np.mean(errors, 0).round(3)}, {lower} to {upper}")
        assert np.quantile(bootstrap_means[:, 0] - bootstrap_means[:, 1], 0.975) < 0

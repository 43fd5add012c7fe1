"""The tile classifier, compared with timm and NumPy."""

import hashlib
import re

import numpy as np
import pytest
import torch
from cohorts import pd, read_report_table
from PIL import Image
from program import Server, run_program, run_trainer, run_trainer_expecting_failure
from report_page import ReportParser, find_layout_problems, open_report
from safetensors.torch import load_file, save_file

timm = pytest.importorskip("timm")

TILE_SIZE = 64
FIRST_RUN = "labels-1_fold-0_repeat-0"
HE_STAIN_VECTORS = [[0.56, 0.72, 0.41], [0.22, 0.8, 0.56]]


@pytest.fixture(scope="module")
def tiles_directory(tmp_path_factory):
    """Holds a directory of three tiles for each of 16 patients. Class b has more hematoxylin."""
    directory, rng = tmp_path_factory.mktemp("tiles"), np.random.default_rng(0)
    for patient_index in range(16):
        (directory / f"p{patient_index}").mkdir()
        for tile_index in range(3):
            concentrations = rng.uniform(0, 1, (8, 8, 2)) * [1 + patient_index % 2, 1]
            pixels = 240 * np.exp(-concentrations @ HE_STAIN_VECTORS)
            image = Image.fromarray(pixels.astype(np.uint8)).resize((TILE_SIZE, TILE_SIZE))
            image.save(directory / f"p{patient_index}/{tile_index}.png")
    labels = {"slide_id": [f"p{index}" for index in range(16)], "label": ["a", "b"] * 8}
    pd.DataFrame(labels).to_csv(directory / "labels.csv")
    return directory


@pytest.fixture(scope="module")
def train_command(tiles_directory):
    flags = ("--labels", tiles_directory / "labels.csv", "--folds", 2, "--input-size", TILE_SIZE)
    return ("tiles", tiles_directory, *flags)


def save_random_backbone(architecture, directory):
    """Writes random weights in timm's layout, and returns `directory`."""
    torch.manual_seed(0)
    save_file(timm.create_model(architecture).state_dict(), directory / "model.safetensors")
    normalization = '"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]'
    (directory / "config.json").write_text(f'{{"architecture": "{architecture}", {normalization}}}')
    return directory


def load_classifier(architecture, output_directory, method, device="cpu"):
    """Loads the first run into timm's model, and returns a function from RGB images to logits."""
    with torch.device("meta"):
        model = timm.create_model(architecture, num_classes=2).eval()
    head_name = model.pretrained_cfg["classifier"]
    weights = load_file(output_directory / f"runs/{method}/{FIRST_RUN}.safetensors")
    weights = {re.sub(r"^head\.", f"{head_name}.", name): value for name, value in weights.items()}
    model.to_empty(device=device).requires_grad_(False).load_state_dict(weights)
    mean, std = torch.tensor([[0.5, 0.4, 0.3], [0.2, 0.3, 0.4]])[..., None, None]
    return lambda images: model(((images - mean) / std).to(device)).cpu()


def load_images(directory, tile_ids):
    pixels = np.stack([Image.open(directory / f"{tile_id}.png") for tile_id in tile_ids])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("architecture", ["mobilenetv2_100", "resnet18", "resnet50"])
def test_predictions_match_timm_and_average_by_patient(
    tiles_directory, train_command, tmp_path, architecture, device
):
    backbone_directory = save_random_backbone(architecture, tmp_path)
    flags = ("--arch", backbone_directory, "--epochs", 1, "--batch", 2, "--rate", 1e-4)
    run_trainer(*train_command, *flags, "--device", device, "--out", tmp_path)
    predictions = read_report_table(tmp_path / "predictions.csv").query("fold == 0")
    by_tile = predictions.query("test_set == 'test, by tile'")
    classify = load_classifier(architecture, tmp_path, "none", device)
    expected_log_odds = classify(load_images(tiles_directory, by_tile.id)).diff()[:, 0]
    tolerance = 1e-3 if device == "cpu" else 2e-2  # The trainer uses TF32 convolutions on a GPU.
    np.testing.assert_allclose(
        np.log(by_tile.p_b / by_tile.p_a), expected_log_odds, rtol=tolerance, atol=tolerance / 100
    )
    by_patient = predictions.query("test_set == 'test, by patient'").set_index("id").p_b
    np.testing.assert_allclose(by_patient.sort_index(), by_tile.groupby("patient").p_b.mean())


@pytest.fixture(scope="module")
def study_directory(tiles_directory, train_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tile_study")
    methods = f"none,stain,macenko,style:0.5:share=1,style:styles={tiles_directory}"
    backbone_directory = save_random_backbone("resnet18", directory)
    flags = ("--arch", backbone_directory, "--epochs", 3, "--batch", 6, "--augment", methods)
    analysis_flags = ("--stylised-test", "--low-pass", "--gradient-maps", 1)
    with Server(None) as server:
        server_flags = ("--server", server.address)
        run_trainer(*train_command, *flags, *analysis_flags, *server_flags, "--out", directory)
    return directory


@pytest.fixture(scope="module")
def predictions(study_directory):
    return read_report_table(study_directory / "predictions.csv").query("fold == 0")


def test_classifier_learns_and_methods_give_distinct_models(study_directory, predictions):
    assert read_report_table(study_directory / "summary.csv").auc[0] > 0.9
    probabilities = predictions.groupby(["test_set", "method"]).p_b.apply(tuple)
    assert probabilities["test, by patient"].nunique() == 5
    assert (
        probabilities["stylised, by patient", "none"] != probabilities["test, by patient", "none"]
    )


def test_report_defines_the_methods_and_fits_the_window(study_directory):
    report = ReportParser(study_directory)
    for text in (
        "48 tiles of 16 patients",
        "DAB concentrations (scale 0.8 to 1.2, shift -0.2 to 0.2)",
        "Validation and test tiles are normalised too",
        "The style is one of 48 images",
        "Stylised test set, scored by patient",
        "Low-pass filtered test tiles",
        hashlib.sha256((study_directory / "model.safetensors").read_bytes()).hexdigest(),
    ):
        assert text in report.text
    assert not re.search(r"\bp1[0-5]\b", report.text)
    with open_report(study_directory) as page:
        assert find_layout_problems(page) == []


def test_test_tiles_are_normalized_but_not_augmented(
    tiles_directory, study_directory, predictions, tmp_path
):
    run_program("stylize", tiles_directory, "--view", "macenko", "--out", tmp_path)
    for method, input_directory in (("stain", tiles_directory), ("macenko", tmp_path)):
        cases = predictions.query("test_set == 'test, by tile' and method == @method")
        classify = load_classifier("resnet18", study_directory, method)
        expected = classify(load_images(input_directory, cases.id)).softmax(1)[:, 1]
        np.testing.assert_allclose(cases.p_b, expected, atol=1e-4)


def test_low_pass_sweep_matches_numpy(tiles_directory, study_directory, predictions):
    cases = predictions.query("test_set == 'test, by tile' and method == 'none'")
    frequencies = np.fft.fftfreq(TILE_SIZE, 1 / TILE_SIZE)
    passband = np.hypot(frequencies, frequencies[:, None]) <= 4
    spectrum = np.fft.fft2(load_images(tiles_directory, cases.id)) * passband
    filtered_images = torch.from_numpy(np.fft.ifft2(spectrum).real.clip(0, 1)).float()
    classify = load_classifier("resnet18", study_directory, "none")
    tile_probabilities = classify(filtered_images).softmax(1)[:, 1].numpy()
    expected = cases.assign(p_b=tile_probabilities).groupby("patient").p_b.mean()
    actual = predictions.query("test_set == 'low-pass 4, by patient' and method == 'none'").p_b
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_gradient_map_matches_autograd(tiles_directory, study_directory):
    """The reference is integrated gradients, over 64 steps from a white image."""
    maps_directory = study_directory / f"runs/none/{FIRST_RUN}_gradients"
    [map_path] = maps_directory.rglob("*.png")
    [image] = load_images(tiles_directory, [map_path.relative_to(maps_directory).with_suffix("")])
    fractions = ((torch.arange(64) + 0.5) / 64).view(-1, 1, 1, 1)
    interpolated = (1 + fractions * (image - 1)).requires_grad_()
    load_classifier("resnet18", study_directory, "none")(interpolated).diff().sum().backward()
    magnitude = (interpolated.grad.mean(0) * (image - 1)).sum(0).abs()
    expected = 255 * (1 - (magnitude / magnitude.quantile(0.99)).clamp_max(1))
    actual = np.asarray(Image.open(map_path))[:, TILE_SIZE:, 0]
    assert np.abs(actual - expected.numpy()).mean() < 1


def test_unsupported_options_are_rejected(train_command, tmp_path):
    command = (*train_command, "--out", tmp_path)
    assert "a server is required; set --server" in run_trainer_expecting_failure(
        *command, "--augment", "stain"
    )
    backbone_directory = save_random_backbone("resnet18d", tmp_path)
    message = run_trainer_expecting_failure(*command, "--arch", backbone_directory)
    assert "resnet18 to resnet152" in message

"""`slideaug check-bags`, on bags of a real slide that openslide-python and timm have encoded."""

import dataclasses
import math

import h5py
import numpy as np
import pytest
from program import run_expecting_failure, run_program

timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
feature_check = pytest.importorskip("bench.feature_check")

SLIDE_NAME, SLIDE_MPP, SPAN = "CMU-1-Small-Region", 0.499, 384
REPRODUCED_MESSAGE = "reproduces the existing bags"


@pytest.fixture(scope="module")
def slide_path(data_directory):
    return data_directory / f"slides/{SLIDE_NAME}.svs"


@pytest.fixture(scope="module")
def corners(slide_path):
    return feature_check.find_tissue_corners(slide_path, SPAN)[:5]


@pytest.fixture(scope="module")
def encode_tiles(require_hub_model, slide_path, corners):
    require_hub_model("timm/resnet18.a1_in1k")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()

    def encode(pipeline, encoder=model):
        return pipeline.encode_tiles(encoder, slide_path, corners, SPAN)

    return encode


@pytest.fixture(scope="module")
def features(encode_tiles):
    return encode_tiles(feature_check.Pipeline())


def write_trident_h5(directory, features, corners):
    path = directory / f"{SLIDE_NAME}.h5"
    feature_check.write_trident_bag(path, features, corners, SPAN)
    return directory


def write_stamp_h5(directory, features, corners):
    with h5py.File(directory / f"{SLIDE_NAME}.h5", "w") as file:
        file["feats"], file["coords"] = features, (corners * SLIDE_MPP).astype("f4")
        file.attrs.update(unit="um", tile_size_um=math.floor(SPAN * SLIDE_MPP * 10) / 10)
        file.attrs.update(tile_size_px=256, extractor="in-house")
    return directory


def write_clam_h5(directory, features, corners):
    (directory / "h5_files").mkdir()
    with h5py.File(directory / f"h5_files/{SLIDE_NAME}.h5", "w") as file:
        file["features"], file["coords"] = features.astype("f4"), corners.astype("i4")
    return directory / "h5_files"


def write_clam_pt(directory, features, corners):
    write_clam_h5(directory, features, corners)
    (directory / "pt_files").mkdir()
    torch.save(torch.from_numpy(features).float(), directory / f"pt_files/{SLIDE_NAME}.pt")
    return directory / "pt_files"


@pytest.mark.parametrize(
    "write_bags", [write_trident_h5, write_stamp_h5, write_clam_h5, write_clam_pt]
)
def test_bags_of_each_tool_are_reproduced(slide_path, features, corners, tmp_path, write_bags):
    bags = write_bags(tmp_path, features, corners)
    output = run_program("check-bags", slide_path, "--bags", bags, "--encoder", "resnet18")
    assert REPRODUCED_MESSAGE in output


@pytest.mark.parametrize("name", ["Wrong crop", "Wrong normalisation", "Wrong magnification"])
def test_wrong_preprocessing_stops_training(slide_path, encode_tiles, corners, tmp_path, name):
    bags = write_trident_h5(tmp_path, encode_tiles(feature_check.PIPELINES[name]), corners)
    flags = ("--bags", bags, "--encoder", "resnet18", "--out", tmp_path / "out/m.safetensors")
    message = run_expecting_failure("train-denoiser", slide_path, *flags)
    assert "does not reproduce the existing bags" in message
    assert "cosine similarity 0." in message
    assert "--mean" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change_features", "expected_message"),
    [
        (lambda rows: rows[:, ::-1], "other weights"),
        (lambda rows: rows / np.linalg.norm(rows, axis=1, keepdims=True), "times the norm"),
        (lambda rows: rows[:, :256], "has 256 features per row, but the encoder"),
        (lambda rows: rows * np.nan, "does not reproduce"),
    ],
)
def test_other_features_are_rejected(
    slide_path, features, corners, tmp_path, change_features, expected_message
):
    bags = write_trident_h5(tmp_path, change_features(features), corners)
    flags = ("--bags", bags, "--encoder", "resnet18")
    assert expected_message in run_expecting_failure("check-bags", slide_path, *flags)


def test_wrong_crop_is_rejected_although_its_cosine_is_high(
    require_hub_model, slide_path, encode_tiles, corners, tmp_path
):
    """CLAM's truncated ResNet50 has dense, positive features."""
    require_hub_model("timm/resnet50.a1_in1k")
    encoder_name, encoder = feature_check.load_truncated_resnet()
    pipeline = feature_check.Pipeline(input_filter=feature_check.Image.Resampling.BILINEAR)
    features = encode_tiles(pipeline, encoder)
    cropped_features = encode_tiles(dataclasses.replace(pipeline, crops_input=True), encoder)
    cosines = torch.cosine_similarity(*map(torch.FloatTensor, (features, cropped_features)))
    assert cosines.median() > 0.99
    command = ("check-bags", slide_path, "--bags", tmp_path, "--encoder", encoder_name)
    write_trident_h5(tmp_path, features, corners)
    assert REPRODUCED_MESSAGE in run_program(*command)
    write_trident_h5(tmp_path, cropped_features, corners)
    assert "does not reproduce" in run_expecting_failure(*command)


def test_bag_without_coordinates_requires_coords(slide_path, features, corners, tmp_path):
    np.save(tmp_path / "bag.npy", features)
    command = ("check-bags", slide_path, "--bags", tmp_path / "bag.npy", "--encoder", "resnet18")
    assert "set --coords" in run_expecting_failure(*command)
    write_trident_h5(tmp_path, features, corners)
    assert REPRODUCED_MESSAGE in run_program(*command, "--coords", tmp_path / f"{SLIDE_NAME}.h5")


def test_model_accepts_the_encoder_name_of_the_bags(slide_path, features, corners, tmp_path):
    bags = write_stamp_h5(tmp_path, features, corners)
    model_path = tmp_path / "out/m.safetensors"
    flags = ("--encoder", "resnet18", "--views", "16xcomposed", "--max-steps", 1)
    run_program("train-denoiser", slide_path, "--bags", bags, "--out", model_path, *flags)
    assert "encoder: in-house" in run_program("inspect", model_path)
    flags = ("--model", model_path, "--out", tmp_path / "out/augmented.h5")
    run_program("augment", bags / f"{SLIDE_NAME}.h5", *flags)

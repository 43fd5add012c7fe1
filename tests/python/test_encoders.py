"""Patch encoders, compared with timm."""

import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from encoder_checks import (
    SWIGLU_ARGUMENTS,
    assert_features_match,
    create_random_model,
    extract_features,
)
from images import create_image
from PIL import Image
from program import Server, run_expecting_failure, run_program
from reference import compute_relative_error
from safetensors.torch import save_file

timm = pytest.importorskip("timm")

IMAGENET_CONFIG = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
IMAGENET_FLAGS = ("--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225")
# Skips Inductor's instruction set probes and precompiled headers, which take most of its time.
FAST_COMPILATION_CONFIG = {
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}


@pytest.fixture(scope="module")
def tiles_directory(tmp_path_factory):
    """Holds three synthetic tiles and, if there is test data, one real tile per tissue class."""
    directory = tmp_path_factory.mktemp("tiles")
    for index, size in enumerate([(256, 256), (224, 224), (50, 47)]):
        create_image(*size, index).save(directory / f"{index}.png")
    if "SLIDEAUG_TEST_DATA" in os.environ:
        for class_directory in Path(os.environ["SLIDEAUG_TEST_DATA"], "tiles/colorectal").iterdir():
            image = Image.open(min(class_directory.iterdir()))
            image.save(directory / f"{class_directory.name}.png")
    return directory


def load_normalized_batch(tiles_directory, config, input_size, device="cpu"):
    images = [Image.open(path).convert("RGB") for path in sorted(tiles_directory.iterdir())]
    size = (input_size, input_size)
    pixels = np.stack([image.resize(size, Image.Resampling.BICUBIC) for image in images])
    normalized = (pixels / 255 - config["mean"]) / config["std"]
    return torch.from_numpy(normalized).to(device, torch.float32).permute(0, 3, 1, 2)


def save_with_timm(model, directory, saved_arguments, unsaved_arguments):
    """Omits `unsaved_arguments` from config.json, as models that pass classes to timm do."""
    placeholders = dict.fromkeys(unsaved_arguments, "placeholder")
    timm.models._hub.save_for_hf(
        model, directory, model_args=saved_arguments | placeholders, safe_serialization=True
    )
    config = json.loads((directory / "config.json").read_text())
    for name in placeholders:
        del config["model_args"][name]
    (directory / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("name", "repository_id"),
    [
        ("resnet18", "timm/resnet18.a1_in1k"),
        ("hf-hub:timm/resnet50.a1_in1k", "timm/resnet50.a1_in1k"),
        ("regnetx_004", "timm/regnetx_004.pycls_in1k"),
        ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", None),
        ("vit_small_patch14_reg4_dinov2.lvd142m", None),
    ],
)
def test_pretrained_encoder_matches_timm(
    tiles_directory, tmp_path, require_hub_model, device, name, repository_id
):
    repository_id = repository_id or f"timm/{name}"
    require_hub_model(repository_id)
    flags = (name, "--device", device, "--input-size", 224)
    actual, encoder_name = extract_features(
        tiles_directory, tmp_path, *flags, "--precision", "fp32"
    )
    arguments = {"num_classes": 0} | ({"dynamic_img_size": True} if "vit" in name else {})
    model = timm.create_model(f"hf-hub:{repository_id}", pretrained=True, **arguments)
    model.eval().requires_grad_(False).to(device)
    expected = model(
        load_normalized_batch(tiles_directory, model.pretrained_cfg, 224, device)
    ).cpu()
    assert encoder_name == repository_id
    assert_features_match(actual, expected)
    default_features, _ = extract_features(tiles_directory, tmp_path, *flags)
    default_cosine = torch.cosine_similarity(default_features, expected).min()
    print(f"{name} at the default precision: {default_cosine:.4f}")
    assert default_cosine > 0.99


def test_int8_is_used_only_on_request(tiles_directory, tmp_path, require_hub_model):
    name = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    require_hub_model(name)
    flags = (name, "--device", "cpu")
    command = ("extract", tiles_directory, "--out", tmp_path / "default", "--encoder", *flags)
    assert "int8" not in run_program(*command).rpartition("; model")[2]
    if "int8" not in run_expecting_failure(*command, "--precision", "fp16"):
        pytest.skip("this CPU has no int8 path")
    expected, _ = extract_features(tiles_directory, tmp_path, *flags, "--precision", "fp32")
    actual, _ = extract_features(tiles_directory, tmp_path, *flags, "--precision", "int8")
    assert 0.98 < torch.cosine_similarity(actual, expected).min() < 0.99999


@pytest.mark.parametrize(
    ("architecture", "saved_arguments", "unsaved_arguments"),
    [
        pytest.param("regnetx_004", {}, {}, id="regnet"),
        pytest.param("resnext50_32x4d", {}, {}, id="resnext"),
        pytest.param("vit_large_patch16_224", {"depth": 2, "init_values": 1e-5}, {}, id="uni"),
        pytest.param(
            "vit_huge_patch14_224",
            {
                "depth": 2,
                "init_values": 1e-5,
                "mlp_ratio": 5.3375,
                "reg_tokens": 4,
                "global_pool": "",
            },
            SWIGLU_ARGUMENTS,
            id="virchow2",
        ),
        pytest.param(
            "vit_giant_patch14_reg4_dinov2", {"depth": 2, "img_size": 224}, {}, id="h-optimus"
        ),
        pytest.param(
            "vit_small_patch16_224",
            {"depth": 2, "num_heads": 12, "global_pool": "avg", "qkv_bias": False},
            {},
            id="average-pooling",
        ),
    ],
)
def test_random_encoder_saved_by_timm_matches_timm(
    tiles_directory, tmp_path, device, architecture, saved_arguments, unsaved_arguments
):
    model = create_random_model(architecture, device, **saved_arguments, **unsaved_arguments)
    model.pretrained_cfg |= {
        "mean": (0.7, 0.58, 0.7),
        "std": (0.21, 0.23, 0.18),
        "interpolation": "bicubic",
    }
    encoder_directory = tmp_path / "custom"
    save_with_timm(model, encoder_directory, saved_arguments, unsaved_arguments)
    expected = model(
        load_normalized_batch(tiles_directory, model.pretrained_cfg, 224, device)
    ).cpu()
    if expected.ndim == 3:  # The class token, and the mean of the tokens after the 4 registers.
        expected = torch.cat([expected[:, 0], expected[:, 5:].mean(1)], 1)
    flags = ("--device", device, "--precision", "fp32")
    actual, encoder_name = extract_features(tiles_directory, tmp_path, encoder_directory, *flags)
    assert encoder_name == "custom"
    assert_features_match(actual, expected)


def test_view_features_match_features_of_stylized_tiles(encoder_directory, tmp_path, device):
    views, slide_path = ("hed", "elastic", "style"), tmp_path / "slide.tiff"
    pixels = np.asarray(create_image(64, 384))
    pytest.importorskip("tifffile").imwrite(slide_path, pixels, tile=(64, 64))
    slide_flags = (slide_path, "--slide-mpp", 0.5, "--size", 64, "--min-tissue", 0)
    with Server(None, "--encoder", encoder_directory, "--device", device) as server:
        flags = ("--server", server.address, "--seed", 4)
        extract_flags = (*flags, "--encoder", "small", "--out", tmp_path / "bags")
        run_program("extract", *slide_flags, *extract_flags, "--views", ",".join(views))
        for view in views:
            output_flags = ("--view", view, "--out", tmp_path / "stylized" / view)
            run_program("stylize", *slide_flags, *flags, *output_flags)
        run_program("extract", tmp_path / "stylized", *extract_flags)
    with h5py.File(tmp_path / "bags/slide.h5") as bag:
        for view in views:
            with h5py.File(tmp_path / f"bags/{view}.h5") as stylized_bag:
                row_order = np.argsort(stylized_bag["coords"][:, 1])
                expected = stylized_bag["features"][()][row_order]
            actual = bag[f"views/{view}/features"][()]
            assert compute_relative_error(actual, expected, bag["features"][()]) < 0.05, view


def test_training_checkpoint_without_config_is_loaded(tiles_directory, tmp_path):
    model, checkpoint_path = create_random_model("resnet18", num_classes=3), tmp_path / "last.ckpt"
    weights = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": weights}, checkpoint_path)
    flags = ("--input-size", 99, "--precision", "fp32")
    actual, _ = extract_features(tiles_directory, tmp_path, checkpoint_path, *flags)
    batch = load_normalized_batch(tiles_directory, IMAGENET_CONFIG, 99)
    assert_features_match(actual, model.forward_features(batch).mean((2, 3)))


@pytest.mark.parametrize("export_mode", ["fixed", "dynamic", "compiled"])
def test_exported_program_matches_pytorch(tiles_directory, tmp_path, export_mode):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 5, 4), torch.nn.Mish(), torch.nn.Flatten(), torch.nn.Linear(1800, 10)
    )
    model.eval().requires_grad_(False)
    shapes = None if export_mode == "fixed" else ({0: torch.export.Dim("batch", max=1024)},)
    program = torch.export.export(model, (torch.zeros(4, 3, 64, 64),), dynamic_shapes=shapes)
    program_path = tmp_path / "encoder.pt2"
    if export_mode == "compiled":
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(program_path), inductor_configs=FAST_COMPILATION_CONFIG
        )
    else:
        torch.export.save(program, program_path)
    flags = (program_path, "--device", "cpu", *IMAGENET_FLAGS)
    actual, _ = extract_features(tiles_directory, tmp_path, *flags, "--input-size", 64)
    expected = model(load_normalized_batch(tiles_directory, IMAGENET_CONFIG, 64))
    assert_features_match(actual, expected)
    command = ("extract", tiles_directory, "--out", tmp_path, "--encoder", *flags)
    assert "(N, 3, 224, 224)" in run_expecting_failure(*command)


@pytest.mark.parametrize(
    ("architecture", "config", "expected_error"),
    [
        ("vit_tiny_patch16_224", None, "the input normalisation is not specified"),
        ("seresnet18", None, "layer1.0.se.fc1.bias' belongs to an unsupported architecture"),
        ("mobilenetv2_050", None, "export this model as a .pt2 program"),
        ("resnetblur18", {"architecture": "resnetblur18"}, "expected a standard ResNet"),
        ("vit_tiny_patch16_224", {"model_args": {"act_layer": "relu"}}, "sets act_layer"),
    ],
)
def test_unsupported_encoder_is_rejected(
    tiles_directory, tmp_path, architecture, config, expected_error
):
    save_file(timm.create_model(architecture).state_dict(), tmp_path / "model.safetensors")
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    command = ("extract", tiles_directory, "--encoder", tmp_path, "--out", tmp_path)
    assert expected_error in run_expecting_failure(*command)

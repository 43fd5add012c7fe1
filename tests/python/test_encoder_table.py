"""Encoder names, the preprocessing that they select, and the `transformers` layout."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest
import torch
from encoder_checkpoints import (
    IMAGENET,
    OPENAI,
    create_snapshot_directory,
    save_conch,
    save_conch_v15,
    save_gigapath_flash,
    save_in_dinov2_layout,
    save_keep,
    save_plip,
    save_timm_model,
    save_transformers_model,
    transformers,
)
from encoder_checks import assert_features_match, encode_tiles, extract_features, timm, write_tiles
from program import Server, run_expecting_failure, run_program
from safetensors.torch import save_file
from torchvision import transforms

BILINEAR, BICUBIC = transforms.InterpolationMode.BILINEAR, transforms.InterpolationMode.BICUBIC
FP32 = ("--precision", "fp32")
MIN_COSINE = 0.999999


def create_transform(resize_size, input_size, interpolation, normalization=IMAGENET):
    return transforms.Compose(
        [
            transforms.Resize(resize_size, interpolation),
            transforms.CenterCrop(input_size),
            transforms.ToTensor(),
            transforms.Normalize(**normalization),
        ]
    )


def encode_with_processor(tiles_directory, processor, model):
    return encode_tiles(
        tiles_directory,
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        lambda batch: model(batch).last_hidden_state[:, 0],
    )


@pytest.fixture(scope="module")
def tiles_directory(tmp_path_factory):
    """The crops of the two oblong tiles have offsets that end in a half."""
    sizes = [(224, 224), (256, 256), (291, 256), (99, 158)]
    return write_tiles(tmp_path_factory.mktemp("table") / "tiles", sizes)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty Hugging Face cache, to which nothing can be downloaded."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path / "hub"


@pytest.mark.parametrize(
    ("names", "expected_name", "expected_tiles"),
    [
        ("uni_v2 UNI2-h uni2 Uni-V2 hf-hub:mahmoodlab/uni2-h", "uni_v2", "256 px at 0.5"),
        ("hoptimus0 H-optimus-0 h_optimus_0 bioptimus/H-optimus-0", "hoptimus0", "224 px at 0.5"),
        ("conch_v15 conch1_5 conch_v1_5 CONCHv1.5", "conch_v15", "512 px at 0.5"),
        ("virchow2 Trident:Virchow2 paige-ai/Virchow2", "virchow2", "224 px at 0.5"),
        ("stamp:virchow2", "virchow2-cls", "224 px at 1.143"),
        ("clam:conch_v1", "conch_v1-224", "256 px at 0.5"),
        ("trident:resnet50 resnet50-trunc", "resnet50_trunc", "256 px at 0.5"),
        ("ctranspath chief-ctranspath ctranspath=a.pt2", "ctranspath", "256 px at 1"),
    ],
)
def test_spellings_select_one_entry(names, expected_name, expected_tiles):
    for name in names.split():
        lines = run_program("encoders", name).splitlines()
        assert {f"name: {expected_name}", f"tiles: {expected_tiles} mpp"} <= set(lines), name


def test_every_listed_name_selects_its_row():
    rows = [line.split() for line in run_program("encoders").split("\n\n")[0].splitlines()]
    assert len(rows) > 40
    for row in rows[1:]:
        for prefix, name in zip(["", *rows[0][1:4]], row, strict=False):
            if name != "-":
                assert run_program("encoders", prefix + name).startswith(f"name: {row[0]}\n")


def test_ambiguous_name_mentions_the_other_variant():
    assert "stamp:virchow2" in run_program("encoders", "virchow2")
    assert "clam:conch_v1" in run_program("encoders", "conch_v1")
    assert "note" not in run_program("encoders", "trident:virchow2")
    error = run_expecting_failure("encoders", "ResNet50")
    assert "timm/resnet50.a1_in1k" in error
    assert "trident:resnet50" in error


@pytest.mark.parametrize(
    ("name", "expected_error"),
    [
        ("MUSK", "torch.export.save and pass --encoder musk=FILE.pt2"),
        ("dino-bloom", "pass --encoder dino-bloom=FILE"),
        ("clam:virchow2", "'clam:virchow2' is not one of the names that `slideaug encoders` lists"),
        ("uni3=weights.bin", "'uni3' is not one of the names"),
        ("uni_v1=missing", "No such file"),
        ("uni_v7", "`slideaug encoders` lists the known names"),
    ],
)
def test_unusable_name_is_refused(tiles_directory, tmp_path, cache_directory, name, expected_error):
    command = ("extract", tiles_directory, "--encoder", name, "--out", tmp_path)
    assert expected_error in run_expecting_failure(*command)


def test_name_repository_and_local_copies_get_one_preprocessing(
    tiles_directory, tmp_path, cache_directory, device, monkeypatch
):
    repository = "prov-gigapath/prov-gigapath-flash"
    snapshot_directory = create_snapshot_directory(cache_directory, repository.upper())
    model = save_gigapath_flash(snapshot_directory)
    shutil.copytree(snapshot_directory, tmp_path / "Prov-GigaPath-Flash")
    shutil.copy(snapshot_directory / "pytorch_model.bin", tmp_path / "weights.pth")
    (tmp_path / "gigapath-flash").mkdir()  # An output directory does not hide the name.
    monkeypatch.chdir(tmp_path)
    flags = (*FP32, "--device", device)

    expected = encode_tiles(tiles_directory, create_transform(256, 224, BICUBIC), model)
    local_copies = (snapshot_directory, "Prov-GigaPath-Flash/", "gigapath_flash=weights.pth")
    for source in ("gigapath-flash", repository, *local_copies):
        actual, name = extract_features(tiles_directory, tmp_path, source, *flags)
        assert name == "gigapath-flash"
        assert_features_match(actual, expected, MIN_COSINE)

    actual, name = extract_features(tiles_directory, tmp_path, f"generic:{repository}", *flags)
    assert name == repository
    whole_tile_transform = create_transform((224, 224), 224, BICUBIC)
    assert_features_match(actual, encode_tiles(tiles_directory, whole_tile_transform, model))


def test_bag_with_other_preprocessing_is_not_kept(tiles_directory, tmp_path):
    (directory := tmp_path / "prov-gigapath-flash").mkdir()
    save_gigapath_flash(directory)
    command = ("extract", tiles_directory, "--out", tmp_path / "bags", *FP32, "--encoder")
    run_program(*command, f"generic:{directory}")
    error = run_expecting_failure(*command, directory)
    assert "is used as a copy of gigapath-flash" in error
    assert "was extracted with different settings" in error


def test_renamed_gigapath_is_recognized_by_its_config(tiles_directory, tmp_path):
    arguments = {"img_size": 224, "patch_size": 16, "mlp_ratio": 0.5}
    model = save_timm_model(tmp_path, "vit_giant_patch14_dinov2", **arguments)
    actual, name = extract_features(tiles_directory, tmp_path, tmp_path, *FP32)
    assert name == "gigapath"
    expected = encode_tiles(tiles_directory, create_transform(256, 224, BICUBIC), model)
    assert_features_match(actual, expected, MIN_COSINE)


def test_weights_of_another_model_are_refused(tiles_directory, tmp_path, encoder_directory):
    (directory := tmp_path / "kaiko-vitb16").mkdir()
    save_gigapath_flash(directory)
    command = ("extract", tiles_directory, "--out", tmp_path, "--encoder")
    error = run_expecting_failure(*command, directory)
    assert "must give 768 features; got 384; for another model, pass --encoder generic:" in error
    assert "must be those of a vit" in run_expecting_failure(*command, f"uni={encoder_directory}")


def test_server_crops_every_view_once_and_accepts_aliases(tmp_path, device):
    """Tiles of the input size still need the crop, on the style path too."""
    save_gigapath_flash(tmp_path)
    tiles = write_tiles(tmp_path / "tiles", [(224, 224)] * 2)
    flags = ("--encoder", f"gigapath-flash={tmp_path}", "--device", device, *FP32)
    with Server(None, *flags) as server:
        client_flags = ("--server", server.address, "--seed", 4)
        style_flags = ("--style", tiles / "1.png")
        alias = "prov-gigapath/prov-gigapath-flash"
        extract_features(tiles, tmp_path, alias, *client_flags, *style_flags, "--views", "style")
        with h5py.File(tmp_path / "bags/tiles.h5") as bag:
            actual = torch.from_numpy(bag["views/style/features"][()].astype(np.float32))
        run_program("stylize", tiles, *client_flags, *style_flags, "--out", tmp_path / "stylized")
        expected, _ = extract_features(tmp_path / "stylized", tmp_path, alias, *client_flags)
    assert_features_match(actual, expected)


def test_engine_resolves_a_relative_path_when_it_is_created(tmp_path, monkeypatch):
    slideaug = pytest.importorskip("slideaug")
    (tmp_path / "weights").mkdir()
    save_gigapath_flash(tmp_path / "weights")
    monkeypatch.chdir(tmp_path)
    engine = slideaug.Engine(device="cpu", encoders="gigapath-flash=weights")
    monkeypatch.chdir("weights")
    assert "gigapath-flash" in [model.name for model in engine.list_models()]


def save_with_registers(directory):
    path = directory / "teacher_checkpoint_load.pt"
    return save_in_dinov2_layout(path, "vit_giant_patch14_reg4_dinov2", mlp_ratio=0.5)


def save_lunit(directory):
    return save_timm_model(directory, "vit_small_patch8_224", preprocessing={"crop_pct": 0.9})


def save_hibou(directory):
    """Like Hibou's repository, whose Python code adds the registers to `dinov2`."""
    arguments = {"patch_size": 14, "use_swiglu_ffn": True, "mlp_ratio": 1}
    model = save_transformers_model(directory, "dinov2_with_registers", 1024, **arguments)
    config = json.loads((directory / "config.json").read_text())
    config |= {"model_type": "dinov2", "auto_map": {"AutoModel": "modeling_dinov2.Model"}}
    (directory / "config.json").write_text(json.dumps(config))
    return lambda batch: model(batch).pooler_output


def save_projected_plip(directory):
    model = save_plip(directory)
    return lambda batch: model.visual_projection(model.vision_model(batch).pooler_output)


HIBOU = {"mean": (0.7068, 0.5755, 0.722), "std": (0.195, 0.2316, 0.1816)}


@pytest.mark.parametrize(
    ("name", "save_checkpoint", "transform_arguments"),
    [
        ("conch_v1", save_conch, (448, 448, BICUBIC, OPENAI)),
        ("clam:conch_v1", save_conch, ((224, 224), 224, BILINEAR, OPENAI)),
        ("conch_v15", save_conch_v15, (448, 448, BILINEAR)),
        ("keep", save_keep, (224, 224, BICUBIC)),
        ("openmidnight", save_with_registers, ((224, 224), 224, BILINEAR)),
        ("lunit", save_lunit, (248, 224, BICUBIC)),
        ("hibou_l", save_hibou, ((224, 224), 224, BICUBIC, HIBOU)),
        ("stamp:plip", save_projected_plip, ((224, 224), 224, BILINEAR, OPENAI)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_entry_matches_reference(
    tiles_directory, tmp_path, device, name, save_checkpoint, transform_arguments
):
    model = save_checkpoint(tmp_path)
    expected = encode_tiles(tiles_directory, create_transform(*transform_arguments), model)
    flags = (*FP32, "--device", device)
    actual, _ = extract_features(tiles_directory, tmp_path, f"{name}={tmp_path}", *flags)
    assert_features_match(actual, expected, MIN_COSINE)


def test_truncated_resnet50_matches_timm(tiles_directory, tmp_path, require_hub_model, device):
    require_hub_model("timm/resnet50.tv_in1k")
    flags = (*FP32, "--device", device)
    actual, name = extract_features(tiles_directory, tmp_path, "trident:resnet50", *flags)
    assert name == "resnet50_trunc"
    model = timm.create_model("resnet50.tv_in1k", True, features_only=True, out_indices=[3]).eval()
    transform = create_transform(224, 224, BILINEAR)
    expected = encode_tiles(tiles_directory, transform, lambda batch: model(batch)[0].mean((2, 3)))
    assert_features_match(actual, expected, MIN_COSINE)
    whole_model, _ = extract_features(tiles_directory, tmp_path, "timm/resnet50.tv_in1k", *flags)
    assert whole_model.shape[1] == 2048


def test_program_gets_the_preprocessing_of_its_entry(tiles_directory, tmp_path):
    """CTransPath is a Swin transformer."""
    torch.manual_seed(0)
    model = timm.create_model("swin_tiny_patch4_window7_224", depths=(2, 1, 1, 1), num_classes=0)
    program = torch.export.export(model.eval(), (torch.zeros(2, 3, 224, 224),))
    torch.export.save(program, tmp_path / "swin.pt2")
    actual, name = extract_features(tiles_directory, tmp_path, f"ctranspath={tmp_path}/swin.pt2")
    assert name == "ctranspath"
    expected = encode_tiles(tiles_directory, create_transform((224, 224), 224, BILINEAR), model)
    assert_features_match(actual, expected, MIN_COSINE)


def test_pretrained_dinov2_matches_transformers(
    tiles_directory, tmp_path, require_hub_model, device
):
    repository = "facebook/dinov2-small"
    require_hub_model(repository)
    flags = (repository, "--device", device)
    actual, name = extract_features(tiles_directory, tmp_path, *flags, *FP32)
    assert name == repository
    processor = transformers.AutoImageProcessor.from_pretrained(repository, backend="pil")
    model = transformers.AutoModel.from_pretrained(repository)
    expected = encode_with_processor(tiles_directory, processor, model)
    assert_features_match(actual, expected, MIN_COSINE)
    # int8 passes the synthetic check, but gives the first real tile a cosine of 0.91.
    command = ("extract", tiles_directory, "--out", tmp_path / "default", "--encoder", *flags)
    assert re.search(r"\((cpu|cuda\S*), (fp32|fp16|bf16)\)", run_program(*command))


CROPPING_PROCESSOR = {"size": {"shortest_edge": 75}, "crop_size": {"height": 56, "width": 56}}


@pytest.mark.parametrize("uses_memory_names", [False, True])
@pytest.mark.parametrize(
    ("model_type", "arguments", "processor_name", "processor_arguments"),
    [
        (
            "vit",
            {"image_size": 48, "qkv_bias": False, "layer_norm_eps": 0.01},
            "ViT",
            {"size": {"height": 48, "width": 48}},
        ),
        ("dinov2", {"image_size": 126, "use_swiglu_ffn": True}, "Bit", CROPPING_PROCESSOR),
        ("dinov2_with_registers", {"image_size": 126, "patch_size": 14}, "Bit", CROPPING_PROCESSOR),
    ],
    ids=["vit", "swiglu", "registers"],
)
def test_random_transformers_model_matches(
    tiles_directory,
    tmp_path,
    device,
    model_type,
    arguments,
    processor_name,
    processor_arguments,
    uses_memory_names,
):
    model = save_transformers_model(
        tmp_path, model_type, 96, num_hidden_layers=2, num_attention_heads=3, **arguments
    )
    if uses_memory_names:
        weights = {f"model.{name}": tensor.clone() for name, tensor in model.state_dict().items()}
        save_file(weights, tmp_path / "model.safetensors")
    processor = getattr(transformers, f"{processor_name}ImageProcessorPil")(**processor_arguments)
    processor.save_pretrained(tmp_path)
    actual, _ = extract_features(tiles_directory, tmp_path, tmp_path, *FP32, "--device", device)
    assert_features_match(
        actual, encode_with_processor(tiles_directory, processor, model), MIN_COSINE
    )


@pytest.mark.parametrize(
    ("config", "processor_config", "expected_error"),
    [
        ({"model_type": "swin"}, {}, "got 'swin'; export this model as a .pt2 program"),
        ({"hidden_act": "relu"}, {}, "hidden_act must be gelu or quick_gelu; got 'relu'"),
        ({"auto_map": {}}, {}, "auto_map names Python code"),
        ({}, {"resample": 1}, "resample must be 2 (bilinear) or 3 (bicubic); got 1"),
        ({}, {"size": {"height": 32, "width": 48}}, "size must describe a square"),
        ({}, None, "the input normalisation is not specified"),
    ],
)
def test_unsupported_transformers_model_is_refused(
    tiles_directory, tmp_path, config, processor_config, expected_error
):
    save_transformers_model(tmp_path, "vit", 64, intermediate_size=8)
    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config))
    if processor_config is not None:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor_config))
    command = ("extract", tiles_directory, "--encoder", tmp_path, "--out", tmp_path)
    assert expected_error in run_expecting_failure(*command)

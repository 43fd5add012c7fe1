"""Each table entry, compared with the class and the transform of the tool that names it.

The tool and slideaug load one seeded checkpoint by name from one offline Hugging Face cache, so the
repository and the file name are tested too.
"""

import importlib
import re
import shutil
import sys
import types
from functools import partial

import pytest
import torch
from encoder_checkpoints import (
    create_snapshot_directory,
    save_conch,
    save_conch_v15,
    save_gigapath_flash,
    save_in_dinov2_layout,
    save_keep,
    save_plip,
    save_timm_model,
    save_transformers_model,
)
from encoder_checks import (
    SWIGLU_ARGUMENTS,
    assert_features_match,
    create_random_model,
    encode_tiles,
    extract_features,
    timm,
    write_tiles,
)
from program import run_program
from safetensors.torch import save_file

hub = pytest.importorskip("huggingface_hub")

KAIKO_SUFFIX = ".kaiko_ai_towards_large_pathology_fms"


def timm_checkpoint(architecture, **arguments):
    return partial(save_timm_model, architecture=architecture, **arguments)


def transformers_checkpoint(model_type, width, **arguments):
    return partial(save_transformers_model, model_type=model_type, width=width, **arguments)


def save_resnet50(directory):
    model = create_random_model("resnet50", num_classes=1000)
    save_file(model.state_dict(), directory / "model.safetensors")


BILINEAR = {"interpolation": "bilinear"}
SAVE_UNI = timm_checkpoint("vit_large_patch16_224", preprocessing=BILINEAR, init_values=1e-5)
SAVE_H_OPTIMUS = timm_checkpoint("vit_giant_patch14_reg4_dinov2", img_size=224)
VIRCHOW_ARGUMENTS = {"init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": ""}
UNI2_ARGUMENTS = {"embed_dim": 1536, "num_heads": 24, "init_values": 1e-5, "reg_tokens": 8} | {
    "mlp_ratio": 2.66667 * 2,
    "no_embed_class": True,
}
SAVE_VIRCHOW = timm_checkpoint(
    "vit_huge_patch14_224", class_arguments=SWIGLU_ARGUMENTS, **VIRCHOW_ARGUMENTS
)

# Maps a repository to the function that writes its files, and to the tools' names for it.
REPOSITORIES = {
    "MahmoodLab/uni": (SAVE_UNI, "trident:uni_v1 stamp:uni clam:uni_v1"),
    "MahmoodLab/UNI2-h": (
        timm_checkpoint(
            "vit_giant_patch14_224",
            preprocessing=BILINEAR,
            class_arguments=UNI2_ARGUMENTS | SWIGLU_ARGUMENTS,
        ),
        "trident:uni_v2 stamp:uni2",
    ),
    "MahmoodLab/conch": (save_conch, "trident:conch_v1 stamp:conch clam:conch_v1"),
    "MahmoodLab/conchv1_5": (save_conch_v15, "trident:conch_v15"),
    "paige-ai/Virchow": (SAVE_VIRCHOW, "trident:virchow stamp:virchow stamp:virchow-full"),
    "paige-ai/Virchow2": (
        partial(SAVE_VIRCHOW, reg_tokens=4),
        "trident:virchow2 trident:virchow2-cls stamp:virchow2",
    ),
    "prov-gigapath/prov-gigapath": (
        timm_checkpoint("vit_giant_patch14_dinov2", img_size=224, patch_size=16, mlp_ratio=5.33334),
        "trident:gigapath stamp:gigapath",
    ),
    "prov-gigapath/prov-gigapath-flash": (save_gigapath_flash, "trident:gigapath-flash"),
    "bioptimus/H-optimus-0": (SAVE_H_OPTIMUS, "trident:hoptimus0 stamp:h-optimus-0"),
    "bioptimus/H-optimus-1": (SAVE_H_OPTIMUS, "trident:hoptimus1 stamp:h-optimus-1"),
    "bioptimus/H0-mini": (
        timm_checkpoint(
            "vit_base_patch14_reg4_dinov2",
            class_arguments=SWIGLU_ARGUMENTS,
            img_size=224,
            global_pool="",
        ),
        "trident:h0-mini h0-mini-full",
    ),
    "owkin/phikon": (transformers_checkpoint("vit", 768), "trident:phikon"),
    "owkin/phikon-v2": (
        transformers_checkpoint("dinov2", 1024, image_size=224, patch_size=16),
        "trident:phikon_v2",
    ),
    # The repository's own Python code is gated. This class of `transformers` has the same layout.
    "histai/hibou-L": (
        transformers_checkpoint("dinov2_with_registers", 1024, patch_size=14, use_swiglu_ffn=True),
        "trident:hibou_l",
    ),
    "kaiko-ai/midnight": (
        transformers_checkpoint("dinov2", 1536, image_size=518, use_swiglu_ffn=True),
        "trident:midnight12k midnight12k-full",
    ),
    "SophontAI/OpenMidnight": (
        lambda directory: save_in_dinov2_layout(
            directory / "teacher_checkpoint_load.pt", "vit_giant_patch14_reg4_dinov2"
        ),
        "trident:openmidnight",
    ),
    "majiabo/GPFM": (
        lambda directory: save_in_dinov2_layout(directory / "GPFM.pth", "vit_large_patch14_dinov2"),
        "trident:gpfm",
    ),
    **{
        f"1aurent/{architecture}{KAIKO_SUFFIX}": (
            timm_checkpoint(architecture),
            f"trident:kaiko-{name}",
        )
        for name, architecture in {
            "vits8": "vit_small_patch8_224",
            "vits16": "vit_small_patch16_224",
            "vitb8": "vit_base_patch8_224",
            "vitb16": "vit_base_patch16_224",
            "vitl14": "vit_large_patch14_reg4_dinov2",
        }.items()
    },
    "1aurent/vit_small_patch8_224.lunit_dino": (
        timm_checkpoint("vit_small_patch8_224", preprocessing={"crop_pct": 0.9}),
        "trident:lunit-vits8",
    ),
    "Astaxanthin/KEEP": (save_keep, "stamp:keep"),
    "vinid/plip": (save_plip, "trident:plip stamp:plip"),
    "Wangyh/mSTAR": (SAVE_UNI, "stamp:mstar"),
    "Snarcy/RedDino-large": (
        timm_checkpoint("vit_large_patch14_dinov2", img_size=224, global_pool=""),
        "stamp:red-dino",
    ),
    "timm/resnet50.tv_in1k": (save_resnet50, "trident:resnet50 clam:resnet50_trunc"),
}


class Peers:
    """Imports only the encoder modules of each tool, and limits its transformers to one block."""

    def __init__(self, peer_directory, monkeypatch):
        self.get_directory, self.monkeypatch = peer_directory, monkeypatch
        self.override_arguments(timm.models.VisionTransformer, depth=1, weight_init="skip")

    def override_arguments(self, model_class, **arguments):
        initialize = model_class.__init__

        def initialize_with_overrides(model, *positional, **keywords):
            initialize(model, *positional, **keywords | arguments)

        self.monkeypatch.setattr(model_class, "__init__", initialize_with_overrides)

    def add_module(self, name, directory=None, **attributes):
        """Registers a package without running its __init__.py, or a stub."""
        module = types.ModuleType(name)
        vars(module).update(attributes, __path__=[str(directory)] if directory else [])
        self.monkeypatch.setitem(sys.modules, name, module)

    def prepare_conch(self):
        self.add_module("conch", self.get_directory("CONCH") / "conch")
        layers = importlib.import_module("conch.open_clip_custom.transformer")
        self.override_arguments(layers.TextTransformer, layers=1, vocab_size=8)
        self.override_arguments(layers.MultimodalTransformer, layers=1, output_dim=8)

    def prepare_dinov2(self):
        """torch.hub would download Meta's code, so this needs a copy beside the other peers."""
        self.add_module("dinov2", self.get_directory("dinov2") / "dinov2")
        backbones = importlib.import_module("dinov2.hub.backbones")
        networks = importlib.import_module("dinov2.models.vision_transformer")
        self.override_arguments(networks.DinoVisionTransformer, depth=1)
        self.monkeypatch.setattr(
            torch.hub, "load", lambda _, name, **__: getattr(backbones, name)(pretrained=False)
        )

    def import_trident(self):
        self.add_module("trident", self.get_directory("TRIDENT") / "trident")
        self.add_module(
            "trident.IO", get_weights_path=lambda *_: "", has_internet_connection=lambda: True
        )
        return importlib.import_module("trident.patch_encoder_models.load")

    def load_trident_encoder(self, name, **arguments):
        module = self.import_trident()
        if name == "conch_v15":
            pytest.importorskip("einops")
            zoo = importlib.import_module(f"{module.__package__}.model_zoo.conchv1_5.conchv1_5")
            self.override_arguments(zoo.VisionTransformer, depth=1)
        if name == "openmidnight":
            self.prepare_dinov2()
        encoder = module.encoder_factory(name, **arguments)
        return encoder, encoder.eval_transforms

    def import_stamp(self, module_name):
        for dependency in ("beartype", "jaxtyping", "pydantic"):
            pytest.importorskip(dependency)
        root = self.get_directory("STAMP") / "src/stamp"
        self.add_module("stamp", root)
        self.add_module("stamp.preprocessing", root / "preprocessing")
        self.add_module("uni")
        return importlib.import_module(f"stamp.preprocessing.{module_name}")

    def load_stamp_encoder(self, name):
        function_name = name.replace("-", "_")
        module = self.import_stamp(f"extractor.{function_name.replace('red_', 'red')}")
        extractor = getattr(module, function_name)(*(["main"] if name == "uni" else []))
        return extractor.model, extractor.transform

    def load_clam_encoder(self, name):
        for package in ("models", "utils"):
            self.add_module(package, self.get_directory("CLAM") / package)
        return importlib.import_module("models.builder").get_encoder(name)

    def load_encoder(self, encoder_name):
        """Returns the tool's model and its transform."""
        tool, _, name = encoder_name.rpartition(":")
        if name in ("conch", "conch_v1"):
            self.prepare_conch()
        if not tool:
            return self.load_trident_encoder(name.removesuffix("-full"), return_type="cls+mean")
        return getattr(self, f"load_{tool}_encoder")(name)


@pytest.fixture
def peers(peer_directory, tmp_path, monkeypatch):
    for name in ("TRIDENT", "STAMP", "CLAM", "CONCH"):
        peer_directory(name)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, value in {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(hub.constants, name, value)
    yield Peers(peer_directory, monkeypatch)
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    for name in list(sys.modules):
        if name.startswith(("trident.", "stamp.", "conch.", "dinov2.", "models.", "utils.")):
            del sys.modules[name]


@pytest.fixture(scope="module")
def tiles_directory(tmp_path_factory):
    return write_tiles(
        tmp_path_factory.mktemp("peers") / "tiles", [(224, 224), (256, 256), (512, 512)]
    )


@pytest.mark.parametrize("repository", REPOSITORIES)
def test_features_match_those_of_the_tool(
    peers, tiles_directory, tmp_path, monkeypatch, repository
):
    save_checkpoint, encoder_names = REPOSITORIES[repository]
    directory = create_snapshot_directory(tmp_path / "hub", repository)
    reference_model = save_checkpoint(directory)
    for variable in ("UNI_CKPT_PATH", "CONCH_CKPT_PATH"):
        monkeypatch.setenv(variable, str(directory / "pytorch_model.bin"))
    for encoder_name in encoder_names.split():
        model, transform = peers.load_encoder(encoder_name)
        expected = encode_tiles(tiles_directory, transform, model.eval())
        expected = getattr(expected, "pooler_output", expected)
        if repository.endswith(("conch", "conchv1_5", "KEEP")):
            reference = encode_tiles(tiles_directory, transform, reference_model)
            torch.testing.assert_close(reference, expected, atol=1e-4, rtol=0)
        actual, _ = extract_features(tiles_directory, tmp_path, encoder_name, "--precision", "fp32")
        assert_features_match(actual, expected, min_cosine=0.999999)


def test_dino_bloom_matches_stamp(peers, tmp_path):
    peers.prepare_dinov2()
    path = tmp_path / "dinobloom-s.pth"
    save_in_dinov2_layout(path, "vit_small_patch14_dinov2")
    weights = {f"backbone.{name}": tensor for name, tensor in torch.load(path).items()}
    torch.save({"teacher": weights | {"dino_head.weight": torch.ones(1)}}, path)
    module = peers.import_stamp("extractor.dinobloom")
    module.STAMP_CACHE_DIR = tmp_path
    extractor = module.dino_bloom()
    tiles = write_tiles(tmp_path / "tiles", [(224, 224)] * 3)
    actual, name = extract_features(tiles, tmp_path, path, "--precision", "fp32")
    assert name == "dino-bloom"
    expected = encode_tiles(tiles, extractor.transform, extractor.model.eval())
    assert_features_match(actual, expected, min_cosine=0.999999)


def test_table_has_every_name_of_the_tools(peers, peer_directory):
    rows = [line.split() for line in run_program("encoders").split("\n\n")[0].splitlines()[1:]]
    trident_names, stamp_names, clam_names = ({row[i] for row in rows} - {"-"} for i in (1, 2, 3))
    assert trident_names == set(peers.import_trident().encoder_registry)
    assert stamp_names == set(peers.import_stamp("config").ExtractorName) - {"empty"}
    clam_source = (peer_directory("CLAM") / "models/builder.py").read_text()
    assert clam_names == set(re.findall(r"model_name == '(\w+)'", clam_source))


def test_tile_geometry_is_the_one_that_trident_prescribes(peers, peer_directory):
    readme = (peer_directory("TRIDENT") / "README.md").read_text()
    pattern = r"\| `--patch_encoder \{?([^}`]+?)\}? --patch_size (\d+) --mag (\d+)`"
    expected = {
        name: f"tiles: {size} px at {10 / int(magnification):g} mpp"
        for names, size, magnification in re.findall(pattern, readme)
        for name in names.split(", ")
    }
    assert expected.keys() == peers.import_trident().encoder_registry.keys()
    for name, line in expected.items():
        assert line in run_program("encoders", f"trident:{name}").splitlines()

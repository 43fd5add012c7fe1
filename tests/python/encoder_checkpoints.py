"""Checkpoints in the layouts of the table's repositories, with one block and seeded weights.

test_encoder_peers.py loads each of them with the real class, and proves that the reference modules
here compute the same function.
"""

import json

import pytest
import torch
from encoder_checks import SWIGLU_ARGUMENTS, create_random_model, randomize_weights
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

transformers = pytest.importorskip("transformers")

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
OPENAI = {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}
COMMIT_HASH = "a" * 40


def create_snapshot_directory(cache_directory, repository):
    """Returns the directory for the files of `repository` in a Hugging Face cache."""
    root = cache_directory / f"models--{repository.replace('/', '--')}"
    (root / "refs").mkdir(parents=True)
    (root / "refs/main").write_text(COMMIT_HASH)
    (root / "snapshots" / COMMIT_HASH).mkdir(parents=True)
    return root / "snapshots" / COMMIT_HASH


def create_trunk(architecture, **arguments):
    return create_random_model(architecture, depth=1, weight_init="skip", **arguments)


def save_timm_model(directory, architecture, preprocessing=(), class_arguments=(), **arguments):
    """config.json cannot hold `class_arguments`, so the code that loads the model passes them."""
    model = create_trunk(architecture, **arguments | dict(class_arguments))
    preprocessing = {
        "input_size": [3, 224, 224],
        "interpolation": "bicubic",
        "crop_pct": 1.0,
        **IMAGENET,
        **dict(preprocessing),
    }
    config = {
        "architecture": architecture,
        "num_classes": 0,
        "model_args": arguments,
        "pretrained_cfg": preprocessing,
    }
    (directory / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    return model


def save_gigapath_flash(directory):
    return save_timm_model(
        directory,
        "vit_small_patch16_224",
        class_arguments=SWIGLU_ARGUMENTS,
        mlp_ratio=2048 / 384,
        init_values=1e-5,
    )


def save_transformers_model(directory, model_type, width, model_class=None, **arguments):
    torch.manual_seed(0)
    arguments = {"num_hidden_layers": 1, "num_attention_heads": width // 64, **arguments}
    config = transformers.AutoConfig.for_model(model_type, hidden_size=width, **arguments)
    model = randomize_weights((model_class or transformers.AutoModel).from_config(config))
    model.save_pretrained(directory)
    return model


def save_plip(directory):
    torch.manual_seed(0)
    config = transformers.CLIPConfig(
        text_config={"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8},
        vision_config={"num_hidden_layers": 1},
    )
    model = randomize_weights(transformers.CLIPModel(config))
    model.save_pretrained(directory)
    return model


class Keep(nn.Module):
    def __init__(self):
        super().__init__()
        self.visual = create_trunk("vit_large_patch16_224", init_values=1e-5)
        self.visual_head = nn.Sequential(nn.Linear(1024, 768), nn.GELU(), nn.Linear(768, 768))

    def forward(self, images):
        return functional.normalize(self.visual_head(self.visual(images)), dim=1)


def save_keep(directory):
    model = randomize_weights(Keep())
    weights = {
        name.replace(".gamma", ".weight"): value for name, value in model.state_dict().items()
    }
    save_file(weights | {"logit_scale": torch.ones(())}, directory / "model.safetensors")
    vision_config = {"img_size": 224, "patch_size": 16, "init_values": 1e-5, "num_classes": 0}
    config = {"model_type": "keep", "vision_config": vision_config, "projection_dim": 768}
    (directory / "config.json").write_text(json.dumps(config))
    return model


class Conch(nn.Module):
    """The image encoder of CONCH, or of CONCH v1.5, whose pooler has layers without biases."""

    def __init__(self, is_v15):
        super().__init__()
        self.is_v15 = is_v15
        if is_v15:
            self.trunk = create_trunk("vit_large_patch16_224", init_values=1.0)
        else:
            self.trunk = create_trunk("vit_base_patch16_224", img_size=448, dynamic_img_size=True)
        token_width, width = self.trunk.embed_dim, 768 if is_v15 else 512
        pooler = self.attn_pool_contrast = nn.Module()
        pooler.query = nn.Parameter(torch.randn(1, width))
        pooler.ln_q, pooler.ln_k = nn.LayerNorm(width), nn.LayerNorm(token_width)
        if is_v15:
            pooler.to_q = nn.Linear(width, width, bias=False)
            pooler.to_kv = nn.Linear(token_width, 2 * width, bias=False)
            pooler.to_out = nn.Linear(width, width, bias=False)
        else:
            pooler.attn = nn.MultiheadAttention(
                width, 8, kdim=token_width, vdim=token_width, batch_first=True
            )
        self.ln_contrast = nn.LayerNorm(width)

    def encode_v15_tokens(self, images):
        trunk = self.trunk
        grid = trunk.pos_embed[:, 1:].unflatten(1, (14, 14)).permute(0, 3, 1, 2)
        grid = functional.interpolate(grid, scale_factor=28.1 / 14, mode="bicubic")
        patches = (trunk.patch_embed.proj(images) + grid).flatten(2).transpose(1, 2)
        class_token = (trunk.cls_token + trunk.pos_embed[:, :1]).expand(len(images), -1, -1)
        return trunk.norm(trunk.blocks(torch.cat([class_token, patches], 1)))

    def forward(self, images):
        pooler = self.attn_pool_contrast
        query = pooler.ln_q(pooler.query).expand(len(images), 1, -1)
        if not self.is_v15:
            context = pooler.ln_k(self.trunk.forward_features(images))
            return self.ln_contrast(pooler.attn(query, context, context)[0][:, 0])
        keys, values = pooler.to_kv(pooler.ln_k(self.encode_v15_tokens(images))).chunk(2, 2)
        heads = [
            x.unflatten(2, (8, -1)).transpose(1, 2) for x in (pooler.to_q(query), keys, values)
        ]
        attention = functional.scaled_dot_product_attention(*heads)
        return self.ln_contrast(pooler.to_out(attention.flatten(1)))


def save_conch(directory):
    model = randomize_weights(Conch(is_v15=False))
    weights = {f"visual.{name}": tensor for name, tensor in model.state_dict().items()}
    unused_weights = {"visual.proj_contrast": torch.eye(512), "logit_scale": torch.ones(())}
    torch.save(weights | unused_weights, directory / "pytorch_model.bin")
    (directory / "meta.yaml").touch()
    return model


def save_conch_v15(directory):
    model = randomize_weights(Conch(is_v15=True))
    torch.save(model.state_dict(), directory / "pytorch_model_vision.bin")
    (directory / "meta.yaml").touch()
    return model


def save_in_dinov2_layout(path, architecture, **arguments):
    """Uses the names of Meta's code, whose position embeddings have a row for the class token."""
    model = create_trunk(architecture, img_size=224, **arguments)
    weights = {"mask_token": torch.zeros(1, model.embed_dim)}
    renamings = {"reg_token": "register_tokens"}
    if hasattr(model.blocks[0].mlp, "gate_last"):
        renamings |= {"mlp.fc1": "mlp.w12", "mlp.fc2": "mlp.w3"}
    for name, tensor in model.state_dict().items():
        for old_part, new_part in renamings.items():
            name = name.replace(old_part, new_part)
        weights[name] = tensor
    if model.no_embed_class:
        class_position = torch.randn(1, 1, model.embed_dim)
        weights["pos_embed"] = torch.cat([class_position, weights["pos_embed"]], 1)
        weights["cls_token"] = weights["cls_token"] - class_position
    torch.save(weights, path)
    return model

"""Compares the features of `slideaug extract` with those of a PyTorch model."""

import os
from pathlib import Path

import h5py
import pytest
import torch
from images import create_image
from PIL import Image
from program import run_program

timm = pytest.importorskip("timm")

SWIGLU_ARGUMENTS = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}


def write_tiles(directory, sizes):
    """Writes one tile per (width, height). They are real tissue if there is test data."""
    directory.mkdir()
    root = os.environ.get("SLIDEAUG_TEST_DATA")
    paths = sorted(Path(root, "tiles/osteosarcoma").rglob("*.jp*g")) if root else None
    for index, size in enumerate(sizes):
        image = Image.open(paths[index]).crop((0, 0, *size)) if root else create_image(*size, index)
        image.save(directory / f"{index}.png")
    return directory


def encode_tiles(tiles_directory, transform, encode):
    batch = torch.stack([transform(Image.open(path)) for path in sorted(tiles_directory.iterdir())])
    with torch.no_grad():
        return encode(batch)


def extract_features(tiles_directory, output_directory, encoder, *flags):
    """Returns the features, and the encoder name that the bag records."""
    bag_path = output_directory / "bags" / f"{tiles_directory.name}.h5"
    bag_path.unlink(missing_ok=True)
    run_program("extract", tiles_directory, "--encoder", encoder, "--out", bag_path.parent, *flags)
    with h5py.File(bag_path) as file:
        return torch.from_numpy(file["features"][()]), file["features"].attrs["encoder"]


def assert_features_match(actual, expected, min_cosine=0.9999):
    """Also bounds the error relative to the centered features.

    An untrained network gives all tiles nearly the same features, so the cosine alone is weak.
    """
    assert actual.shape == expected.shape
    cosine = torch.cosine_similarity(actual, expected).min()
    print(f"minimum cosine {cosine:.7f}")
    assert cosine > min_cosine
    relative_tolerance = (2 - 2 * min_cosine) ** 0.5
    assert (actual - expected).norm() < relative_tolerance * (expected - expected.mean(0)).norm()


def randomize_weights(model):
    """Randomizes gains, biases, statistics and embeddings, whose initial values hide errors."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and name.endswith(("weight", "gamma", "lambda1", "var")):
            tensor.uniform_(0.5, 1.1)
        elif tensor.ndim == 1:
            tensor.normal_(0, 0.05)
        elif name.endswith(("token", "tokens", "qkv.weight", "q_proj.weight", "k_proj.weight")):
            tensor.normal_(0, 0.06)
        elif name.endswith(("pos_embed", "position_embeddings", "position_embedding.weight")):
            tensor.normal_(0, 0.5)
    return model.eval().requires_grad_(False)


def create_random_model(architecture, device="cpu", **arguments):
    torch.manual_seed(0)
    with torch.device(device):
        return randomize_weights(timm.create_model(architecture, **{"num_classes": 0, **arguments}))

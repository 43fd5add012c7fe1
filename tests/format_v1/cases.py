"""The runs that have golden results.

A case takes an empty directory and a `ServerConnection`, and returns a dict of results. Its
docstring quotes the strings, hashed into random keys, that those results depend on.
"""

import csv
import os
from functools import partial
from unittest import mock

import h5py
import numpy as np
import pytest
import torch
from format_v1 import fixtures
from format_v1.fixtures import BAG_DIRECTORY, STORED_DIRECTORY, STYLE_DIRECTORY, TILE_DIRECTORY
from format_v1.golden import Floats, Pixels
from format_v1.packing import restore_file
from PIL import Image
from program import augment_rows, run_program, run_trainer
from safetensors import safe_open
from safetensors.numpy import load_file

TILE_VIEWS = (
    *("original", "rotation", "elastic", "affine", "blur"),
    *("colour", "hed", "stain", "macenko", "reinhard"),
)
TILE_PATHS = [TILE_DIRECTORY / f"0{index}.png" for index in range(3)]
# For results of training and for features of transformed tiles, which both amplify rounding errors.
AMPLIFIED_TOLERANCE = 2e-3
# The tensors of each architecture that start at zero, and therefore hold only the updates.
UPDATED_TENSORS = {
    "whitened-mlp": "correction.output",
    "conditional-mlp": "correction.output",
    "paired-mlp": "paired.output.weight",
    "adain": "decoder.0.bias",
    "adain-student": "decoder.0.bias",
}

# Metadata that later versions added.
ADDED_METADATA_KEYS = ("command_digest", "input_digest", "input_identity", "feature_subspace")
ADDED_COORDS_ATTRIBUTES = ("patch_level", "level0_magnification", "target_magnification")
FIRST_BAG_PATH = BAG_DIRECTORY / "train/00.h5"


def get_bag_key_flags():
    return fixtures.get_key_flags(fixtures.read_v1_bag_key(FIRST_BAG_PATH))


def read_rows(bag_index=0):
    with h5py.File(BAG_DIRECTORY / f"train/{bag_index:02}.h5") as file:
        return file["features"][()]


def read_images(paths):
    return np.stack([Image.open(path) for path in sorted(paths)])


def read_table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def get_file_identity(path):
    return path.stat().st_ino, path.stat().st_mtime_ns


def create_client(server):
    return pytest.importorskip("slideaug").Client(
        server.address, token=server.token_path.read_text()
    )


def describe_model_file(path):
    """Returns a safetensors file's metadata, and the type and shape of each tensor."""
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    results = {
        key: Floats(np.array(float(value))) if key.startswith("held_out") else value
        for key, value in sorted(metadata.items())
        if key not in ADDED_METADATA_KEYS
    }
    results["tensors"] = {
        name: f"{tensor.dtype}{list(tensor.shape)}" for name, tensor in load_file(path).items()
    }
    return results


def describe_predictions(path, tolerance):
    """Returns the rows of a predictions.csv, with the scores as log-odds."""
    rows = read_table(path)
    log_odds = np.array([np.log(float(row.pop("p_b")) / float(row.pop("p_a"))) for row in rows])
    return {
        "columns": list(rows[0]),
        "rows": [",".join(row.values()) for row in rows],
        "log_odds": Floats(log_odds, tolerance),
    }


def add_prefix(prefix, results):
    return {f"{prefix}.{name}": result for name, result in results.items()}


def augment_with_command(directory, server, model):
    """Covers the default bag key of 0.3.0 and, with views, "view" and "draw"."""
    rows = read_rows()
    flags = (*server.flags, "--model", model, "--seed", 7, "--epoch", 2, *get_bag_key_flags())
    # The offsets from the input make the tolerance relative to the effect of the augmentation.
    return {"offsets": Floats(augment_rows(rows, *flags) - rows)}


def augment_with_unet(directory, server):
    rows = read_rows()
    model_path = restore_file(STORED_DIRECTORY / "unet.safetensors", directory / "unet.safetensors")
    flags = ("--model", model_path, "--device", server.device, *fixtures.FP32_FLAGS)
    augmented_rows = augment_rows(
        rows, *flags, "--seed", 7, "--view", "colour", *get_bag_key_flags()
    )
    model_path.unlink()  # It takes 240 MB.
    return {"offsets": Floats(augmented_rows - rows)}


def augment_with_python_client(directory, server):
    """Covers explicit and default keys, and "view" and "draw" per bag and per row."""
    client, rows = create_client(server), read_rows()
    randomness = {"seed": 7, "key": fixtures.read_v1_bag_key(FIRST_BAG_PATH)}
    requests = {
        "default_key": {},
        "explicit_key": {"key": "slide-1", "epoch": 3},
        "schedule": {"strength": 0.6, "steps": 10},
    }
    view_requests = {
        "view_per_row": {"view_per_row": True},
        "view_subset": {"view_per_row": True, "views": "style,colour"},
    }
    results = {}
    for model in ("whitened-mlp", "conditional-mlp", "paired-mlp"):
        model_requests = requests if model == "whitened-mlp" else requests | view_requests
        for name, options in model_requests.items():
            augmented_rows = client.augment_bag(rows, model, **randomness | options)
            results[f"{model}.{name}"] = Floats(augmented_rows - rows)
        selected_views = []
        for epoch in range(12):
            client.augment_bag(rows, model, epoch=epoch, **randomness)
            selected_views.append(client.accepted.view)
        results[f"{model}.view_by_epoch"] = selected_views
        results[f"{model}.digest"] = client.accepted.model.digest
    return results


def sample_server_bag(directory, server):
    """Covers "sample" and the default key of a bag below --data-root."""
    output_path = directory / "sample.h5"
    flags = ("--remote", "--sample", 5, "--model", "paired-mlp", "--seed", 7, "--out", output_path)
    run_program("augment", "bags/train/00.h5", *server.flags, *flags, *get_bag_key_flags())
    with h5py.File(output_path) as file:
        return {"coords": file["coords"][()].tolist(), "features": Floats(file["features"][()])}


def sample_server_slide(directory, server):
    """Covers "sample", "again" and the file stem as the default key of a slide."""
    views = ["original", "hed", "hed", "style", "style"]
    embedding = create_client(server).embed_slide(
        fixtures.SLIDE_PATH.name,
        views=views,
        style_model="adain",
        content_size=32,
        seed=7,
        key=fixtures.SLIDE_PATH.stem,
        sample=4,
        size=32,
        min_tissue=0,
    )
    return {
        "coords": embedding.coords.tolist(),
        "parameters": embedding.parameters.tolist(),
        "features": Floats(embedding.features, AMPLIFIED_TOLERANCE),
    }


def stylize_with_command(directory, server, model):
    """Covers the choice among the styles of the server's bank."""
    flags = ("--model", model, "--seed", 7, "--content-size", 128, "--out", directory)
    run_program(
        "stylize", TILE_DIRECTORY, *server.flags, *flags, *fixtures.get_key_flags("index-only")
    )
    return {"pixels": Pixels(read_images(directory.iterdir())[:6])}


def apply_tile_views(directory, server):
    """Covers each view's name, "" (the elastic field) and the choice among a request's styles."""
    client, tiles = create_client(server), read_images(TILE_PATHS)
    randomness = {"seed": 7, "key": "slide-1", "epoch": 2}
    results = {}
    for view in TILE_VIEWS:
        embedding = client.embed_slide(tiles, views=view, **randomness)
        results[f"{view}.parameters"] = embedding.parameters.tolist()
        results[f"{view}.pixels"] = Pixels(client.stylize_tiles(tiles, view=view, **randomness))
    styles = list(read_images(STYLE_DIRECTORY.iterdir()))
    results["style.pixels"] = Pixels(
        client.stylize_tiles(
            tiles, "adain", styles=styles, alpha=0.7, content_size=64, **randomness
        )
    )
    return results


def augment_with_python_wrappers(directory, server):
    """Covers " on rank " and the other keys that the dataset wrappers derive."""
    slideaug, client = pytest.importorskip("slideaug"), create_client(server)
    bags = np.stack([read_rows(bag_index) for bag_index in range(2)])
    options = {"seed": 7, "model": "whitened-mlp"}
    results = {}
    for rank in ("0", "3"):
        with mock.patch.dict(os.environ, RANK=rank):
            dataset = slideaug.AugmentedBags(bags, client, **options)
            prefetcher = slideaug.Prefetcher(bags, client, **options)
            outputs = {
                "dataset": [[dataset[0], dataset[1]] for _ in range(2)],
                "prefetcher": [list(prefetcher) for _ in range(2)],
            }
            dataset.set_epoch(5)
            outputs["dataset_with_epoch"] = [dataset[0], dataset[1]]
            for name, augmented_bags in outputs.items():
                results[f"rank{rank}.{name}"] = Floats(np.array(augmented_bags) - bags)
            torch.manual_seed(7)
            transform = slideaug.Stylize(client, view="colour")
            results[f"rank{rank}.stylize"] = Pixels(transform(read_images(TILE_PATHS[:1])))
    return results


def import_style_model(directory, server):
    model_path = directory / "adain.safetensors"
    run_program(*fixtures.IMPORT_COMMAND, "--out", model_path)
    tensors = {name: Floats(tensor) for name, tensor in load_file(model_path).items()}
    return describe_model_file(model_path) | tensors


def build_style_bank(directory, server):
    bank_path = directory / "bank.styles"
    run_program(*fixtures.STYLE_BANK_COMMAND, "--out", bank_path)
    tensors = load_file(bank_path)
    return describe_model_file(bank_path) | {
        "names": tensors["names"].tobytes().decode(),
        "statistics": Floats(tensors["statistics"], AMPLIFIED_TOLERANCE),
    }


def extract_bag(directory, server, bag_name):
    """Covers every dataset and attribute of a bag, "again", and the input's name as its key."""
    key_flags = fixtures.get_key_flags(bag_name.removesuffix(".h5"))
    run_program(*fixtures.EXTRACT_COMMANDS[bag_name], *key_flags, "--out", directory)
    results = {}

    def record_node(name, node):
        for key, value in node.attrs.items():
            if name != "coords" or key not in ADDED_COORDS_ATTRIBUTES:
                results[f"{name}@{key}"] = np.asarray(value).tolist()
        if name == "features":
            results[name] = Floats(node[()])
        elif name.endswith("/features"):
            results[name.replace("/", ".")] = Floats(node[()], AMPLIFIED_TOLERANCE)
        elif isinstance(node, h5py.Dataset):
            results[name] = (node.asstr() if name == "tiles" else node)[()].tolist()

    with h5py.File(directory / bag_name) as file:
        record_node("", file)
        file.visititems(record_node)
    return results


def resume_extraction(directory, server, bag_name):
    """`extract` keeps a bag only if its recipe, with `encoder_input`, matches the command."""
    bag_path = restore_file(STORED_DIRECTORY / bag_name, directory / bag_name)
    identity = get_file_identity(bag_path)
    run_program(*fixtures.EXTRACT_COMMANDS[bag_name], "--out", directory)
    assert get_file_identity(bag_path) == identity, f"extract replaced {bag_name}"
    return {}


def train_model(directory, server, architecture, resume):
    """Covers "training", "validation", "style" and the choice of held-out data.

    Resuming also covers the checkpoint's fingerprint, metadata and tensor names.
    """
    model_path = directory / f"{architecture}.safetensors"
    if resume:
        checkpoint_name = f"{model_path.name}.checkpoint"
        restore_file(STORED_DIRECTORY / checkpoint_name, directory / checkpoint_name)
    fixtures.train_model(architecture, model_path, fixtures.CHECKPOINT_STEP_COUNTS[architecture])
    updates = load_file(model_path)[UPDATED_TENSORS[architecture]].flatten()[:512]
    return describe_model_file(model_path) | {"updates": Floats(updates, AMPLIFIED_TOLERANCE)}


def write_checkpoint(directory, server):
    """Covers the layout of a new checkpoint and the initial weights.

    Errors and updates are excluded: they depend on the signs of the principal axes, which LAPACK
    does not define.
    """
    model_path = directory / "model.safetensors"
    fixtures.train_model("conditional-mlp", model_path, 8, *fixtures.SINGLE_STEP_FLAGS)
    checkpoint_path = directory / "model.safetensors.checkpoint"
    results = describe_model_file(checkpoint_path)
    del results["first_error"], results["best_error"]
    return results | {"initial_weights": Floats(load_file(checkpoint_path)["best.input"][:16])}


def assign_folds(directory, server):
    """Covers "folds" and "validation"."""
    flags = ("--labels", fixtures.INPUT_DIRECTORY / "labels.csv", "--folds", 3, "--fold-seed", 7)
    run_trainer("folds", BAG_DIRECTORY, *flags, "--out", directory)
    return {path.name: path.read_text() for path in sorted(directory.glob("splits_*.csv"))}


def describe_trainer_output(output_directory, tolerance):
    """Returns the predictions, the report columns and each classifier's fingerprint."""
    results = describe_predictions(output_directory / "predictions.csv", tolerance)
    for name in ("runs.csv", "summary.csv"):
        results[name] = list(read_table(output_directory / name)[0])
    for path in sorted(output_directory.glob("runs/*/*.safetensors")):
        with safe_open(path, "np") as file:
            results[str(path.relative_to(output_directory))] = file.metadata()["fingerprint"]
    return results


def run_mil_study(directory, server):
    """Covers "fold ", "labels", "order", "partner", "training" and the hashed method text."""
    # A method text of more than 61 characters is hashed into its directory name.
    long_method = "patch:" + ":".join(["original", "colour", "rotation", "style"] * 2)
    methods = f"none,noise:0.3,dropout:0.25,mixup:0.5,pseudo-bags:2,{long_method},augdiff:per-row"
    flags = ("--augment", methods, "--fractions", 0.5, "--repeats", 2, "--model", "paired-mlp")
    run_trainer(*fixtures.MIL_COMMAND, *flags, *server.flags, "--out", directory)
    return describe_trainer_output(directory, AMPLIFIED_TOLERANCE)


def train_tile_classifiers(directory, server):
    """Covers "batch", "styles" and "order"."""
    # The method text is part of the fingerprint, so the styles' path must be relative.
    flags = ("--augment", "style:share=1:styles=styles", "--model", "adain-student")
    run_trainer(
        *(*fixtures.TILES_COMMAND, *flags, *server.flags, "--out", directory),
        cwd=fixtures.INPUT_DIRECTORY,
    )
    return describe_trainer_output(directory, AMPLIFIED_TOLERANCE)


def predict_with_mil_model(directory, server, architecture):
    file_name = f"{architecture}.safetensors"
    model_path = restore_file(STORED_DIRECTORY / file_name, directory / file_name)
    flags = ("--model", model_path, "--out", directory, *fixtures.CPU_FLAGS)
    run_trainer("predict", BAG_DIRECTORY, *flags)
    return describe_predictions(directory / "predictions.csv", 1e-4)


def reuse_finished_classifier(directory, server, command, file_name):
    """The trainer reads a finished model, and does not retrain it, if its fingerprint matches."""
    model_path = fixtures.get_classifier_path(directory, "none")
    identity = get_file_identity(restore_file(STORED_DIRECTORY / file_name, model_path))
    run_trainer(*command, "--augment", "none", "--out", directory)
    assert get_file_identity(model_path) == identity, f"the trainer replaced {file_name}"
    return describe_trainer_output(directory, 1e-4)


def resume_classifier_training(directory, server, kind):
    command, method = fixtures.SERVED_TRAINER_RUNS[kind]
    model_path = fixtures.get_classifier_path(directory, method)
    restore_file(
        STORED_DIRECTORY / f"{kind}.safetensors.checkpoint",
        model_path.with_name(f"{model_path.name}.checkpoint"),
    )
    run_trainer(*command, "--augment", method, *server.flags, "--out", directory)
    results = describe_trainer_output(directory, AMPLIFIED_TOLERANCE)
    return results | add_prefix("model", describe_model_file(model_path))


# Cases whose results must not depend on the device that serves them.
SERVING_CASES = {
    **{
        f"augment-{model}": partial(augment_with_command, model=model)
        for model in ("whitened-mlp", "conditional-mlp", "paired-mlp")
    },
    "augment-unet": augment_with_unet,
    "augment-python": augment_with_python_client,
    "sample-bag": sample_server_bag,
    "sample-slide": sample_server_slide,
    "stylize-adain": partial(stylize_with_command, model="adain"),
    "stylize-adain-student": partial(stylize_with_command, model="adain-student"),
    "tile-views": apply_tile_views,
}
# Training draws from the device's own generator, so its results hold only for the CPU.
CPU_CASES = {
    "python-wrappers": augment_with_python_wrappers,
    "import-adain": import_style_model,
    "style-bank": build_style_bank,
    "extract-slide": partial(extract_bag, bag_name="slide.h5"),
    "extract-tiles": partial(extract_bag, bag_name="tiles.h5"),
    "resume-extract-slide": partial(resume_extraction, bag_name="slide.h5"),
    "resume-extract-tiles": partial(resume_extraction, bag_name="tiles.h5"),
    "write-checkpoint": write_checkpoint,
    **{
        f"train-{architecture}": partial(train_model, architecture=architecture, resume=False)
        for architecture in ("adain", "adain-student")
    },
    **{
        f"resume-{architecture}": partial(train_model, architecture=architecture, resume=True)
        for architecture in fixtures.CHECKPOINT_STEP_COUNTS
    },
    "folds": assign_folds,
    "train-mil": run_mil_study,
    "train-tile-classifier": train_tile_classifiers,
    **{
        f"predict-{architecture}": partial(predict_with_mil_model, architecture=architecture)
        for architecture in fixtures.MIL_ARCHITECTURES
    },
    "reuse-mil": partial(
        reuse_finished_classifier, command=fixtures.MIL_COMMAND, file_name="amil.safetensors"
    ),
    "reuse-tile-classifier": partial(
        reuse_finished_classifier,
        command=fixtures.TILES_COMMAND,
        file_name="tile-classifier.safetensors",
    ),
    **{
        f"resume-{kind}": partial(resume_classifier_training, kind=kind)
        for kind in fixtures.SERVED_TRAINER_RUNS
    },
}

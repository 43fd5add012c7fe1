"""Writes the synthetic inputs, the stored files and the golden results with slideaug 0.3.0.

SLIDEAUG=PROGRAM PYTHONPATH=.:tests:tests/python python -m format_v1.generate [STAGE ...]

PROGRAM is the 0.3.0 `slideaug` executable, and the interpreter has the 0.3.0 Python client.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import h5py
import numpy as np
import tifffile
import torch
from format_v1 import fixtures
from format_v1.cases import CPU_CASES, SERVING_CASES
from format_v1.fixtures import INPUT_DIRECTORY, STORED_DIRECTORY
from format_v1.golden import write_golden
from format_v1.packing import pack_file
from PIL import Image
from program import run_program, run_trainer, run_trainer_expecting_failure, run_unchecked
from safetensors.numpy import save_file

from bench.strap import Strap, create_decoder, create_encoder

PATIENT_COUNT = 16
ROW_COUNT = 12
FEATURE_COUNT = 16
# More than the 8 styles that the trainer sends per call, so that it has to sample them.
STYLE_COUNT = 12
# The optical densities of haematoxylin and eosin.
STAIN_MATRIX = np.array([[0.56, 0.72, 0.41], [0.22, 0.8, 0.56]])


def recreate_directory(directory):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)


def generate_tissue_image(rng, width, height, haematoxylin_scale=1):
    concentrations = rng.uniform(0, 1, (height // 8, width // 8, 2)) * [haematoxylin_scale, 1]
    pixels = (240 * np.exp(-concentrations @ STAIN_MATRIX)).astype(np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def write_images(rng):
    fixtures.TILE_DIRECTORY.mkdir()
    for index in range(PATIENT_COUNT):
        tile = generate_tissue_image(rng, 32, 32, haematoxylin_scale=1 + index % 2)
        tile.save(fixtures.TILE_DIRECTORY / f"{index:02}.png")
    fixtures.STYLE_DIRECTORY.mkdir()
    for index in range(STYLE_COUNT):
        style = Image.fromarray(rng.integers(0, 256, (2, 2, 3), np.uint8))
        style = style.resize((32, 32), Image.Resampling.BILINEAR)
        style.save(fixtures.STYLE_DIRECTORY / f"{index:02}.png")
    tifffile.imwrite(
        fixtures.SLIDE_PATH,
        np.asarray(generate_tissue_image(rng, 128, 96)),
        tile=(32, 32),
        compression="zlib",
        resolution=(20_000, 20_000),
        resolutionunit="CENTIMETER",
    )


def write_bags(rng):
    """Writes bags whose views are simple functions of their parameters, and the label tables."""
    basis = rng.normal(size=(4, FEATURE_COUNT))
    style_offsets = rng.normal(size=(3, FEATURE_COUNT))
    label_rows, split_rows = ["slide_id,label"], ["slide_id,label,split"]
    for index in range(PATIENT_COUNT):
        rows = np.abs(rng.normal(size=(ROW_COUNT, 4)) @ basis)
        rows += rng.normal(0, 0.1, rows.shape)
        rows[::3, index % 2] += 3
        colours = rng.uniform([0.65, 0.5], [1.35, 1.5], (ROW_COUNT, 2))
        rotations = rng.integers([4, 2], size=(ROW_COUNT, 2))
        style_indices = rng.integers(3, size=ROW_COUNT)
        style_parameters = np.column_stack([style_indices, np.ones(ROW_COUNT)])
        views = {
            "colour": (rows * colours[:, :1], colours),
            "rotation": (rows + 0.2 * rotations.sum(1, keepdims=True), rotations),
            "style": (rows + style_offsets[style_indices], style_parameters),
        }
        split = "train" if index < 8 else "val" if index < 12 else "test"
        bag_path = fixtures.BAG_DIRECTORY / split / f"{index:02}.h5"
        bag_path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(bag_path, "w") as file:
            file.attrs["slideaug_format"] = 1
            file["features"] = rows.astype(np.float32)
            file["coords"] = rng.integers(9999, size=(ROW_COUNT, 2))
            for view, (features, parameters) in views.items():
                group = file.create_group(f"views/{view}")
                group.attrs["view"] = view
                group["features"] = features.astype(np.float32)
                group["parameters"] = parameters.astype(np.float32)
        label_rows.append(f"{index:02},{'ab'[index % 2]}")
        split_rows.append(f"{label_rows[-1]},{split}")
    (INPUT_DIRECTORY / "labels.csv").write_text("\n".join(label_rows) + "\n")
    (INPUT_DIRECTORY / "splits.csv").write_text("\n".join(split_rows) + "\n")


def write_encoder(rng):
    """Writes a ResNet of one block with timm's tensor names, for `extract` and for `tiles`."""
    tensors = {}
    for prefix, index in (("", 1), ("layer1.0.", 1), ("layer1.0.", 2)):
        input_channel_count, kernel_size = (FEATURE_COUNT, 3) if prefix else (3, 7)
        shape = (FEATURE_COUNT, input_channel_count, kernel_size, kernel_size)
        tensors[f"{prefix}conv{index}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        for name in ("weight", "running_var"):
            tensors[f"{prefix}bn{index}.{name}"] = rng.uniform(0.5, 1.1, FEATURE_COUNT)
        for name in ("bias", "running_mean"):
            tensors[f"{prefix}bn{index}.{name}"] = rng.normal(0, 0.05, FEATURE_COUNT)
    fixtures.ENCODER_DIRECTORY.mkdir()
    save_file(
        {name: tensor.astype(np.float32) for name, tensor in tensors.items()},
        fixtures.ENCODER_DIRECTORY / "model.safetensors",
    )
    preprocessing = {
        "input_size": [3, 32, 32],
        "interpolation": "bicubic",
        "mean": [0.7, 0.58, 0.7],
        "std": [0.21, 0.23, 0.18],
    }
    config = {"architecture": "resnet18", "pretrained_cfg": preprocessing}
    (fixtures.ENCODER_DIRECTORY / "config.json").write_text(json.dumps(config) + "\n")


def write_inputs(work_directory):
    recreate_directory(INPUT_DIRECTORY)
    rng = np.random.default_rng(0)
    write_images(rng)
    write_bags(rng)
    write_encoder(rng)
    network = Strap(create_encoder((8, 0, 12)), create_decoder(12, (8, 0, 3))).randomize_weights()
    with torch.no_grad():  # Keeps the output away from the clamping limits.
        network.decoder[-1].weight *= 0.3
        network.decoder[-1].bias += 0.5
    network.save_weights(INPUT_DIRECTORY)


def write_models(work_directory):
    run_program(*fixtures.IMPORT_COMMAND, "--out", fixtures.TEACHER_PATH)
    run_program(*fixtures.STYLE_BANK_COMMAND, "--out", fixtures.STYLE_BANK_PATH)
    for architecture in ("whitened-mlp", "conditional-mlp", "paired-mlp", "adain-student", "unet"):
        model_path = work_directory / f"{architecture}.safetensors"
        fixtures.train_model(architecture, model_path, 1 if architecture == "unet" else 200)
        if architecture == "adain-student":
            shutil.copy(model_path, STORED_DIRECTORY)
        elif architecture == "unet":
            # Residual branches start at zero. The minimum deviation makes them affect the output.
            pack_file(model_path, STORED_DIRECTORY, max_element_count=128, min_deviation=0.02)
        else:
            pack_file(model_path, STORED_DIRECTORY)


def write_checkpoints(work_directory):
    for architecture, step_count in fixtures.CHECKPOINT_STEP_COUNTS.items():
        model_path = work_directory / f"checkpoints/{architecture}.safetensors"
        # After the second step every layer has non-zero optimizer moments. A paired run that stops
        # this early writes its checkpoint and then fails its quality check.
        for _ in range(2):
            fixtures.train_model(
                architecture, model_path, step_count, *fixtures.SINGLE_STEP_FLAGS, run=run_unchecked
            )
        checkpoint_path = model_path.with_name(f"{model_path.name}.checkpoint")
        pack_file(checkpoint_path, STORED_DIRECTORY, max_element_count=512)


def write_classifiers(work_directory):
    runs = {name: (*fixtures.MIL_COMMAND, "--arch", name) for name in fixtures.MIL_ARCHITECTURES}
    for name, command in (runs | {"tile-classifier": fixtures.TILES_COMMAND}).items():
        run_trainer(*command, "--augment", "none", "--out", work_directory / name)
        trained_path = fixtures.get_classifier_path(work_directory / name, "none")
        model_path = trained_path.rename(work_directory / f"{name}.safetensors")
        if name in ("gated", "dsmil"):
            pack_file(model_path, STORED_DIRECTORY)
        else:
            shutil.copy(model_path, STORED_DIRECTORY)


def write_classifier_checkpoints(work_directory):
    """The trainer writes a checkpoint when a call fails, which the server's rate limit causes."""
    # Each rate admits the calls that precede training and those of a few steps.
    for kind, max_rate in (("mil", 16), ("tile-classifier", 3)):
        command, method = fixtures.SERVED_TRAINER_RUNS[kind]
        output_directory = work_directory / f"interrupted-{kind}"
        limit_flags = ("--max-rate", max_rate)
        with fixtures.start_server(work_directory, "cpu", *limit_flags) as server:
            flags = ("--augment", method, *server.flags, "--retry-for", 0)
            run_trainer_expecting_failure(*command, *flags, "--out", output_directory)
        (checkpoint_path,) = output_directory.glob("runs/*/*.checkpoint")
        checkpoint_path = checkpoint_path.rename(work_directory / f"{kind}.safetensors.checkpoint")
        pack_file(checkpoint_path, STORED_DIRECTORY)


def write_stored_files(work_directory):
    recreate_directory(STORED_DIRECTORY)
    write_models(work_directory)
    write_checkpoints(work_directory)
    for command in fixtures.EXTRACT_COMMANDS.values():
        run_program(*command, "--out", STORED_DIRECTORY)
    write_classifiers(work_directory)
    write_classifier_checkpoints(work_directory)


def write_golden_results(work_directory):
    results_by_case = {}
    with fixtures.start_server(work_directory, "cpu") as server:
        for name, run_case in (SERVING_CASES | CPU_CASES).items():
            case_directory = work_directory / name
            case_directory.mkdir()
            results_by_case[name] = run_case(case_directory, server)
    write_golden(results_by_case)


STAGES = {"inputs": write_inputs, "stored": write_stored_files, "golden": write_golden_results}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", choices=list(STAGES), help="Defaults to all stages")
    args = parser.parse_args()
    if not fixtures.is_reference_program():
        parser.error(f"SLIDEAUG must be version {fixtures.REFERENCE_VERSION}")
    for stage in args.stages or STAGES:
        with tempfile.TemporaryDirectory() as work_directory:
            STAGES[stage](Path(work_directory))


if __name__ == "__main__":
    main()

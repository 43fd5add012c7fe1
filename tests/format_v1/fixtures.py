"""Locates the fixtures, and defines the commands that both write and resume them."""

import os
import secrets
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from format_v1.packing import restore_file
from program import Server, run_program

REFERENCE_VERSION = "0.3.0"

INPUT_DIRECTORY = Path(__file__).parent / "inputs"
STORED_DIRECTORY = Path(__file__).parent / "stored"
BAG_DIRECTORY = INPUT_DIRECTORY / "bags"
TILE_DIRECTORY = INPUT_DIRECTORY / "tiles"
STYLE_DIRECTORY = INPUT_DIRECTORY / "styles"
ENCODER_DIRECTORY = INPUT_DIRECTORY / "encoder"
SLIDE_PATH = INPUT_DIRECTORY / "slide.tiff"
TEACHER_PATH = STORED_DIRECTORY / "adain.safetensors"
STUDENT_PATH = STORED_DIRECTORY / "adain-student.safetensors"
STYLE_BANK_PATH = STORED_DIRECTORY / "bank.styles"

SERVED_MODELS = ("whitened-mlp", "conditional-mlp", "paired-mlp", "adain", "adain-student")
MIL_ARCHITECTURES = ("amil", "gated", "lossattn", "dsmil")
FIRST_TRIAL = "labels-1_fold-0_repeat-0"

CPU_FLAGS = ("--device", "cpu")
FP32_FLAGS = ("--precision", "fp32")
# The time limit expires during the first step, so training writes a checkpoint after that step.
SINGLE_STEP_FLAGS = ("--minutes", 1e-9)
IMPORT_COMMAND = (
    *("import-adain", "--encoder", INPUT_DIRECTORY / "encoder.pth"),
    *("--decoder", INPUT_DIRECTORY / "decoder.pth"),
)
STYLE_BANK_COMMAND = ("style-bank", STYLE_DIRECTORY, "--model", TEACHER_PATH, *CPU_FLAGS)

# The trainer rejects a denoiser that was trained on its test split.
_DENOISER_COMMAND = ("train-denoiser", BAG_DIRECTORY / "train")
_STYLE_TRAINING_FLAGS = (
    *("--tiles", TILE_DIRECTORY, "--styles", STYLE_DIRECTORY),
    *("--batch", 2, "--crop", 32),
)
TRAINING_COMMANDS = {
    "whitened-mlp": (*_DENOISER_COMMAND, "--arch", "mlp"),
    "conditional-mlp": (*_DENOISER_COMMAND, "--arch", "mlp", "--conditional"),
    "paired-mlp": _DENOISER_COMMAND,
    "unet": (*_DENOISER_COMMAND, "--arch", "unet", "--conditional"),
    "adain": (
        *("train-style", "--encoder", INPUT_DIRECTORY / "encoder.pth", "--depth", 2),
        *_STYLE_TRAINING_FLAGS,
    ),
    "adain-student": ("distill-style", "--teacher", TEACHER_PATH, *_STYLE_TRAINING_FLAGS),
}
# The step count of the run that each stored checkpoint belongs to.
CHECKPOINT_STEP_COUNTS = {
    "whitened-mlp": 8,
    "conditional-mlp": 8,
    "paired-mlp": 30,
    "adain": 8,
    "adain-student": 8,
}

_EXTRACT_FLAGS = ("--encoder", ENCODER_DIRECTORY, "--seed", 7, *CPU_FLAGS, *FP32_FLAGS)
# Keyed by the name of the bag that the command writes.
EXTRACT_COMMANDS = {
    "slide.h5": (
        *("extract", SLIDE_PATH, *_EXTRACT_FLAGS, "--epoch", 2, "--views", "all,hed,hed,style"),
        *("--size", 32, "--min-tissue", 0, "--region", "32,0,96,64"),
        *("--model", STUDENT_PATH, "--style", STYLE_BANK_PATH, "--content-size", 128),
        *("--reference", TILE_DIRECTORY / "00.png"),
    ),
    "tiles.h5": ("extract", TILE_DIRECTORY, *_EXTRACT_FLAGS, "--views", "rotation"),
}

# The `split` column of splits.csv defines one fold, so each method trains one classifier.
_SINGLE_FOLD_FLAGS = (
    *("--labels", INPUT_DIRECTORY / "splits.csv", "--splits", INPUT_DIRECTORY / "splits.csv"),
    *("--seed", 7, "--epochs", 2, *CPU_FLAGS),
)
MIL_COMMAND = ("mil", BAG_DIRECTORY, *_SINGLE_FOLD_FLAGS, "--rate", 1e-3)
TILES_COMMAND = (
    *("tiles", TILE_DIRECTORY, *_SINGLE_FOLD_FLAGS),
    *("--arch", ENCODER_DIRECTORY, "--input-size", 32, "--batch", 4),
)
# Runs that need a server, as (command, augmentation method). They are keyed by the model's kind.
SERVED_TRAINER_RUNS = {
    "mil": ((*MIL_COMMAND, "--model", "paired-mlp"), "augdiff"),
    "tile-classifier": (TILES_COMMAND, "colour"),
}


def train_model(architecture, output_path, step_count, *flags, run=run_program):
    environment = dict(os.environ)
    if architecture == "adain-student":
        # distill-style has no --precision. Limited to AVX2, its teacher runs in fp32 on every CPU.
        environment["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    common_flags = ("--out", output_path, "--max-steps", step_count, "--seed", 7, *CPU_FLAGS)
    run(*TRAINING_COMMANDS[architecture], *common_flags, *flags, env=environment)


@cache
def is_reference_program():
    """Returns whether the program is the version that records the golden results."""
    return run_program("--version").strip() == REFERENCE_VERSION


def get_key_flags(key):
    """The changelog's upgrade step: passing the default key of 0.3.0, which has no --key."""
    return () if is_reference_program() else ("--key", key)


@cache
def read_v1_bag_key(bag_path):
    """Returns the key that `inspect` prints for 0.3.0, or "", the default, if it prints none."""
    return run_program("inspect", bag_path).partition("key in 0.3.0: ")[2].partition("\n")[0]


def get_classifier_path(output_directory, method):
    return output_directory / "runs" / method / f"{FIRST_TRIAL}.safetensors"


@dataclass
class ServerConnection:
    address: str
    token_path: Path
    device: str

    @property
    def flags(self):
        return ("--server", self.address, "--token-file", self.token_path)


@contextmanager
def start_server(work_directory, device, *flags):
    """Serves `SERVED_MODELS`, the encoder and the inputs in fp32, and yields a connection."""
    models_directory = work_directory / "models"
    for name in SERVED_MODELS:
        file_name = f"{name}.safetensors"
        restore_file(STORED_DIRECTORY / file_name, models_directory / file_name)
    token_path = work_directory / "token"
    token_path.write_text(secrets.token_hex(16))
    with Server(
        models_directory,
        *("--styles", STYLE_BANK_PATH, "--encoder", ENCODER_DIRECTORY),
        *("--data-root", INPUT_DIRECTORY, "--token-file", token_path),
        *("--device", device, *FP32_FLAGS, *flags),
    ) as server:
        yield ServerConnection(server.address, token_path, device)

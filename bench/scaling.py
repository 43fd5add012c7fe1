"""Measures every command's run time and peak memory on one input and on a tenfold larger one."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from bench.bags import generate_rows, train_paired_denoiser, write_bag
from bench.slides import TILE_SIZE, write_slide
from bench.table import print_table_row
from bench.timing import ProgramRunner, create_argument_parser, require_test_data

FEATURE_WIDTH = 768
TILES_PER_PATIENT = 5
TABLE_HEADER = """\
| Command | Input | Seconds | Seconds, 10x input | Peak MB | Peak MB, 10x input |
|---|---|---|---|---|---|"""

# A child's peak RSS starts at its parent's RSS, so commands run under this small interpreter.
PEAK_RSS_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


class Case(NamedTuple):
    name: str
    input_description: str
    command: tuple[object, ...]


class ResourceUsage(NamedTuple):
    elapsed_seconds: float
    peak_megabytes: float


def measure_command(*command: object) -> ResourceUsage:
    start_time = time.perf_counter()
    peak_kibibytes = subprocess.check_output(
        [sys.executable, "-S", "-c", PEAK_RSS_SCRIPT, *map(str, command)]
    )
    return ResourceUsage(time.perf_counter() - start_time, int(peak_kibibytes) * 1024 / 1e6)


def write_cohort(directory: Path, patient_count: int, tile_paths: list[Path]) -> None:
    """Writes a label table and, for each patient, a bag of 500 rows and a directory of tiles."""
    for patient in range(patient_count):
        write_bag(directory / f"bags/{patient}.h5", generate_rows(500, FEATURE_WIDTH, patient))
        tile_directory = directory / f"tiles/{patient}"
        tile_directory.mkdir(parents=True)
        for tile_index in range(TILES_PER_PATIENT):
            tile_path = tile_paths[(TILES_PER_PATIENT * patient + tile_index) % len(tile_paths)]
            shutil.copy(tile_path, tile_directory / f"{patient}-{tile_index}{tile_path.suffix}")
    label_rows = "".join(f"{patient},{patient % 2}\n" for patient in range(patient_count))
    (directory / "labels.csv").write_text(f"slide_id,label\n{label_rows}")


def generate_cases(
    program: Path, model_path: Path, server_address: str, data_directory: Path, scale: int
) -> Iterator[Case]:
    """Yields cases on inputs of `scale` times the described size, written beside `model_path`.

    The cases must run in order, because some read the output of earlier ones.
    """
    directory = model_path.parent / str(scale)
    tile_paths = sorted((data_directory / "tiles/panda").glob("*/*"))
    write_cohort(directory, 12 * scale, tile_paths)
    bags, tiles, slide = directory / "bags", directory / "tiles", directory / "slide.tiff"
    large_bag = write_bag(directory / "large.h5", generate_rows(30_000 * scale, FEATURE_WIDTH))
    tissue_tiles = [Image.open(path) for path in tile_paths[::10]]
    write_slide(slide, TILE_SIZE * round(7 * scale**0.5), tissue_tiles)

    def create_case(
        name: str, input_description: str, *arguments: object, output_name: str = ""
    ) -> Case:
        is_trainer = name.startswith("trainer")
        executable = program.with_name("slideaug-trainer") if is_trainer else program
        output_path = directory / "out" / (output_name or f"{name} {input_description}")
        command = (executable, name.split()[-1], *arguments, "--out", output_path)
        return Case(name, input_description, command)

    yield Case("inspect", "30,000 rows", (program, "inspect", large_bag))
    yield create_case("augment", "30,000 rows", large_bag, "--model", model_path)
    yield create_case("augment", "12 bags of 500 rows", bags, "--model", model_path)
    yield create_case("tiles", "49 tiles of a slide", slide)
    yield create_case("stylize", "49 tiles of a slide", slide)
    yield create_case("stylize", "60 images", tiles)
    yield create_case("extract", "49 tiles of a slide", slide, "--encoder", "resnet18")
    yield create_case("extract", "60 images", tiles, "--encoder", "resnet18")
    yield create_case("style-bank", "60 images", tiles, output_name="bank.styles")
    arguments: tuple[object, ...] = (bags, "--arch", "mlp", "--max-steps", 100)
    yield create_case(
        "train-denoiser", "12 bags, 100 steps", *arguments, output_name="denoiser.safetensors"
    )

    weights = data_directory / "adain/relu4_1_quarter"
    weight_flags = ("--encoder", weights / "encoder.pth", "--decoder", weights / "decoder.pth")
    image_flags = ("--tiles", tiles, "--styles", data_directory / "styles")
    training_flags = (*image_flags, "--batch", 2, "--crop", 48, "--max-steps", 10)
    yield create_case(
        "import-adain", "The same for both", *weight_flags, output_name="adain.safetensors"
    )
    arguments = (*weight_flags, *training_flags)
    yield create_case(
        "train-style", "60 images, 10 steps", *arguments, output_name="trained.safetensors"
    )
    arguments = ("--teacher", directory / "out/adain.safetensors", *training_flags)
    yield create_case(
        "distill-style", "60 images, 10 steps", *arguments, output_name="student.safetensors"
    )

    cohort_flags = ("--labels", directory / "labels.csv", "--folds", 2)
    trainer_flags = (*cohort_flags, "--epochs", 2, "--server", server_address)
    yield create_case("trainer folds", "12 bags", bags, *cohort_flags)
    arguments = (bags, *trainer_flags)
    yield create_case("trainer mil", "12 bags, 2 folds, 2 epochs", *arguments, output_name="mil")
    yield create_case(
        "trainer study", "The same, once", *arguments, "--repeats", 1, "--fractions", 1
    )
    classifier_path = directory / "out/mil/runs/default/labels-1_fold-0_repeat-0.safetensors"
    yield create_case("trainer predict", "12 bags", bags, "--model", classifier_path)
    yield create_case(
        "trainer tiles", "60 images at 64 px", tiles, *trainer_flags, "--input-size", 64
    )


def main() -> None:
    parser = create_argument_parser(__doc__)
    args = parser.parse_args()
    require_test_data(parser, args)
    runner = ProgramRunner(args.program, args.device, args.threads)
    with tempfile.TemporaryDirectory() as directory:
        model_path = train_paired_denoiser(runner, FEATURE_WIDTH, Path(directory))
        with runner.start_server("--models", model_path) as server_address:
            startup = measure_command(args.program, "--version")
            print(f"Start-up takes {startup.elapsed_seconds:.2f} s.\n\n{TABLE_HEADER}")
            small_cases, large_cases = (
                generate_cases(args.program, model_path, server_address, args.data, scale)
                for scale in (1, 10)
            )
            for small_case, large_case in zip(small_cases, large_cases, strict=True):
                usages = [measure_command(*case.command) for case in (small_case, large_case)]
                print_table_row(
                    f"`{small_case.name}`",
                    small_case.input_description,
                    *(f"{usage.elapsed_seconds:.2f}" for usage in usages),
                    *(f"{usage.peak_megabytes:.0f}" for usage in usages),
                )


if __name__ == "__main__":
    main()

"""Times each call type through the C++ client, Python and the command line, against one server."""

import os
import secrets
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import slideaug
from PIL import Image

from bench.bags import generate_rows, train_paired_denoiser, write_bag
from bench.slides import TILE_SIZE, write_slide
from bench.table import Measurement, print_table_row
from bench.timing import (
    ProgramRunner,
    create_argument_parser,
    measure_function,
    require_test_data,
)

FEATURE_WIDTH = 768
REPETITION_COUNT = 3
TABLE_HEADER = """\
| Work | C++ client | Python | Python / C++ | Command, with a server | Command, in process |
|---|---|---|---|---|---|"""


@dataclass
class Workload:
    """One table row. The clients are measured on demand, so that their runs can be interleaved."""

    name: str
    measure_cpp_client: Callable[[], Measurement] | None
    measure_python_client: Callable[[], Measurement]
    remote_command: Measurement
    local_command: Measurement


class WorkloadFactory:
    """Writes each workload's inputs to `work_directory`, which is the server's data root."""

    def __init__(self, runner: ProgramRunner, work_directory: Path, server_address: str) -> None:
        self.runner, self.work_directory = runner, work_directory
        self.server_flags = ("--server", server_address)
        self.client = slideaug.Client(server_address)

    def measure_command(self, item_count: int, *arguments: object) -> Measurement:
        """Times the whole process, including start-up and file I/O."""
        output_directory = self.work_directory / "out"

        def run_command() -> None:
            shutil.rmtree(output_directory, ignore_errors=True)
            self.runner.run_command(*arguments, "--out", output_directory)

        return measure_function(run_command, item_count, duration_seconds=0)

    def defer_measurement(
        self, item_count: int, function: Callable[[], object]
    ) -> Callable[[], Measurement]:
        return partial(measure_function, function, item_count, self.runner.duration_seconds)

    def create_bag_workload(
        self, model_name: str, row_count: int, reuse_output: bool = False
    ) -> Workload:
        rows = generate_rows(row_count, FEATURE_WIDTH)
        command = ("augment", write_bag(self.work_directory / "in.h5", rows))
        remote_flags = (*self.server_flags, "--model", model_name)
        model_path = self.work_directory / f"{model_name}.safetensors"
        output = np.empty_like(rows) if reuse_output else None
        return Workload(
            f"`{model_name}`, {row_count:,} rows{', into `out`' if reuse_output else ''}",
            partial(self.runner.measure_throughput, *remote_flags, "--rows", row_count),
            self.defer_measurement(
                row_count, partial(self.client.augment_bag, rows, model_name, out=output)
            ),
            self.measure_command(row_count, *command, *remote_flags),
            self.measure_command(row_count, *command, "--model", model_path),
        )

    def create_tile_workload(self, view: str, tile_paths: list[Path]) -> Workload:
        tile_directory = Path(tempfile.mkdtemp(dir=self.work_directory))
        for index, path in enumerate(tile_paths):
            shutil.copy(path, tile_directory / f"{index}{path.suffix}")
        tile_count = len(tile_paths)
        model_flags = ("--model", "strap") if view == "style" else ("--view", view)
        input_flags = ("--image", tile_paths[0], "--tiles", tile_count)
        tiles = np.stack([np.array(Image.open(tile_paths[0]).convert("RGB"))] * tile_count)
        command = ("stylize", tile_directory, "--view", view)
        return Workload(
            f"`{view}`, {tile_count} of 256 px",
            partial(self.runner.measure_throughput, *self.server_flags, *model_flags, *input_flags),
            self.defer_measurement(
                tile_count, partial(self.client.stylize_tiles, tiles, view=view)
            ),
            self.measure_command(tile_count, *command, *self.server_flags),
            self.measure_command(tile_count, *command),
        )

    def create_slide_workload(self, tiles_per_side: int, tile_paths: list[Path]) -> Workload:
        slide_path, tile_count = self.work_directory / f"{tiles_per_side}.tiff", tiles_per_side**2
        tissue_tiles = [Image.open(path) for path in tile_paths]
        write_slide(slide_path, TILE_SIZE * tiles_per_side, tissue_tiles)
        command = ("extract", slide_path, "--encoder", "resnet18", "--min-tissue", 0)
        return Workload(
            f"ResNet18, a slide of {tile_count} tiles",
            None,
            self.defer_measurement(
                tile_count, partial(self.client.embed_slide, slide_path.name, min_tissue=0)
            ),
            self.measure_command(tile_count, *command, *self.server_flags),
            self.measure_command(tile_count, *command),
        )

    def generate_workloads(self, tile_paths: list[Path]) -> Iterator[Workload]:
        for model_name in ("paired", "mlp"):
            for row_count in (70, 3_000, 30_000):
                yield self.create_bag_workload(model_name, row_count)
            yield self.create_bag_workload(model_name, 30_000, reuse_output=True)
        for view in ("style", "stain"):
            for tile_count in (1, 60):
                yield self.create_tile_workload(view, tile_paths[:tile_count])
        for tiles_per_side in (2, 10):
            yield self.create_slide_workload(tiles_per_side, tile_paths)


def report_workload(workload: Workload) -> None:
    """Measures both clients and prints the workload's table row."""
    if workload.measure_cpp_client is None:
        client_cells = ["", f"{workload.measure_python_client().median:,.0f}", ""]
    else:
        # Interleaving the clients cancels drift in the machine's speed.
        rate_pairs = [
            (workload.measure_cpp_client().median, workload.measure_python_client().median)
            for _ in range(REPETITION_COUNT)
        ]
        ratios = Measurement([python_rate / cpp_rate for cpp_rate, python_rate in rate_pairs])
        medians = [statistics.median(rates) for rates in zip(*rate_pairs, strict=True)]
        client_cells = [*(f"{median:,.0f}" for median in medians), str(ratios)]
    print_table_row(
        workload.name,
        *client_cells,
        f"{workload.remote_command.median:,.0f}",
        f"{workload.local_command.median:,.0f}",
    )


def main() -> None:
    parser = create_argument_parser(__doc__)
    args = parser.parse_args()
    require_test_data(parser, args)
    runner = ProgramRunner(args.program, args.device, args.threads, args.seconds / REPETITION_COUNT)
    tile_paths = sorted((args.data / "tiles/panda").glob("*/*"))[::10]
    os.environ["SLIDEAUG_TOKEN"] = secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        train_paired_denoiser(runner, FEATURE_WIDTH, directory)
        mlp_flags = ("--arch", "mlp", "--max-steps", 200, "--out", directory / "mlp.safetensors")
        runner.run_command("train-denoiser", directory / "paired.h5", *mlp_flags)
        server_flags = ("--models", directory, "--encoder", "resnet18", "--data-root", directory)
        with runner.start_server(*server_flags) as server_address:
            print(TABLE_HEADER)
            factory = WorkloadFactory(runner, directory, server_address)
            for workload in factory.generate_workloads(tile_paths):
                report_workload(workload)


if __name__ == "__main__":
    main()

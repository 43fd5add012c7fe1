"""Compares the student and stain jitter on a batch with the same operations in eager PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial

import slideaug
import torch
from torch import Tensor

from bench.peer_networks import StainJitter, StudentNetwork
from bench.slides import TILE_SIZE, create_tile_batch
from bench.table import Comparison, Target
from bench.timing import ProgramRunner, measure_function

GPU_TARGET_BY_VIEW = {"style": 35_000, "stain": 500_000}


def run_benchmark(runner: ProgramRunner) -> Iterator[Comparison]:
    student = StudentNetwork().to(runner.device, torch.float16 if runner.is_gpu else torch.float32)
    student.to(memory_format=torch.channels_last)

    def stylize_tiles(tiles: Tensor) -> Tensor:
        style_indices = torch.randint(len(student.styles), (len(tiles),), device=tiles.device)
        stylized: Tensor = student(tiles, style_indices)
        return stylized

    peers: dict[str, Callable[[Tensor], Tensor]] = {
        "style": stylize_tiles,
        "stain": StainJitter().to(runner.device),
    }
    engine, tile_counts = slideaug.Engine(device=runner.device), (1, 256 if runner.is_gpu else 16)
    with runner.start_server() as address:
        clients = {"Engine": engine, "server": slideaug.Client(address)}
        for view, peer in peers.items():
            for tile_count in tile_counts:
                pixels = create_tile_batch(runner.data_directory, tile_count, TILE_SIZE)
                tiles = torch.from_numpy(pixels).to(runner.device)
                measure = partial(
                    measure_function,
                    items_per_call=tile_count,
                    duration_seconds=runner.duration_seconds,
                )
                eager = measure(torch.inference_mode()(partial(peer, tiles)), name="Eager PyTorch")
                for interface, client in clients.items():
                    target = None
                    if runner.is_gpu and tile_count > 1 and interface == "Engine":
                        target = Target(GPU_TARGET_BY_VIEW[view], is_ratio=False)
                    function = partial(client.stylize_tiles, tiles, view=view)
                    name = f"`{view}`, {tile_count} x {TILE_SIZE} px, {interface}"
                    yield Comparison(measure(function, name=name), eager, target)

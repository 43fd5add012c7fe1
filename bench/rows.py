"""Compares Engine.augment_bag with the same network in PyTorch and in inference engines."""

from collections.abc import Callable, Iterator
from functools import partial

import slideaug
import torch
from torch import Tensor

from bench.bags import FEATURE_WIDTH, generate_rows, get_models_directory
from bench.engines import compile_for_engines
from bench.peer_networks import PairedNetwork, SiteNetwork
from bench.table import Comparison, Measurement, Target
from bench.timing import ProgramRunner, capture_cuda_graph, measure_fastest, measure_function

# A peer is faster on blocks of rows that stay in the cache than on a whole large bag.
PEER_BLOCK_ROW_COUNT = 1000
CPU_ROW_COUNTS = (100, 1000, 10_000, 200_000)
STRENGTH = 0.75


def run_in_blocks(function: Callable[[Tensor], object], rows: Tensor) -> object:
    if len(rows) <= PEER_BLOCK_ROW_COUNT:
        return function(rows)
    output = torch.empty_like(rows)
    for first_row in range(0, len(rows), PEER_BLOCK_ROW_COUNT):
        block = slice(first_row, first_row + PEER_BLOCK_ROW_COUNT)
        output[block] = torch.as_tensor(function(rows[block]))
    return output


def measure_engine(
    runner: ProgramRunner, engine: slideaug.Engine, model_name: str, rows: Tensor
) -> Measurement:
    precision = next(info.precision for info in engine.list_models() if info.name == model_name)
    name = f"`{model_name}`, {len(rows):,} x {rows.shape[1]:,}, {precision}"
    function = partial(engine.augment_bag, rows, model_name)
    return measure_function(function, len(rows), runner.duration_seconds, name)


def load_networks(runner: ProgramRunner, width: int) -> dict[str, torch.nn.Module]:
    directory = get_models_directory(runner, width)
    view_parameters = torch.tensor([0.5, -0.5])
    networks = {
        "paired": PairedNetwork(directory / "paired.safetensors", view_parameters, STRENGTH),
        "site": SiteNetwork(directory / "site.safetensors", STRENGTH),
    }
    return {name: network.eval().requires_grad_(False) for name, network in networks.items()}


def compare_on_cpu(
    runner: ProgramRunner, width: int, row_counts: tuple[int, ...]
) -> Iterator[Comparison]:
    engine = slideaug.Engine(get_models_directory(runner, width), "cpu")
    networks = load_networks(runner, width)
    paired = torch.inference_mode()(networks["paired"])
    eager_target = Target(3 if torch.cpu._is_vnni_supported() else 2)
    engines_by_row_count: dict[int, dict[str, Callable[..., object]]] = {}
    for row_count in row_counts:
        rows = torch.from_numpy(generate_rows(row_count, width))
        measure_peers = partial(
            measure_fastest, items_per_call=row_count, duration_seconds=runner.duration_seconds
        )
        block = rows[:PEER_BLOCK_ROW_COUNT]
        if len(block) not in engines_by_row_count:
            engines_by_row_count[len(block)] = compile_for_engines(
                networks["paired"], (block,), runner.thread_count
            )
        engine_functions = {
            name: partial(run_in_blocks, function, rows)
            for name, function in engines_by_row_count[len(block)].items()
        }
        candidate = measure_engine(runner, engine, "paired", rows)
        eager = measure_peers({"Eager PyTorch": partial(run_in_blocks, paired, rows)})
        yield Comparison(candidate, eager, eager_target)
        yield Comparison(candidate, measure_peers(engine_functions), Target(2))
        if width == FEATURE_WIDTH:
            eager = measure_peers({"Eager PyTorch": partial(networks["site"], rows)})
            yield Comparison(measure_engine(runner, engine, "site", rows), eager)


def compare_on_gpu(runner: ProgramRunner) -> Iterator[Comparison]:
    engine = slideaug.Engine(get_models_directory(runner), runner.device)
    for model_name, network in load_networks(runner, FEATURE_WIDTH).items():
        network.to(runner.device, torch.float16)
        for row_count in (1000, 10_000, 200_000):
            rows = torch.from_numpy(generate_rows(row_count, FEATURE_WIDTH))
            rows = rows.to(runner.device, torch.float16)
            candidate = measure_engine(runner, engine, model_name, rows)
            has_target = model_name == "paired" and row_count == 10_000
            target = Target(210e6, is_ratio=False) if has_target else None
            eager = partial(network, rows)
            for name, peer in (("Eager PyTorch", eager), ("CUDA graph", capture_cuda_graph(eager))):
                measurement = measure_function(peer, row_count, runner.duration_seconds, name)
                yield Comparison(candidate, measurement, target)


def run_benchmark(runner: ProgramRunner) -> Iterator[Comparison]:
    if runner.is_gpu:
        yield from compare_on_gpu(runner)
        return
    yield from compare_on_cpu(runner, FEATURE_WIDTH, CPU_ROW_COUNTS)
    for width in (192, 2560):
        yield from compare_on_cpu(runner, width, (1000,))

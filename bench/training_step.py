"""Times a step of attention MIL with and without augmentation, as a user's loop runs it."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial

import slideaug
import torch
from torch import Tensor

from bench.bags import FEATURE_WIDTH, generate_rows, get_models_directory
from bench.table import Comparison, Measurement, Target
from bench.timing import ProgramRunner, measure_function
from examples.abmil import Abmil

BAG_COUNT = 8
TARGET_BY_INTERFACE = {"Engine": Target(1.15), "server": Target(1.5)}


def measure_step(
    runner: ProgramRunner, loader: Iterable[tuple[Tensor, Tensor]], name: str
) -> Measurement:
    model = Abmil(FEATURE_WIDTH, 2).to(runner.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def run_step(batches: Iterator[tuple[Tensor, Tensor]]) -> None:
        bag, label = next(batches)
        optimizer.zero_grad()
        logits = model(bag.to(runner.device, non_blocking=True))
        torch.autograd.backward(torch.nn.functional.cross_entropy(logits, label))
        optimizer.step()

    step = partial(run_step, iter(loader))
    # The first steps load kernels, and can outlast the warm-up round.
    for _ in range(BAG_COUNT):
        step()
    return measure_function(step, 1, runner.duration_seconds, name).convert_to_duration(1000, "ms")


def run_benchmark(runner: ProgramRunner) -> Iterator[Comparison]:
    models_directory = get_models_directory(runner)
    cases = [(1024, "cpu"), (10_000, "cpu")]
    if runner.is_gpu:
        cases = [(1024, runner.device), (10_000, runner.device), (10_000, "pinned")]
    engine = slideaug.Engine(models_directory, runner.device)
    with runner.start_server("--models", models_directory) as address:
        clients = {"Engine": engine, "server": slideaug.Client(address)}
        for row_count, memory in cases:
            bags = [
                torch.from_numpy(generate_rows(row_count, FEATURE_WIDTH, seed))[None]
                for seed in range(BAG_COUNT)
            ]
            bags = [bag.pin_memory() if memory == "pinned" else bag.to(memory) for bag in bags]
            items = [(bag, torch.tensor([0], device=runner.device)) for bag in bags]
            unaugmented = measure_step(runner, itertools.cycle(items), "Unaugmented")
            for model_name, interface in itertools.product(("site", "paired"), clients):
                loader = slideaug.Prefetcher(
                    itertools.cycle(items),
                    clients[interface],
                    seed=0,
                    output_device=runner.device if memory == "pinned" else None,
                    model=model_name,
                )
                name = f"`{model_name}`, {row_count:,} rows in {memory} memory, {interface}"
                # On a CPU the augmentation takes the trainer's cores, so there is no target.
                target = TARGET_BY_INTERFACE[interface] if runner.is_gpu else None
                yield Comparison(measure_step(runner, loader, name), unaugmented, target)

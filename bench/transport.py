"""Times bags through a server on the same host, from the C++ and the Python client."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import slideaug
import torch

from bench.bags import FEATURE_WIDTH, generate_rows, get_models_directory
from bench.table import Comparison, Target
from bench.timing import ProgramRunner, measure_function

# gRPC payloads are what a client on another host sends.
REMOTE_ROW_COUNT = 50_000


def compare_with_memcpy(runner: ProgramRunner, address: str) -> Iterator[Comparison]:
    client = slideaug.Client(address)
    for row_count in (100, 1000, 10_000, 200_000):
        rows = generate_rows(row_count, FEATURE_WIDTH)
        output = rows.copy()
        measure = partial(
            measure_function, items_per_call=row_count, duration_seconds=runner.duration_seconds
        )
        memcpy = measure(partial(np.copyto, output, rows), name="`memcpy`")
        name, target = f"Strength 0, {row_count:,} rows", Target(1 / 3)
        flags = ("--server", address, "--model", "site", "--strength", 0, "--rows", row_count)
        yield Comparison(runner.measure_throughput(*flags, name=f"{name}, C++"), memcpy, target)
        augment = partial(client.augment_bag, rows, "site", strength=0)
        python = measure(partial(augment, out=output), name=f"{name}, Python, into `out`")
        yield Comparison(python, memcpy, target)
        new_copy = measure(rows.copy, name="`memcpy` to a new array")
        yield Comparison(measure(augment, name=f"{name}, Python"), new_copy, target)


def compare_gpu_transports(runner: ProgramRunner, address: str) -> Iterator[Comparison]:
    """Also times the copies that a hand-written transport could not avoid."""
    client, row_count = slideaug.Client(address), 10_000
    host_rows = torch.from_numpy(generate_rows(row_count, FEATURE_WIDTH)).half()
    device_rows, pinned_rows = host_rows.to(runner.device), host_rows.pin_memory()
    measure = partial(
        measure_function, items_per_call=row_count, duration_seconds=runner.duration_seconds
    )
    flags = ("--server", address, "--model", "paired", "--dtype", "float16")
    for memory, rows, peer_rows, rate in (
        ("device", device_rows, device_rows.clone(), 18e6),
        ("host", host_rows, pinned_rows, 9e6),
    ):

        def copy_both_ways(peer_rows: torch.Tensor = peer_rows) -> None:
            peer_rows.copy_(device_rows.copy_(peer_rows, non_blocking=True))
            torch.cuda.synchronize()

        peer = measure(copy_both_ways, name="Two copies in PyTorch, with no model")
        name, target = f"`paired`, float16 rows in {memory} memory", Target(rate, is_ratio=False)
        cpp = runner.measure_throughput(*flags, "--memory", memory, name=f"{name}, C++")
        yield Comparison(cpp, peer, target)
        # The wrappers pass a key too. The default key would be computed on the host.
        augment = partial(client.augment_bag, rows, "paired", key="slide")
        yield Comparison(measure(augment, name=f"{name}, Python"), peer, target)


def compare_remote_clients(runner: ProgramRunner, address: str) -> Iterator[Comparison]:
    rows = generate_rows(REMOTE_ROW_COUNT, FEATURE_WIDTH)
    flags = ("--server", address, "--model", "site", "--strength", 0, "--rows", len(rows))
    cpp = runner.measure_throughput(*flags, "--no-shared-memory", name="The C++ client")
    client = slideaug.Client(address, shared_memory=False)
    augment = partial(client.augment_bag, rows, "site", strength=0, out=rows.copy())
    name = f"Strength 0, {len(rows):,} rows, gRPC payloads"
    python = measure_function(augment, len(rows), runner.duration_seconds, f"{name}, Python")
    yield Comparison(python, cpp, Target(1))
    cpp.name = f"{name}, C++"
    yield Comparison(cpp, runner.measure_echo(len(rows), FEATURE_WIDTH))


def run_benchmark(runner: ProgramRunner) -> Iterator[Comparison]:
    with runner.start_server("--models", get_models_directory(runner)) as address:
        yield from (compare_gpu_transports if runner.is_gpu else compare_with_memcpy)(
            runner, address
        )
        yield from compare_remote_clients(runner, address)

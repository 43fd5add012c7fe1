"""slideaug.Engine under threads, signals, forks and DataLoader workers."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import slideaug
import torch
from engine_inputs import ROWS, STYLE_OPTIONS, TILES, call_every_method
from torch.utils.data import DataLoader


def test_concurrent_calls_have_their_own_results(engine, device):
    bag, tiles = torch.from_numpy(ROWS).to(device), torch.from_numpy(TILES).to(device)

    def call(seed):
        rows = engine.augment_bag(bag, "site", seed=seed)
        pixels = engine.stylize_tiles(tiles, seed=seed, **STYLE_OPTIONS)
        return rows, pixels, engine.accepted.seed

    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(call, range(12)))
    torch.testing.assert_close(actual, list(map(call, range(12))), rtol=0, atol=0)


def test_signal_interrupts_long_call_while_other_threads_run(cpu_engine):
    bag = np.tile(ROWS, (3000, 1))
    output = np.zeros_like(bag)

    def interrupt_after_first_result():
        while not output[0].any():  # It can run during the call only if that releases the GIL.
            pass
        os.kill(os.getpid(), signal.SIGUSR1)

    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt_after_first_result, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        cpu_engine.augment_bag(bag, "bags", out=output)
    signal.signal(signal.SIGUSR1, previous_handler)
    assert not output[-1].any()


class TileDataset:
    def __init__(self, engine, **options):
        self.engine, self.options = engine, options

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.from_numpy(self.engine.stylize_tiles(TILES, seed=index, **self.options))


def load_in_worker(dataset, context):
    return list(DataLoader(dataset, None, num_workers=1, multiprocessing_context=context))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_views_work_in_workers_after_parent_used_threads(engine, context):
    call_every_method(engine)
    dataset = TileDataset(engine, view="composed", output_size=512)
    torch.testing.assert_close(load_in_worker(dataset, context), [dataset[0], dataset[1]])


def test_model_works_in_forked_worker_only_on_cpu(engine, device):
    dataset = TileDataset(engine, **STYLE_OPTIONS)
    expected = [dataset[0], dataset[1]]
    if device == "cpu":
        torch.testing.assert_close(load_in_worker(dataset, "fork"), expected, rtol=0, atol=1)
    else:
        with pytest.raises(slideaug.Error, match='multiprocessing_context="spawn"'):
            load_in_worker(dataset, "fork")


def test_fork_during_calls_affects_neither_parent_nor_child(cpu_engine):
    expected, is_done = cpu_engine.augment_bag(ROWS, "bags", seed=1), threading.Event()

    def check_call():
        np.testing.assert_allclose(
            cpu_engine.augment_bag(ROWS, "bags", seed=1), expected, atol=1e-4
        )

    def repeat_calls():
        while not is_done.is_set():
            check_call()

    with ThreadPoolExecutor(2) as executor, ExitStack() as stack:
        stack.callback(is_done.set)
        futures = [executor.submit(repeat_calls) for _ in range(2)]
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=check_call)
            child.start()
            stack.callback(child.kill)
            child.join(60)
            assert child.exitcode == 0
    assert [future.result() for future in futures] == [None, None]

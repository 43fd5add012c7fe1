"""The wrappers under DistributedDataParallel, Lightning and Accelerate, in two real processes."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from program import run_concurrently, run_tool

BAG_COUNT = 8
SCENARIOS = [
    *("ddp", "fabric", "accelerate", "accelerate_workers"),
    *("lightning", "lightning_workers", "lightning_one_device"),
]
CASES = [
    *((wrapper, scenario) for wrapper in ("prefetcher", "dataset") for scenario in SCENARIOS),
    ("prefetcher", "accelerate_prepared"),
]
# The batches of each rank that precede the checkpoint of "resumed_in_epoch".
CHECKPOINT_BATCH_COUNT = 3


@pytest.fixture(scope="module")
def output_directory(build_once, server, models_directory):
    def run_ranks(directory):
        rows = np.load(models_directory / "bag.npy")[: BAG_COUNT * 20].astype(np.float32)
        np.save(directory / "bags.npy", rows.reshape(BAG_COUNT, 20, -1))

        def run_rank(rank):
            environment = os.environ | {
                **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2"),
                "GLOO_SOCKET_IFNAME": "lo",
                "MASTER_ADDR": "127.0.0.1",
                "OMP_NUM_THREADS": "1",
            }
            script = Path(__file__).with_name("framework_runs.py")
            arguments = (server.address, directory / "bags.npy", directory)
            run_tool(sys.executable, script, *arguments, env=environment)

        run_concurrently(run_rank, range(2))

    return build_once("frameworks", run_ranks)


@pytest.fixture(scope="module")
def rank_results(output_directory):
    return [torch.load(output_directory / f"rank{rank}.pt") for rank in range(2)]


def list_indices(run):
    return [[index for index, _ in epoch] for epoch in run]


def stack_bags(run):
    return torch.stack([bag for epoch in run for _, bag in epoch]).flatten(1)


def count_equal_pairs(bags):
    return int((torch.pdist(bags, p=float("inf")) < 2e-3).sum())


@pytest.mark.parametrize(("wrapper", "scenario"), CASES)
def test_shards_and_order_equal_those_of_plain_loader(rank_results, wrapper, scenario):
    for results in rank_results:
        for name, expected in results["plain"][scenario].items():
            actual = results[wrapper][scenario][name]
            if name == "synchronizations":
                assert actual == expected
            else:
                assert list_indices(actual) == list_indices(expected), name
    if scenario != "lightning_one_device":
        shards = [list_indices(results[wrapper][scenario]["complete"]) for results in rank_results]
        for first_shard, second_shard in zip(*shards, strict=True):
            assert sorted(first_shard + second_shard) == list(range(BAG_COUNT))


@pytest.mark.parametrize(("wrapper", "scenario"), CASES)
def test_every_draw_is_new(rank_results, output_directory, wrapper, scenario):
    originals = torch.from_numpy(np.load(output_directory / "bags.npy")).flatten(1)
    runs = [results[wrapper][scenario]["complete"] for results in rank_results]
    assert count_equal_pairs(torch.cat([originals, *map(stack_bags, runs)])) == 0
    for run in runs:  # Each bag is still paired with its own index.
        nearest_indices = torch.cdist(stack_bags(run), originals).argmin(1)
        assert nearest_indices.tolist() == [index for epoch in run for index, _ in epoch]


@pytest.mark.parametrize(("wrapper", "scenario"), [case for case in CASES if "fabric" not in case])
def test_resumed_run_continues_the_draws(rank_results, wrapper, scenario):
    for results in rank_results:
        runs = results[wrapper][scenario]
        complete, resumed = runs["complete"], runs["resumed"]
        assert count_equal_pairs(stack_bags(complete[:2] + resumed)) == 0
        # The frameworks do not restore every sampler, even for a plain loader.
        if list_indices(resumed) == list_indices(complete[2:]):
            expected = stack_bags(complete[2:])
            torch.testing.assert_close(stack_bags(resumed), expected, atol=1e-3, rtol=0)
        else:
            assert scenario not in ("ddp", "lightning", "lightning_one_device")
        if "resumed_without_epoch" in runs:
            assert count_equal_pairs(stack_bags(complete[:2] + runs["resumed_without_epoch"])) == 0
        if "resumed_in_epoch" in runs:
            batch_size = 2 if scenario == "lightning_workers" else 1
            earlier_bags = stack_bags(complete)[: CHECKPOINT_BATCH_COUNT * batch_size]
            later_bags = stack_bags(runs["resumed_in_epoch"])
            assert count_equal_pairs(torch.cat([earlier_bags, later_bags])) == 0

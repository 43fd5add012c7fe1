"""The Python client in DataLoader workers, under DistributedDataParallel, and in the example."""

import copy
import os
import threading
from collections import namedtuple

import numpy as np
import pytest
import slideaug
import torch
from torch.utils.data import DataLoader, DistributedSampler

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*use of fork.*may lead to deadlocks"
)

BAGS = [
    (torch.tensor(4 * np.random.default_rng(index).random((20, 24), "f4")), index)
    for index in range(16)
]
WIDTH_ERROR = "features per row; got 3"


def collect_two_epochs(loader):
    return torch.stack([torch.stack([bag for bag, _ in loader]) for _ in range(2)])


def are_all_bags_different(first_bags, second_bags):
    return bool(((first_bags - second_bags).flatten(1).abs().amax(1) > 0.01).all())


@pytest.mark.parametrize(
    ("start_method", "worker_count", "persistent_workers"),
    [("fork", 8, False), ("fork", 8, True), ("spawn", 2, True)],
)
def test_worker_epochs_differ_and_are_reproducible(
    client, start_method, worker_count, persistent_workers
):
    def load_epochs(seed, **loader_options):
        dataset = slideaug.AugmentedBags(BAGS, client, seed=seed)
        dataset[0]  # Opens a connection before the workers start.
        return collect_two_epochs(DataLoader(dataset, **loader_options))

    epochs = load_epochs(
        seed=1,
        num_workers=worker_count,
        multiprocessing_context=start_method,
        persistent_workers=persistent_workers,
        timeout=120,
    )
    assert are_all_bags_different(*epochs)
    torch.testing.assert_close(epochs, load_epochs(seed=1), atol=1e-3, rtol=0)
    assert are_all_bags_different(epochs[0], load_epochs(seed=2)[0])


def test_set_epoch_applies_to_persistent_workers_and_copies(client):
    dataset = slideaug.AugmentedBags(BAGS, client, seed=1)
    loader = DataLoader(dataset, None, num_workers=2, persistent_workers=True, timeout=120)
    list(loader)  # Starts the workers.
    dataset.set_epoch(7)
    expected = [client.augment_bag(bag, seed=1, key=index, epoch=7) for bag, index in BAGS]
    for actual in (*collect_two_epochs(loader), collect_two_epochs(copy.deepcopy(dataset))[0]):
        torch.testing.assert_close(actual, torch.stack(expected), atol=1e-3, rtol=0)


def test_fork_during_call_affects_neither_parent_nor_child(client):
    rows = np.random.default_rng(0).random((22_000, 24))  # Two partitions.
    stop_event, parent_results = threading.Event(), []

    def is_round_trip_exact():
        return np.array_equal(client.augment_bag(rows, strength=0), rows)

    def call_until_stopped():
        while not stop_event.is_set():
            parent_results.append(is_round_trip_exact())

    caller_thread = threading.Thread(target=call_until_stopped)
    caller_thread.start()
    child_statuses = []
    try:
        for _ in range(40):
            if not (child_pid := os.fork()):
                try:
                    os._exit(0 if is_round_trip_exact() else 1)
                finally:
                    os._exit(2)
            child_statuses.append(os.waitpid(child_pid, 0)[1])
        assert caller_thread.is_alive()
    finally:
        stop_event.set()
        caller_thread.join()
    assert (set(child_statuses), set(parent_results)) == ({0}, {True})


def train_ddp_rank(rank, client, directory):
    init_method = f"file://{directory}/rendezvous"
    torch.distributed.init_process_group("gloo", init_method, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(24, 1))
    dataset = slideaug.AugmentedBags(BAGS, client, seed=1)
    sampler, bags_by_epoch_and_index = DistributedSampler(dataset), {}
    loader = DataLoader(dataset, sampler=sampler, num_workers=2, multiprocessing_context="fork")
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for bag, index in loader:
            model(bag).sum().backward()
            bags_by_epoch_and_index[epoch, int(index)] = bag
    torch.save(bags_by_epoch_and_index, directory / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_ddp_bag_is_resampled_when_it_changes_rank(client, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_ddp_rank, (client, tmp_path), 2)
    rank0_bags, rank1_bags = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert any((0, index) in rank0_bags and (1, index) in rank1_bags for index in range(16))
    all_bags = rank0_bags | rank1_bags
    epochs = [torch.cat([all_bags[epoch, index] for index in range(16)]) for epoch in range(2)]
    assert are_all_bags_different(*epochs)


def test_prefetcher_preserves_order_and_tracks_epoch(client):
    loader = DataLoader(BAGS, num_workers=2)
    epochs = collect_two_epochs(slideaug.Prefetcher(loader, client, seed=1))
    assert are_all_bags_different(*epochs)
    resumed_prefetcher = slideaug.Prefetcher(loader, client, seed=1, depth=1)
    resumed_prefetcher.set_epoch(1)
    resumed_epoch = collect_two_epochs(resumed_prefetcher)[0]
    torch.testing.assert_close(resumed_epoch, epochs[1], atol=1e-3, rtol=0)
    unchanged_items = list(slideaug.Prefetcher(BAGS, client, strength=0))
    torch.testing.assert_close(unchanged_items, BAGS, atol=0, rtol=0)
    with pytest.raises(slideaug.Error, match=WIDTH_ERROR):
        list(slideaug.Prefetcher([*BAGS, torch.ones(2, 3)], client))


def test_adapters_use_stable_keys(client, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    bag = BAGS[1][0]
    expected = client.augment_bag(bag, seed=1, key="1 on rank 3")
    dataset_bag = slideaug.AugmentedBags(BAGS, client, seed=1)[1][0]
    prefetched_bag = list(slideaug.Prefetcher(BAGS[:2], client, seed=1))[1][0]
    torch.testing.assert_close([dataset_bag, prefetched_bag], [expected] * 2, atol=1e-3, rtol=0)


def test_item_container_type_is_preserved(client):
    bag, Item = BAGS[0][0], namedtuple("Item", "name bag")
    item = slideaug.AugmentedBags([Item("a", bag)], client, field=1)[0]
    assert (item.name, item.bag.shape) == ("a", bag.shape)
    assert not torch.equal(item.bag, bag)

    original_item = {"features": bag, "label": 1}
    item = slideaug.AugmentedBags([original_item], client)[-1]
    assert item["label"] == 1
    assert original_item["features"] is bag
    assert not torch.equal(item["features"], bag)
    with pytest.raises(KeyError, match="feats"):
        slideaug.AugmentedBags([{"feats": bag}], client)[0]


def test_worker_error_propagates_to_main_process(client):
    with pytest.raises(slideaug.Error, match=WIDTH_ERROR):
        list(DataLoader(slideaug.AugmentedBags([torch.ones(2, 3)], client), num_workers=1))


def test_stylize_transform_uses_torch_seed_in_workers(client):
    tile, transform = torch.rand(3, 32, 32), slideaug.Stylize(client, view="elastic")
    loader = DataLoader(
        [tile] * 4, None, num_workers=2, collate_fn=lambda item: (transform(item), 0)
    )

    def load_tiles():
        torch.manual_seed(0)
        return collect_two_epochs(loader).flatten(0, 1)

    tiles = load_tiles()
    assert len(tiles.unique(dim=0)) == 8
    assert torch.equal(tiles, load_tiles())
    random_transform = slideaug.Stylize(client, p=0.25, view="blur")
    assert 30 < sum(random_transform(tile) is not tile for _ in range(200)) < 70

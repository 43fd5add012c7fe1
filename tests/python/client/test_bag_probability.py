"""The keyword `p` for bags: one decision for each (seed, key, epoch), in every interface."""

import numpy as np
import pytest
import torch
from slideaug import AugmentedBags, Client, Engine, Prefetcher

BAG_COUNT = 12


@pytest.fixture(scope="module")
def engine(models_directory):
    return Engine(models_directory, "cpu")


@pytest.fixture(scope="module")
def bags(models_directory):
    rows = torch.from_numpy(np.load(models_directory / "bag.npy")).float()
    return [rows[20 * index : 20 * index + 5 + index] for index in range(BAG_COUNT)]


def find_augmented(results, bags):
    return [not torch.equal(result, bag) for result, bag in zip(results, bags, strict=True)]


def test_decision_depends_only_on_seed_key_and_epoch(engine, client, bags):
    def decide(backend, bags, seed=1, key="bag", epoch=2):
        results = [
            backend.augment_bag(bag, p=0.5, seed=seed, key=f"{key} {index}", epoch=epoch)
            for index, bag in enumerate(bags)
        ]
        return find_augmented(results, bags)

    expected = decide(engine, bags)
    # Pins the seed contract.
    assert np.flatnonzero(expected).tolist() == [0, 2, 6, 8, 9]
    assert decide(client, bags) == decide(engine, bags[::-1]) == expected
    for options in ({"seed": 2}, {"key": "other"}, {"epoch": 3}):
        assert decide(engine, bags, **options) != expected


@pytest.mark.parametrize("p", [0, 0.1, 0.7, 1])
def test_frequency_equals_p_and_selected_bag_equals_that_without_p(engine, bags, p):
    bag, selected_count = bags[0][:1], 0
    for epoch in range(300):
        result = engine.augment_bag(bag, p=p, seed=1, epoch=epoch, steps=1, strength=1)
        if result.data_ptr() != bag.data_ptr():
            selected_count += 1
            expected = engine.augment_bag(bag, seed=1, epoch=epoch, steps=1, strength=1)
            assert torch.equal(result, expected) and not torch.equal(result, bag)
    assert abs(selected_count - 300 * p) <= 3 * (300 * p * (1 - p)) ** 0.5


def test_wrappers_decide_as_augment_bag_does(engine, client, bags):
    def augment_directly(keys):
        pairs = zip(bags, keys, strict=True)
        return [engine.augment_bag(bag, p=0.5, seed=1, key=key) for bag, key in pairs]

    def assert_equal(actual, expected):
        assert 0 < sum(find_augmented(expected, bags)) < BAG_COUNT
        assert find_augmented(actual, bags) == find_augmented(expected, bags)
        torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)

    single = augment_directly(f"{index} on rank 0" for index in range(BAG_COUNT))
    batched = augment_directly(
        ["0 on rank 0", *(f"0 on rank 0, bag {index}" for index in range(1, BAG_COUNT))]
    )
    padded = torch.nn.utils.rnn.pad_sequence(bags, batch_first=True)
    for backend in (engine, client):
        for wrapper in (Prefetcher, AugmentedBags):
            assert_equal(list(wrapper(bags, backend, p=0.5, seed=1)), single)
            assert_equal(next(iter(wrapper([bags], backend, p=0.5, seed=1))), batched)
            (batch,) = wrapper([padded], backend, p=0.5, seed=1)
            assert_equal([rows[rows.any(1)] for rows in batch], batched)


def test_skipped_bag_needs_no_server_and_no_copy(bags, tmp_path):
    client = Client(f"unix:{tmp_path}/absent", retry_for=0)
    bag, batch = bags[0], bags[0].expand(3, -1, -1)
    assert AugmentedBags([batch], client, p=0)[0] is batch
    assert next(iter(Prefetcher([bag], client, p=0))) is bag
    result = client.augment_bag(bag.clone().requires_grad_(), p=0)
    assert torch.equal(result, bag) and not result.requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_skipped_bag_is_written_to_out(bags, device, dtype):
    bag = bags[0].to(device, dtype)
    output = torch.zeros_like(bag)
    assert Engine(device=device).augment_bag(bag, p=0, out=output) is output
    assert torch.equal(output, bag)


@pytest.mark.parametrize("p", [-0.1, 50, float("nan"), "0.5", None])
def test_invalid_probability_is_rejected(engine, bags, p):
    with pytest.raises(ValueError, match=r"p must be a number in \[0, 1\]"):
        engine.augment_bag(bags[0], p=p)
    for wrapper in (Prefetcher, AugmentedBags):
        with pytest.raises(ValueError, match=r"p must be a number in \[0, 1\]"):
            wrapper(bags, engine, p=p)

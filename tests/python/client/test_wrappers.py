"""Prefetcher, AugmentedBags and Stylize: item formats, padding, state, pinning and Ctrl-C."""

import copy
import dataclasses
import io
import pickle
import signal
import sys
import threading
from collections import namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch
from fake_server import echo_rows, run_fake_server
from program import Process, run_tool, wait_until
from slideaug import AugmentedBags, Client, Error, Prefetcher, Stylize
from slideaug.v1.model_pb2 import Accepted
from torch.utils.data import ChainDataset, DataLoader, DistributedSampler, Subset

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create",
    "ignore:.*use of fork.*may lead to deadlocks",
    "ignore:'set_vital' is deprecated",
)

WIDTH = 24
Pair = namedtuple("Pair", "label bag")


@dataclasses.dataclass(frozen=True)
class Sample:
    features: object
    label: int


class NegatingClient:
    """Makes the expected result exact, and records the calls."""

    accepted = None

    def __init__(self):
        self.calls = []

    def augment_bag(self, bag, *, seed, key, epoch):
        self.calls.append((seed, key, epoch))
        return -bag


def create_bag(row_count, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).random((row_count, WIDTH), np.float32) + 1)


def assert_items_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor | np.ndarray):
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    elif isinstance(expected, Sample):
        assert_items_equal(vars(actual), vars(expected))
    elif isinstance(expected, dict | MappingProxyType):
        assert_items_equal(list(actual.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for actual_element, expected_element in zip(actual, expected, strict=True):
            assert_items_equal(actual_element, expected_element)
    else:
        assert actual == expected


A, B, COORDS = create_bag(3, 1), create_bag(5, 2), torch.ones(3, 2)
# Each function builds an item from its two bags.
ITEM_FORMATS = {
    "list": (lambda a, b: [a, b, a], {}),
    "tuple": (lambda a, b: (a.numpy(), b.double().numpy()), {}),
    "bag and label": (lambda a, b: [a[None], torch.tensor([1.0])], {}),
    "bag and coords": (lambda a, b: [a, COORDS], {}),
    "list of tuples": (lambda a, b: [(a, 0), (b, 1)], {}),
    "list of mappings": (lambda a, b: [{"x": a, "y": A}, {"x": b, "y": B}], {"field": "x"}),
    "tuple of lists": (lambda a, b: ([a, b], [COORDS, COORDS]), {}),
    "second of lists": (lambda a, b: (["a", "b"], [a, b]), {"field": -1}),
    "mapping of lists": (lambda a, b: {"features": [a, b], "label": [0, 1]}, {}),
    "mapping in tuple": (lambda a, b: ({"x": a}, 1), {"field": "x"}),
    "immutable mapping": (lambda a, b: MappingProxyType({"features": a}), {}),
    "namedtuples": (lambda a, b: [Pair(0, a), Pair(1, b)], {"field": "bag"}),
    "second of tuples": (lambda a, b: [(0, a), (1, b)], {"field": 1}),
    "dataclasses": (lambda a, b: [Sample(a, 0), Sample(b, 1)], {}),
    "only the field": (lambda a, b: (a, B), {"field": 0}),
    "empty bags": (lambda a, b: [(torch.empty(0), 0), None, (a[:0], 1), (b, 1)], {}),
    "stacked": (lambda a, b: (torch.stack([a, b[:3]]), torch.tensor([0, 1])), {}),
}


@pytest.mark.parametrize("name", ITEM_FORMATS)
def test_every_bag_is_augmented_and_nothing_else(name):
    create_item, options = ITEM_FORMATS[name]
    item, client = create_item(A, B), NegatingClient()
    (prefetched_item,) = Prefetcher(iter([item]), client, **options)
    assert_items_equal(prefetched_item, create_item(-A, -B))
    assert len(set(client.calls)) == len(client.calls)
    assert_items_equal(AugmentedBags([item], client, **options)[0], create_item(-A, -B))
    assert_items_equal(item, create_item(create_bag(3, 1), create_bag(5, 2)))


@pytest.mark.parametrize("padding_source", ["zeros", "mask", "lengths"])
def test_padded_batch_equals_list_of_its_bags(client, models_directory, padding_source):
    rows = torch.from_numpy(np.load(models_directory / "bag.npy"))
    generator = np.random.default_rng(0)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64) * 2:
        lengths = torch.from_numpy(generator.integers(0, 40, generator.integers(1, 5)))
        mask = torch.arange(int(lengths.max()) + int(generator.integers(2))) < lengths[:, None]
        if padding_source != "lengths" and generator.random() < 0.5:
            mask = mask.flip(1)
        padding = 0 if padding_source == "zeros" else -7
        batch = torch.full((*mask.shape, WIDTH), padding, dtype=dtype)
        batch[mask] = rows[: lengths.sum()].to(dtype)
        item = {"features": batch, "mask": mask, "lengths": lengths}
        options = {"seed": 1, "skip_distribution_check": True}
        (bags,) = Prefetcher([list(batch[mask].split(lengths.tolist()))], client, **options)
        if padding_source != "zeros":
            options[padding_source] = padding_source
        (result,) = Prefetcher([item], client, **options)
        assert (result["features"][~mask] == padding).all()
        assert (result["features"][mask] != batch[mask]).any(1).all()
        torch.testing.assert_close(result["features"][mask], torch.cat(bags), atol=1e-3, rtol=0.01)


def test_row_with_leading_zeros_is_not_padding():
    bag = np.zeros((3, WIDTH), np.float32)
    bag[1, -1] = 2
    assert_items_equal(AugmentedBags([bag], NegatingClient())[0], -bag)


PADDED = torch.nn.utils.rnn.pad_sequence([A, B], batch_first=True)
IS_ROW = PADDED.any(2)


@pytest.mark.parametrize(
    ("item", "options", "expected_message"),
    [
        ((PADDED, ~IS_ROW), {"mask": 1}, "got the inverse"),
        ((PADDED, IS_ROW.T), {"mask": 1}, r"mask must have shape \(2, 5\)"),
        ((PADDED, IS_ROW * 2), {"mask": 1}, "only 0 and 1"),
        ((PADDED, [3, 6]), {"lengths": 1}, r"2 integers in \[0, 5\]"),
        ((PADDED, IS_ROW), {"mask": 2}, "mask must be one of"),
        ((PADDED, IS_ROW), {"mask": 1, "lengths": 1}, "got both"),
        (([A, B], [3, 5]), {"lengths": 1}, "require items that are"),
        (A, {"field": 1}, "require items that are"),
        (PADDED[None], {}, "bag shape"),
        (("slide", A), {}, "pass field="),
        ([[A, B], [A, B]], {"field": 1}, "ambiguous"),
        (A, {"epoch": 1}, r"got \['epoch'\]"),
        (A, {"strenght": 1}, r"got \['strenght'\]"),
        (A, {"depth": 0}, "depth must be"),
    ],
)
def test_invalid_item_or_option_is_rejected(item, options, expected_message):
    with pytest.raises((ValueError, TypeError, KeyError), match=expected_message):
        list(Prefetcher([item], NegatingClient(), **options))


def test_item_is_captured_before_loader_reuses_its_buffers():
    item = {"features": torch.empty(3, WIDTH), "label": np.zeros(1), "names": [None]}

    def fill_item(index):
        item["features"][:], item["label"][:], item["names"][0] = A + index, index, str(index)
        return item

    expected = [
        {"features": -A - index, "label": np.array([float(index)]), "names": [str(index)]}
        for index in range(8)
    ]
    for loader in (map(fill_item, range(8)), DataLoader(range(8), None, collate_fn=fill_item)):
        assert_items_equal(list(Prefetcher(loader, NegatingClient())), expected)


def test_items_before_a_break_or_an_error_are_not_lost():
    def generate_items():
        yield from ((A, index) for index in range(6))
        raise OSError("unreadable bag")

    prefetcher = Prefetcher(generate_items(), NegatingClient())
    indices = [next(iter(prefetcher))[1]]
    with pytest.raises(OSError, match="unreadable bag"):
        indices.extend(index for _, index in prefetcher)
    assert indices == list(range(6))


def test_wrappers_have_attributes_of_wrapped_object():
    subset = Subset([(A, index) for index in range(8)], range(6))
    sampler = DistributedSampler(subset, num_replicas=2, rank=0)
    loader = DataLoader(subset, 2, sampler=sampler)
    prefetcher = Prefetcher(loader, NegatingClient())
    assert isinstance(prefetcher, DataLoader)
    assert (len(prefetcher), prefetcher.batch_size, prefetcher.dataset) == (2, 2, subset)
    prefetcher.set_epoch(3)
    prefetcher.timeout = 0.0
    assert (sampler.epoch, type(loader.timeout)) == (3, float)
    expected = [[-bags, indices] for bags, indices in loader]
    for duplicate in (pickle.loads(pickle.dumps(prefetcher)), copy.deepcopy(prefetcher)):
        assert_items_equal(list(duplicate), expected)

    dataset = AugmentedBags(subset, NegatingClient())
    assert dataset.indices == range(6)
    assert_items_equal(next(iter(DataLoader(dataset)))[0], -A[None])  # Subset has __getitems__.
    with pytest.raises(TypeError, match="Prefetcher"):
        AugmentedBags(ChainDataset([]), NegatingClient())


def save_and_load(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("wrapper", ["prefetcher", "dataset"])
def test_stateful_loader_resumes_at_next_item(client, models_directory, wrapper):
    create_stateful_loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    bags = np.load(models_directory / "bag.npy")[:160].reshape(8, 20, WIDTH)

    def create_loader():
        if wrapper == "dataset":
            return create_stateful_loader(AugmentedBags(bags, client))
        return Prefetcher(create_stateful_loader(bags), client)

    loader = create_loader()
    list(loader)
    items = iter(loader)
    for _ in range(3):
        next(items)
    resumed_loader = create_loader()
    resumed_loader.load_state_dict(save_and_load(loader.state_dict()))
    actual, expected = [*resumed_loader, *resumed_loader], [*items, *loader]
    assert len(actual) == 5 + 8
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_state_of_another_rank_repeats_no_draw(monkeypatch):
    client = NegatingClient()
    datasets = [AugmentedBags([A, B], client, seed=1) for _ in range(3)]
    state = datasets[0].state_dict()
    monkeypatch.setenv("RANK", "1")
    list(datasets[1])
    datasets[2].load_state_dict(state)
    list(datasets[2])
    assert len(set(client.calls)) == 4


@pytest.fixture
def replaceable_model():
    """Yields a client and the fields of the model that its server reports."""
    model = {"name": "m", "digest": "aa"}

    def handle_stream(header, data_requests, context):
        yield {"accepted": {"model": model}}
        yield from echo_rows(header, data_requests)

    with run_fake_server(handle_stream) as address:
        yield Client(address), model


def test_prefetcher_pins_model_across_epochs_and_checkpoints(replaceable_model):
    client, model = replaceable_model
    prefetcher, resumed_prefetcher = Prefetcher([A], client), Prefetcher([A], client)
    list(prefetcher)
    resumed_prefetcher.load_state_dict(prefetcher.state_dict())
    model["digest"] = "bb"
    for loader in (prefetcher, resumed_prefetcher):
        with pytest.raises(Error, match="expected digest aa; got digest bb") as error_info:
            list(loader)
        assert error_info.value.code == "FAILED_PRECONDITION"
    assert_items_equal(list(Prefetcher([A], client)), [A])


class ConstantModelClient:
    """Reports the model `digest`, without a server, so that workers can be forked."""

    digest = "aa"

    @property
    def accepted(self):
        return Accepted(model={"digest": self.digest})

    def augment_bag(self, bag, **options):
        return bag

    stylize_tiles = augment_bag


@pytest.mark.parametrize("wrapper", ["dataset", "stylize"])
def test_model_pinned_in_one_worker_binds_later_workers(wrapper):
    client = ConstantModelClient()
    if wrapper == "dataset":
        dataset, collate = AugmentedBags([A], client), None
    else:
        dataset, collate = [torch.zeros(3, 4, 4)], Stylize(client)
    loader = DataLoader(
        dataset, None, collate_fn=collate, num_workers=1, multiprocessing_context="fork"
    )
    list(loader)
    client.digest = "bb"
    with pytest.raises(Error, match="expected digest aa; got digest bb") as error_info:
        list(loader)
    assert error_info.value.code == "FAILED_PRECONDITION"


def test_abandoned_pass_cancels_its_calls():
    cancellations = []

    def handle_stream(header, data_requests, context):
        if not header.randomness.key.startswith(b"0 "):
            context.add_callback((terminated := threading.Event()).set)
            cancellations.append(terminated)
            terminated.wait(30)
        yield {"accepted": {}}
        yield from echo_rows(header, data_requests)

    with run_fake_server(handle_stream) as address:
        for _ in Prefetcher([A] * 9, Client(address), depth=2):
            wait_until(lambda: len(cancellations) == 2)
            break
        wait_until(lambda: all(event.is_set() for event in cancellations), 10)
    assert not [thread for thread in threading.enumerate() if thread.name == "slideaug"]


INTERRUPTED_PROGRAM = """
import signal, sys, time, numpy, slideaug
signal.signal(signal.SIGINT, signal.default_int_handler)
def generate_items():
    yield from [None] * int(sys.argv[2])  # None needs no call.
    yield from [numpy.ones((4, 16))] * 3
    print("started", flush=True)
client = slideaug.Client(sys.argv[1], retry_for=600)
items = iter(slideaug.Prefetcher(generate_items(), client))
for item in items:
    time.sleep(600)
"""


@pytest.mark.parametrize("ready_item_count", [0, 1], ids=["waiting", "training"])
def test_sigint_ends_program_whose_calls_are_retrying(tmp_path, ready_item_count):
    arguments = ("-c", INTERRUPTED_PROGRAM, f"unix:{tmp_path}/absent", ready_item_count)
    with Process(*arguments, program=sys.executable) as child:
        wait_until(child.read_stdout)
        child.process.send_signal(signal.SIGINT)
        assert child.wait_for_exit(10) == -signal.SIGINT


def test_wrappers_do_not_import_torch(server, models_directory):
    program = (
        "import sys, numpy, slideaug; client = slideaug.Client(sys.argv[1]);"
        "bags = numpy.load(sys.argv[2])[:200].reshape(1, 2, 100, -1);"
        "list(slideaug.Prefetcher(slideaug.AugmentedBags(bags, client), client, strength=0));"
        "print('torch' in sys.modules)"
    )
    arguments = (server.address, models_directory / "bag.npy")
    assert run_tool(sys.executable, "-c", program, *arguments) == "False\n"

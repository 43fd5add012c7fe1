"""Each argument of the Python client takes effect or is rejected, and its request metadata."""

import sys

import numpy as np
import pytest
import torch
from fake_server import echo_rows, run_fake_server
from program import augment_rows, run_tool
from slideaug import Client, Error, Stylize, Tls

TILE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
ROWS = np.ones((2, 24), np.float32)
ELEMENT_BYTES = {1: 2, 2: 2, 3: 4, 4: 8}  # By ElementType.


@pytest.mark.parametrize(
    ("view", "options"),
    [
        ("stain", {"alpha": 0.3}),
        ("stain", {"alpha": 1}),
        ("blur", {"content_size": 1024}),
        ("blur", {"model": "tiles"}),
        ("blur", {"styles": [TILE]}),
        ("blur", {"reference": TILE}),
    ],
)
def test_option_of_another_view_is_rejected(client, view, options):
    with pytest.raises(Error, match=next(iter(options)).rstrip("s")) as error_info:
        client.stylize_tiles(TILE, view=view, **options)
    assert error_info.value.code == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda client: client.augment_bag(ROWS, seed=0.5), "seed must be"),
        (lambda client: client.augment_bag(ROWS, epoch=-1), "epoch must be"),
        (lambda client: client.embed_slide(TILE, views=[]), "at least one view"),
        (lambda client: client.embed_slide(TILE, alpha=1), 'only with the view "style"'),
        (lambda client: Stylize(client, p=50), "p must be"),
        (lambda client: Stylize(client, seed=1), r"got \['seed'\]"),
        (lambda client: Tls(key="client.key"), "key requires cert"),
        (lambda client: Client(timeout=0), "timeout must be"),
        (lambda client: Client(retry_for=float("nan")), "retry_for must be"),
    ],
)
def test_invalid_argument_is_rejected(client, call, expected_message):
    with pytest.raises((ValueError, TypeError, Error), match=expected_message):
        call(client)


def test_distribution_check_can_be_skipped(client, models_directory):
    bag = np.load(models_directory / "bag.npy") * 1000
    with pytest.raises(Error) as error_info:
        client.augment_bag(bag)
    assert error_info.value.code == "INVALID_ARGUMENT"
    assert client.augment_bag(bag, skip_distribution_check=True).shape == bag.shape


def test_default_key_equals_that_of_cpp_client():
    keys = []

    def handle_stream(header, data_requests, context):
        if header.rows:  # The command validates its options with an empty bag.
            keys.append(header.randomness.key)
        yield {"accepted": {}}
        row_index = header.first_row
        for request in data_requests:
            yield {"chunk": {"first_row": row_index, "rows": request.rows}}
            row_index += len(request.rows) // (header.width * ELEMENT_BYTES[header.element_type])

    # Every dtype represents these values exactly. The key covers only 64 of the columns.
    bag = torch.from_numpy(np.random.default_rng(0).integers(-99, 99, (4096, 80))).float()
    with run_fake_server(handle_stream) as address:
        client = Client(address, connections=1)
        augment_rows(bag.numpy(), "--server", address)
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            client.augment_bag(bag.to(dtype))
        client.augment_bag(np.asfortranarray(bag), key=None)
        assert len(set(keys)) == 1
        bag[-1, 0] += 1
        client.augment_bag(bag)
    assert len(set(keys)) == 2


def test_caller_id_is_constant_only_within_a_process():
    caller_ids = []

    def handle_stream(header, data_requests, context):
        caller_ids.append(dict(context.invocation_metadata())["x-slideaug-caller"])
        yield {"accepted": {}}
        yield from echo_rows(header, data_requests)

    program = (
        "import os, sys, numpy, slideaug\n"
        "def call(): slideaug.Client(sys.argv[1]).augment_bag(numpy.ones((1, 1), 'f4'))\n"
        "call(), call()\n"
        "os.wait() if os.fork() else call()"
    )
    with run_fake_server(handle_stream) as address:
        run_tool(sys.executable, "-c", program, address)
    assert caller_ids[0] == caller_ids[1] != caller_ids[2]

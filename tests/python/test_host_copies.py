"""Counts the bytes that the C++ client and the server copy on the host for one bag."""

import os
import re

import pytest
from program import PROGRAM, run_unchecked

ROW_COUNT = 150_000  # The client stores the results of a larger bag without memcpy.
BAG_BYTES = ROW_COUNT * 24 * 4
# To derive the default key, the client gathers 16 of the 24 values of each row.
KEY_COPY_COUNT = 16 / 24


def count_copied_bytes(model_path, device, round_count, flags):
    """`bench` runs the client and the server in one process, with one call in each round."""
    result = run_unchecked(
        *("bench", "--model", model_path, "--device", device, "--via", "tcp", "--rows", ROW_COUNT),
        *("--strength", 0, "--rounds", round_count, "--seconds", 0.001, *flags),
        env=os.environ | {"LD_PRELOAD": str(PROGRAM.with_name("libslideaug_copy_counter.so"))},
    )
    assert result.returncode == 0, result.stderr
    return int(re.search(r"copied bytes: (\d+)", result.stderr)[1])


@pytest.mark.parametrize(
    ("flags", "expected_count"), [((), 2), (("--no-shared-memory",), 3)], ids=["shared", "grpc"]
)
def test_host_copy_count(models_directory, device, flags, expected_count):
    model_path = models_directory / "bags.safetensors"
    # The difference removes the copies that start-up makes.
    short_run_bytes, long_run_bytes = (
        count_copied_bytes(model_path, device, n, flags) for n in (1, 5)
    )
    copy_count = (long_run_bytes - short_run_bytes) / (4 * BAG_BYTES) - KEY_COPY_COUNT
    print(f"{copy_count:.2f} host copies")
    assert copy_count == pytest.approx(expected_count, abs=0.25)

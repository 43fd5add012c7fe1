"""Runs the client's tests that do not concern the network with an Engine in place of the Client."""

# ruff: noqa: F401

import pytest
import slideaug
from test_arguments import (
    test_distribution_check_can_be_skipped,
    test_invalid_argument_is_rejected,
    test_option_of_another_view_is_rejected,
)
from test_calls import (
    test_generated_seed_is_reported_and_reproduces_result,
    test_invalid_bag_is_rejected_and_client_stays_usable,
    test_invalid_tiles_are_rejected,
    test_out_receives_result_in_place,
    test_result_has_input_format_and_input_is_unmodified,
    test_tensor_keeps_dtype_and_device,
    test_tiles_match_command_line_in_every_format,
    test_transparency_is_composited_on_white,
)
from test_composed_views import (
    test_generated_views_are_distinct_and_reproducible,
    test_server_validates_steps_and_settings,
)
from test_loaders import (
    test_adapters_use_stable_keys,
    test_item_container_type_is_preserved,
    test_prefetcher_preserves_order_and_tracks_epoch,
)
from test_whitening import test_model_without_whitening_is_rejected


@pytest.fixture(scope="module")
def client(models_directory):
    return slideaug.Engine(models_directory)

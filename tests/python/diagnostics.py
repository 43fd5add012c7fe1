"""A pytest plugin that bounds every test and adds running processes to failure reports."""

import os
import time

import program
import pytest

LONG_RUN_TIMEOUT_SECONDS = 2 * 3600
GPU_TEST_TIMEOUT_SECONDS = 120

# Subprocess waits expire at this fraction of the test's timeout. A hung program then fails with
# its command line and output, and only a hang in the test itself reaches pytest-timeout.
SUBPROCESS_TIMEOUT_FRACTION = 0.9


def pytest_collection_modifyitems(config, items):
    if config.getoption("timeout") is not None or "PYTEST_TIMEOUT" in os.environ:
        return
    for item in items:
        if "SLIDEAUG_LONG_TESTS" in os.environ:
            item.add_marker(pytest.mark.timeout(LONG_RUN_TIMEOUT_SECONDS))
        elif "cuda" in item.name:
            item.add_marker(pytest.mark.timeout(GPU_TEST_TIMEOUT_SECONDS))


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_set_timer(settings):
    """Returns None, so pytest-timeout still sets its own timer."""
    program.set_test_deadline(time.monotonic() + SUBPROCESS_TIMEOUT_FRACTION * settings.timeout)


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_cancel_timer():
    program.set_test_deadline(None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Processes that have exited are already in the captured log."""
    report = yield
    if report.failed and (description := program.describe_running_processes()):
        report.sections.append(("Background processes", description))
    return report

"""The harness fails on each kind of error that a page can have."""

from types import SimpleNamespace

import pytest

from manual.commands import check_commands
from manual.harness import run_blocks
from manual.pages import Block
from manual.session import Session, get_build_environment


@pytest.fixture
def session(tmp_path):
    with Session(tmp_path, get_build_environment(), get_fixture=None) as session:
        yield session


def run_fences(session, *fences):
    """Each fence is (the text after the backticks, the block's text)."""
    blocks = [Block("page", 1, *info.partition(" ")[::2], text) for info, text in fences]
    run_blocks(session, blocks, SimpleNamespace(check=lambda session: None))


def test_blocks_share_their_state(session):
    run_fences(
        session,
        ("sh", "mkdir inner; cd inner; export COUNT=3"),
        ("csv a.csv", "it's\n"),
        ("python", "import os\ntext = open('a.csv').read().strip() * int(os.environ['COUNT'])"),
        ("python", "print(text, 0.5)"),
        ("text output", "it'sit'sit's 12"),
    )
    assert (session.directory / "inner/a.csv").read_text() == "it's\n"


@pytest.mark.parametrize(
    ("fences", "expected_message"),
    [
        ([("sh", "false\ntrue")], "failed"),
        ([("sh", "false | cat")], "failed"),
        ([("sh", "mkdir empty; true --out empty")], "is empty"),
        ([("sh", "slideaug serve --no-such-flag &")], "a server exited"),
        ([("sh", "echo https://example.invalid/a.svs")], "no local copy"),
        ([("sh", "echo example.invalid:50051")], "not a loopback host"),
        ([("sh", "echo 1 row"), ("text output", "1 tile")], "not in the output"),
        ([("python", "undefined_name")], "NameError"),
        ([("python", "...")], "omits code"),
        ([("nginx", "server {}")], "no runner"),
    ],
)
def test_faulty_block_fails(session, fences, expected_message):
    with pytest.raises(AssertionError, match=expected_message):
        run_fences(session, *fences)


def test_addresses_become_reserved_loopback_ports(session):
    text = session.localize_text("slideaug serve --metrics 0.0.0.0:9464 &\nx $(hostname):50051")
    address, metrics_address = session.get_address(), session.get_address(9464)
    assert text.splitlines() == [
        f"slideaug serve --listen {address} --metrics {metrics_address} &",
        f"x {address.replace('127.0.0.1', 'localhost')}",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "slideaug no-such-command",
        "for k in 0; do slideaug-trainer folds bags \\\n --encoder x; done",
        "make no-such-target",
        "python -m bench.bag_study lung --no-such-flag",
    ],
)
def test_unknown_command_or_flag_is_detected(text):
    with pytest.raises(AssertionError):
        check_commands(text)

"""The reference pages name everything that the programs, the package and the protocol offer."""

import inspect
import re

import pytest
import slideaug
from program import REPOSITORY_ROOT

from manual.commands import FLAG_PATTERN, list_flags, list_subcommands


def read_page(name):
    return (REPOSITORY_ROOT / "docs" / name).read_text()


def read_command_sections():
    """Maps each second-level heading of commands.md to its text."""
    parts = re.split(r"^## (.*)\n", read_page("commands.md"), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def find_flags(*texts):
    return set(FLAG_PATTERN.findall(" ".join(texts))) | {"--help"}


def test_every_command_and_flag_is_described():
    sections = read_command_sections()
    shared_text = sections.pop("Shared flags")
    assert set(sections) == set(list_subcommands("slideaug"))
    for command, text in sections.items():
        trainer_text = read_page("training.md") if command == "study" else ""
        flags = list_flags("slideaug", command)
        assert not flags - find_flags(text, shared_text, trainer_text), command
        first_cells = re.findall(r"^\| (`--.*?) \|", text, re.MULTILINE)
        assert not find_flags(*first_cells) - flags, command


def test_every_trainer_command_and_flag_is_described():
    text = read_page("training.md")
    described_flags = find_flags(text, read_command_sections()["Shared flags"])
    for command in list_subcommands("slideaug-trainer"):
        assert f"`{command}`" in text
        assert not list_flags("slideaug-trainer", command) - described_flags, command


def test_every_rpc_is_described():
    service = (REPOSITORY_ROOT / "proto/slideaug/v1/augmentation.proto").read_text()
    table = read_page("protocol.md").partition("## Methods")[2].split("\n\n")[1]
    described_methods = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    assert described_methods == re.findall(r"rpc (\w+)\(", service)


def test_every_cpp_method_is_described():
    header = (REPOSITORY_ROOT / "client/cpp/client.h").read_text()
    methods = set(re.findall(r"^  absl::Status\S* (\w+)\(", header, re.MULTILINE))
    assert set(re.findall(r"`Client::(\w+)`", read_page("protocol.md"))) == methods


def test_every_python_name_and_keyword_is_described():
    pytest.importorskip("torch")
    words = set(re.findall(r"\w+", " ".join(re.findall("`([^`\n]+)`", read_page("python.md")))))
    objects = {name: getattr(slideaug, name) for name in slideaug.__all__}
    for backend in (slideaug.Client, slideaug.Engine):
        objects |= dict(inspect.getmembers(backend, inspect.isfunction))
    for name, value in objects.items():
        if not name.startswith("_"):
            assert name in words
            parameters = inspect.signature(value).parameters.values()
            keywords = {p.name for p in parameters if p.default is not inspect.Parameter.empty}
            # Only the loaders that a framework rebuilds pass `augmenter`.
            assert not keywords - words - {"augmenter"}, name

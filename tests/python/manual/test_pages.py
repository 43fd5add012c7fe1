"""Every code block of the manual runs, and every command that it mentions exists."""

import ast

import pytest
from program import REPOSITORY_ROOT, run_tool

from manual.commands import (
    FLAG_PATTERN,
    PROGRAMS,
    check_commands,
    list_flags,
    list_script_flags,
    list_subcommands,
)
from manual.exemptions import EXEMPTIONS
from manual.harness import list_runnable_blocks, run_page
from manual.pages import PAGES, read_blocks, read_inline_code

# Flags of Docker, Apptainer, clangd and pip that the manual mentions without their program.
FOREIGN_FLAGS = {
    *("--build-arg", "--network", "--ipc", "--pid", "--containall", "--compile-commands-dir"),
}


@pytest.mark.parametrize("page", [page for page in PAGES if list_runnable_blocks(page)])
@pytest.mark.timeout(900)
def test_page_runs(page, tmp_path, request):
    run_page(page, tmp_path, request)


@pytest.mark.parametrize("exemption", EXEMPTIONS, ids=lambda row: f"{row.page}:{row.marker}")
def test_exempt_blocks_have_valid_syntax_and_flags(exemption):
    blocks = [block for block in read_blocks(exemption.page) if exemption.matches(block)]
    assert len(blocks) == exemption.block_count, [str(block) for block in blocks]
    assert exemption.test or exemption.reason
    if exemption.test:
        path, _, name = exemption.test.partition("::")
        assert f"def {name}(" in (REPOSITORY_ROOT / "tests/python" / path).read_text()
    for block in blocks:
        if block.language == "sh":
            run_tool("bash", "-n", "-c", block.text)
            check_commands(block.text)
        elif block.language == "python":
            ast.parse(block.text)
        else:
            assert exemption.test, f"{block}: only a test can check the language {block.language}"


@pytest.fixture(scope="module")
def known_flags():
    flags = FOREIGN_FLAGS | list_script_flags(*REPOSITORY_ROOT.glob("bench/*.py")) | {"--version"}
    for name in PROGRAMS:
        flags.update(*(list_flags(name, subcommand) for subcommand in list_subcommands(name)))
    return flags


@pytest.mark.parametrize("page", PAGES)
def test_inline_commands_and_flags_exist(page, known_flags):
    for text in read_inline_code(page):
        if text.startswith("--") or text.split(" ")[0] in list_subcommands("slideaug"):
            assert set(FLAG_PATTERN.findall(text)) <= known_flags, text
        else:
            check_commands(text)

"""Runs the code blocks of a page in order, as a reader would.

| Opening fence | Action |
|---|---|
| ```sh, ```python | Runs in the page's Session. Each `--out PATH` must then exist. |
| ```text output | Each line must occur in the previous block's output, whatever its numbers. |
| ```LANGUAGE NAME | Is written to the file NAME. |
| Any other | Needs a runner in the page's case, or a row in exemptions.py. |

The case of docs/NAME.md is cases/NAME.py; cases/readme.py and cases/models.py are those of the two
README files. A case defines:

    prepare(session)    Optional. Writes the inputs that the page names; see inputs.py.
    check(session)      Asserts on the results, after the last block.
    BEFORE, AFTER       Optional. {marker: function(session)}, called around each block that
                        contains the marker.
    REPLACEMENTS        Optional. {text: replacement}, only to shorten a run.
    RUNNERS             Optional. {language: function(session, block)}.
"""

import ast
import importlib
import re
import shlex
from pathlib import Path

from manual.commands import split_commands
from manual.exemptions import find_exemption
from manual.pages import read_blocks
from manual.session import Session, get_build_environment

CASE_NAMES = {"README.md": "readme", "models/README.md": "models"}


def list_runnable_blocks(page):
    return [block for block in read_blocks(page) if not find_exemption(block)]


def run_page(page, root, request, environment=None):
    """Runs and checks `page` in the directory `root`. `request` is pytest's fixture.

    `environment` replaces the build's environment, so that its PATH selects an installation.
    """
    case = importlib.import_module(f"manual.cases.{CASE_NAMES.get(page, Path(page).stem)}")
    environment = environment or get_build_environment()
    with Session(root, environment, request.getfixturevalue) as session:
        run_blocks(session, list_runnable_blocks(page), case)


def run_blocks(session, blocks, case):
    before, after, replacements, runners = (
        getattr(case, name, {}) for name in ("BEFORE", "AFTER", "REPLACEMENTS", "RUNNERS")
    )
    for marker in (*before, *after, *replacements):
        assert any(marker in block.text for block in blocks), f"no block contains {marker!r}"
    if hasattr(case, "prepare"):
        case.prepare(session)
    output = ""
    for block in blocks:
        try:
            _call_hooks(session, block, before)
            if block.language in runners:
                runners[block.language](session, block)
            else:
                output = _run_block(session, block, replacements, output)
            _call_hooks(session, block, after)
        except AssertionError as error:
            error.add_note(f"in the block at {block}")
            raise
    case.check(session)


def _call_hooks(session, block, hooks):
    for marker, hook in hooks.items():
        if marker in block.text:
            hook(session)


def _run_block(session, block, replacements, previous_output):
    text = block.text
    for original, replacement in replacements.items():
        text = text.replace(original, replacement)
    if block.argument == "output":
        _check_output(block.text, previous_output)
    elif block.argument:
        session.run_shell(f"printf %s {shlex.quote(text)} >{shlex.quote(block.argument)}")
    elif block.language == "sh":
        output = session.run_shell(text)
        _check_output_paths(session, text)
        return output
    else:
        assert block.language == "python", "the block has no runner, and no row in exemptions.py"
        statements = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Expr))
        assert "..." not in map(ast.unparse, statements), "the block omits code with `...`"
        return session.run_python(text)
    return ""


def _mask_numbers(text):
    return " ".join(re.sub(r"[-+]?\d[\d.,]*", "N", text).split())


def _check_output(expected_text, output):
    masked_output = _mask_numbers(output)
    for line in expected_text.splitlines():
        assert _mask_numbers(line) in masked_output, f"{line!r} is not in the output:\n{output}"


def _check_output_paths(session, text):
    for words in split_commands(text):
        if "--out" in words and "$" not in (path := words[words.index("--out") + 1]):
            found_path = session.run_shell(f"find {path} ! -type d -size +0 -print -quit")
            assert found_path, f"--out {path} is empty"

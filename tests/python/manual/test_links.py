"""Every link to a file or a heading resolves, in the manual and in source code."""

import os
import re
from urllib.parse import unquote, urlsplit

import pytest
from program import REPOSITORY_ROOT, run_tool

from manual.pages import PAGES, read_anchors, read_links

PAGE_MENTION_PATTERN = r"\<(docs/[a-z_-]+|models/README|tests/[a-z0-9_/]+)\.md(#[a-z0-9-]+)?"


def is_resolvable(source_page, target):
    parts = urlsplit(target)
    path = (
        os.path.normpath(f"{source_page}/../{unquote(parts.path)}") if parts.path else source_page
    )
    if not (REPOSITORY_ROOT / path).exists():
        return False
    return not parts.fragment or parts.fragment in read_anchors(path)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "tests/format_v1/README.md"])
def test_links_resolve(page):
    targets = [target for target in read_links(page) if not urlsplit(target).scheme]
    assert [target for target in targets if not is_resolvable(page, target)] == []


def test_pages_named_in_source_code_exist():
    """Covers comments and error messages."""
    if not (REPOSITORY_ROOT / ".git").exists():
        pytest.skip("the source tree is not a git checkout")
    command = ("grep", "--untracked", "-IEon", PAGE_MENTION_PATTERN, "--", ":!tests/python/manual")
    lines = run_tool("git", *command, ":!*.md", cwd=REPOSITORY_ROOT).splitlines()
    assert [line for line in lines if not is_resolvable("README.md", line.split(":")[2])] == []


def test_readme_links_to_every_page():
    linked_pages = {re.sub("#.*", "", target) for target in read_links("README.md")}
    assert set(PAGES) - linked_pages == {"README.md"}


@pytest.mark.parametrize("target", ["missing.md", "#missing", "../README.md#missing"])
def test_broken_link_is_detected(target):
    assert not is_resolvable("docs/methods.md", target)

"""Parses the Markdown pages of the manual. A page is named by its path in the repository."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache

import pytest
from program import REPOSITORY_ROOT

markdown_it = pytest.importorskip("markdown_it")

PAGES = (
    "README.md",
    *sorted(f"docs/{path.name}" for path in REPOSITORY_ROOT.glob("docs/*.md")),
    "models/README.md",
)


@dataclass(frozen=True)
class Block:
    """A code block. Its opening fence reads "```language argument"."""

    page: str
    line_number: int
    language: str
    argument: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line_number}"


@cache
def _parse_page(page):
    parser = markdown_it.MarkdownIt("commonmark").enable("table")
    return parser.parse((REPOSITORY_ROOT / page).read_text())


def _list_inline_tokens(page):
    return [child for token in _parse_page(page) for child in token.children or ()]


def read_blocks(page):
    """Includes indented blocks, whose language is empty."""
    blocks = []
    for token in _parse_page(page):
        if token.type in ("fence", "code_block"):
            language, _, argument = token.info.partition(" ")
            blocks.append(Block(page, token.map[0] + 1, language, argument, token.content))
    return blocks


def read_inline_code(page):
    return [token.content for token in _list_inline_tokens(page) if token.type == "code_inline"]


def read_links(page):
    """Returns the targets of the page's links and images."""
    targets = (token.attrGet("href") or token.attrGet("src") for token in _list_inline_tokens(page))
    return [target for target in targets if target]


def read_anchors(page):
    """Returns the anchors that GitHub generates for the page's headings."""
    tokens, counts, anchors = _parse_page(page), Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{counts[slug]}" if counts[slug] else slug)
            counts[slug] += 1
    return anchors

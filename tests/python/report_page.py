"""Reads a study's report.html as text, and inspects its layout in Chromium."""

import shutil
from contextlib import contextmanager
from html.parser import HTMLParser
from pathlib import Path

import pytest

# The printable width of an A4 page with the report's margins.
PRINT_WIDTH_PX = 703
LAYOUTS = (("screen", 800), ("screen", 1440), ("print", PRINT_WIDTH_PX))
LAYOUT_SCRIPT = Path(__file__).with_name("report_layout.js").read_text()


class ReportParser(HTMLParser):
    """Collects the tags, attributes, text and table rows of report.html in `directory`."""

    def __init__(self, directory):
        super().__init__()
        self.tags, self.attributes, self.text, self.rows = set(), set(), "", []
        self._cell_start = 0
        self.source = (directory / "report.html").read_text()
        self.feed(self.source)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(attrs)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self._cell_start = len(self.text)
        elif tag == "br":
            self.text += " "

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.rows[-1].append(" ".join(self.text[self._cell_start :].split()))

    def handle_data(self, data):
        self.text += data

    def find_rows(self, heading):
        """Returns the other cells of each row whose first cell is `heading`."""
        return [row[1:] for row in self.rows if row[0] == heading]


@contextmanager
def open_report(directory):
    """Yields a Playwright page. Fails if the report logs a message or requests another resource."""
    sync_api = pytest.importorskip("playwright.sync_api")
    if not (executable_path := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    url = (directory / "report.html").as_uri()
    messages, requested_urls = [], []
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path)
        page = browser.new_page(offline=True)
        page.set_default_timeout(120_000)
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", messages.append)
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(url)
        yield page
        browser.close()
    assert messages == []
    assert requested_urls == [url]


def find_layout_problems(page):
    """Expands every section, and returns the problems of each of LAYOUTS."""
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    problems = []
    for media, width_px in LAYOUTS:
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width_px, "height": 1000})
        problems += [f"{media} {width_px} px: {text}" for text in page.evaluate(LAYOUT_SCRIPT)]
    return problems

"""The code blocks that test_pages.py does not run. It still checks their syntax and flags."""

from typing import NamedTuple


class Exemption(NamedTuple):
    """Covers the `block_count` blocks of `page` that contain `marker`.

    `test` is the test that runs them, as "path::name" under tests/python. Otherwise `reason` says
    why no test can.
    """

    page: str
    marker: str
    test: str = ""
    reason: str = ""
    block_count: int = 1

    def matches(self, block):
        return block.page == self.page and self.marker in block.text


EXEMPTIONS = (
    Exemption("README.md", "make wheel", test="test_wheels.py::test_readme_quick_start"),
    Exemption(
        "docs/development.md", "make gpu-bundle", reason="It needs a second host with a GPU."
    ),
    Exemption(
        "docs/evidence.md",
        "bench.feature_check",
        reason="It needs real slides, and 21 runs of three pretrained encoders.",
    ),
    Exemption("docs/installing.md", "make wheel", test="test_wheels.py::test_readme_quick_start"),
    Exemption(
        "docs/installing.md",
        "make package",
        reason="It compiles the project again. The recipe tests the package that it builds.",
    ),
    Exemption(
        "docs/installing.md",
        "slideaug::client",
        test="test_install.py::test_cmake_project_links_installed_client",
    ),
    Exemption(
        "docs/installing.md",
        "examples/cpp",
        test="test_install.py::test_cmake_project_links_installed_client",
    ),
)


def find_exemption(block):
    return next((exemption for exemption in EXEMPTIONS if exemption.matches(block)), None)

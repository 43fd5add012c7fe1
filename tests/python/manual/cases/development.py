import re

from program import PROGRAM

from manual import inputs


def prepare(session):
    (session.directory / "build").symlink_to(PROGRAM.parents[1])
    inputs.link_repository_paths(session.directory, ".env", "pyproject.toml", "tests")
    # The outer run's workers would otherwise share their settings with this run.
    session.run_shell("unset ${!PYTEST_@}")


def check(session):
    output = session.get_output("pytest")
    assert re.search(r"PASSED +\] [1-9]", output)
    assert re.search(r"[1-9]\d* passed", output)

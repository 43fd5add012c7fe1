"""Help, usage errors and `inspect` start without LibTorch, and other commands keep one process."""

import os
import re
import shutil
from pathlib import Path

import pytest
from program import PROGRAM, run_expecting_failure, run_program, run_unchecked


def run_and_list_libraries(*arguments):
    """Returns the exit status, and the libraries that the process initialized in any executable."""
    result = run_unchecked(*arguments, env=os.environ | {"LD_DEBUG": "libs"})
    libraries = re.findall(r"calling init: \S*/([^/\s]+)$", result.stderr, re.MULTILINE)
    assert "libc.so.6" in libraries
    return result.returncode, " ".join(libraries)


def test_help_and_usage_errors_load_no_large_library():
    command_list = run_program("--help").partition("SUBCOMMANDS:")[2]
    commands = re.findall(r"^  (\S+)", command_list, re.MULTILINE)
    assert len(commands) >= 14
    successes = [("--help",), ("--version",), *((command, "--help") for command in commands)]
    usage_errors = [(), ("unknown",), ("augment",), ("serve", "--max-streams", 0)]
    for arguments in successes + usage_errors:
        exit_status, libraries = run_and_list_libraries(*arguments)
        assert (exit_status == 0) == (arguments in successes)
        assert not re.search("torch|libc10|opencv|grpc", libraries), arguments


def test_inspect_does_not_load_libtorch(models_directory, server):
    for arguments in (
        [models_directory / "bag.npy"],
        [models_directory / "bags.safetensors"],
        ["--server", server.address],
    ):
        exit_status, libraries = run_and_list_libraries("inspect", *arguments)
        assert exit_status == 0
        assert not re.search("torch|libc10", libraries), arguments


def test_engine_command_loads_libtorch(tmp_path):
    exit_status, libraries = run_and_list_libraries("bench", "--model", tmp_path / "missing")
    assert exit_status == 1
    assert "libtorch_cpu" in libraries


def test_server_runs_in_launched_process(server):
    process_directory = Path(f"/proc/{server.process.pid}")
    assert "libtorch_cpu" in (process_directory / "maps").read_text()
    assert (process_directory / "comm").read_text() == "slideaug\n"


@pytest.mark.parametrize(("command", "name"), [("serve", "engine"), ("inspect", "inspect")])
def test_incomplete_installation_names_missing_file(tmp_path, command, name):
    (tmp_path / "bin").mkdir()
    (tmp_path / "lib").symlink_to(PROGRAM.parents[1] / "lib")
    program = shutil.copy(PROGRAM, tmp_path / "bin")
    arguments = ["bag.h5"] if command == "inspect" else []
    message = run_expecting_failure(command, *arguments, program=program)
    assert f"{tmp_path}/libexec/slideaug-{name}: cannot be run" in message

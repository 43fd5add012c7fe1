"""Runs the built programs with bounded waits, and logs every process for the failure report."""

import logging
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

REPOSITORY_ROOT = Path(__file__).parents[2]
PROGRAM = Path(os.environ.get("SLIDEAUG", "build/bin/slideaug")).resolve()
TRAINER = PROGRAM.with_name("slideaug-trainer")

MAX_LOGGED_CHARACTERS = 4000
SERVER_START_TIMEOUT_SECONDS = 120

_logger = logging.getLogger(__name__)
_test_deadline = None
_running_processes = set()
_port_reservations = []


def set_test_deadline(deadline):
    """Makes every wait in this module end by `deadline`, a time.monotonic() value or None."""
    global _test_deadline
    _test_deadline = deadline


def limit_timeout(timeout_seconds):
    """Shortens `timeout_seconds`, which may be None, so that it ends by the test's deadline."""
    if _test_deadline is None:
        return timeout_seconds
    remaining_seconds = max(_test_deadline - time.monotonic(), 1)
    return remaining_seconds if timeout_seconds is None else min(timeout_seconds, remaining_seconds)


def _read_output_file(file):
    """Uses pread, because the file offset is shared with the process that writes."""
    byte_count = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), byte_count, 0).decode(errors="replace")


def describe_running_processes():
    return "\n".join(process.describe() for process in list(_running_processes))


class Process:
    """A child process, which is killed and logged when its context exits.

    `options` go to subprocess.Popen. Standard output and standard error default to temporary
    files, so the child never blocks on them.
    """

    def __init__(self, *arguments, program=PROGRAM, **options):
        self.command = [str(argument) for argument in (program, *arguments)]
        self._stdout_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._start_time = time.monotonic()
        default_options = {"stdout": self._stdout_file, "stderr": self._stderr_file, "text": True}
        self.process = subprocess.Popen(self.command, **default_options | options)
        _running_processes.add(self)

    def read_stdout(self):
        return _read_output_file(self._stdout_file)

    def read_stderr(self):
        return _read_output_file(self._stderr_file)

    def wait_for_exit(self, timeout_seconds=None):
        """Returns the exit status."""
        timeout_seconds = limit_timeout(timeout_seconds)
        try:
            return self.process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            message = f"no exit within {timeout_seconds:.0f} s:\n{self.describe()}"
            raise AssertionError(message) from None

    def read_process_status(self, field):
        """Returns a numeric field of /proc/PID/status. Memory sizes are in KiB."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0])

    def read_peak_memory_bytes(self):
        return 1024 * self.read_process_status("VmHWM")

    def describe(self):
        """Returns the command line, the exit status and the end of each output stream."""
        exit_status = self.process.poll()
        state = f"exit status {exit_status}"
        if exit_status is None:
            state = f"running with threads {self._count_threads_by_state()}"
        elapsed_seconds = time.monotonic() - self._start_time
        lines = [f"$ {shlex.join(self.command)}", f"{state} after {elapsed_seconds:.1f} s"]
        for name, text in (("stdout", self.read_stdout()), ("stderr", self.read_stderr())):
            if text:
                lines.append(f"{name}: {text[-MAX_LOGGED_CHARACTERS:].rstrip()}")
        return "\n".join(lines)

    def _count_threads_by_state(self):
        """Counts threads by name and scheduler state, which tells a deadlock from a busy loop."""
        counts = Counter()
        with suppress(OSError):  # Threads may exit during the scan.
            for path in Path(f"/proc/{self.process.pid}/task").glob("*/stat"):
                name, _, fields = path.read_text().partition("(")[2].rpartition(") ")
                counts[f"{name}:{fields[:1]}"] += 1
        return dict(counts)

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        _running_processes.discard(self)
        _logger.info("%s", self.describe())
        with self.process, self._stdout_file, self._stderr_file:
            self.process.kill()


class Server(Process):
    """`slideaug serve` on loopback. The constructor returns once the server is listening.

    `command_prefix` is a wrapper command that executes the server.
    """

    def __init__(
        self,
        models_directory,
        *flags,
        listen="127.0.0.1:0",
        command_prefix=(),
        program=PROGRAM,
        **options,
    ):
        model_flags = ("--models", models_directory) if models_directory else ()
        address_flags = ("--listen", listen, "--metrics", "127.0.0.1:0")
        command = (*command_prefix, program, "serve", *model_flags, *address_flags, *flags)
        super().__init__(*command[1:], program=command[0], **options)
        try:
            self.address = wait_for_address(self, "listening")
        except BaseException:
            self.__exit__()
            raise
        self.metrics_address = _find_address(self, "metrics")
        self.health_address = _find_address(self, "health")

    def scrape_metrics(self):
        """Maps (metric name, *sorted label values) to the sample's value."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}/metrics", timeout=30) as response:
            families = text_string_to_metric_families(response.read().decode())
        return {
            (sample.name, *sorted(sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }


def _find_address(server, label):
    for line in server.read_stdout().splitlines(keepends=True):
        if line.startswith(f"{label} on") and line.endswith("\n"):
            return line.split()[-1]
    return None


def wait_for_address(server, label):
    """Waits for the process to print "`label` on ADDRESS", and returns the address."""
    deadline = time.monotonic() + limit_timeout(SERVER_START_TIMEOUT_SECONDS)
    while not (address := _find_address(server, label)):
        is_starting = server.process.poll() is None and time.monotonic() < deadline
        assert is_starting, f"the server did not print '{label} on':\n{server.describe()}"
        time.sleep(0.01)
    return address


def run_unchecked(*arguments, timeout_seconds=None, **options):
    """Returns a subprocess.CompletedProcess with any exit status. `options` are Process's."""
    with Process(*arguments, **options) as child:
        exit_status = child.wait_for_exit(timeout_seconds)
        return subprocess.CompletedProcess(
            child.command, exit_status, child.read_stdout(), child.read_stderr()
        )


def _format_result(result):
    return f"$ {shlex.join(result.args)}\nexit status {result.returncode}\n{result.stderr}"


def run_program(*arguments, **options):
    """Asserts that the program succeeds, and returns its standard output."""
    result = run_unchecked(*arguments, **options)
    assert result.returncode == 0, _format_result(result)
    return result.stdout


def run_expecting_failure(*arguments, **options):
    """Asserts that the program fails without a crash, and returns its standard error."""
    result = run_unchecked(*arguments, **options)
    assert result.returncode > 0, _format_result(result)
    return result.stderr


run_trainer = partial(run_program, program=TRAINER)
run_trainer_expecting_failure = partial(run_expecting_failure, program=TRAINER)


def run_tool(program, *arguments, **options):
    """Like run_program, for another executable."""
    return run_program(*arguments, program=program, **options)


def measure_peak_memory_bytes(*arguments):
    """Runs the program from a small parent, because a child inherits its parent's peak RSS."""
    # The parent's timeout expires first, so that the program is not orphaned.
    timeout_seconds = limit_timeout(3600) - 0.5
    script = (
        "import resource, subprocess, sys;"
        f"subprocess.run(sys.argv[1:], check=True, timeout={timeout_seconds});"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return 1024 * int(run_tool(sys.executable, "-c", script, PROGRAM, *arguments).split()[-1])


def wait_until(predicate, timeout_seconds=60):
    """Polls `predicate` until it is true, and returns the elapsed time in seconds."""
    timeout_seconds = limit_timeout(timeout_seconds)
    start_time = time.monotonic()
    while not predicate():
        elapsed_seconds = time.monotonic() - start_time
        assert elapsed_seconds < timeout_seconds, f"still false after {elapsed_seconds:.0f} s"
        time.sleep(0.05)
    return time.monotonic() - start_time


def run_concurrently(function, arguments):
    """Calls `function` on every argument, in one thread per call, and returns the results."""
    arguments = list(arguments)
    with ThreadPoolExecutor(len(arguments)) as executor:
        return list(executor.map(function, arguments))


def reserve_address():
    """Returns a loopback address that refuses connections until a test's server binds it.

    A bound socket that never listens keeps the kernel from assigning the port to a parallel test.
    Servers can still bind the port, because they set SO_REUSEADDR too.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _port_reservations.append(reservation)
    return f"127.0.0.1:{reservation.getsockname()[1]}"


def import_adain_model(weights_directory, output_directory):
    """Converts encoder.pth and decoder.pth in `weights_directory`, and returns the model's path."""
    model_path = output_directory / "model.safetensors"
    encoder_flags = ("--encoder", weights_directory / "encoder.pth")
    decoder_flags = ("--decoder", weights_directory / "decoder.pth")
    run_program("import-adain", *encoder_flags, *decoder_flags, "--out", model_path)
    return model_path


def augment_rows(rows, *flags):
    """Passes an array through `slideaug augment`."""
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/in.npy", rows)
        run_program("augment", f"{directory}/in.npy", "--out", f"{directory}/out.npy", *flags)
        return np.load(f"{directory}/out.npy")

"""A reader's terminal and Python interpreter, confined to one directory and to loopback."""

import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

from program import PROGRAM, Process, reserve_address, wait_until

DEFAULT_PORT = "50051"

# Each driver reads script paths from standard input, and creates PATH.done after each script.
SHELL_DRIVER = """
set -euo pipefail
shopt -s inherit_errexit
while read -r _script; do source "$_script" </dev/null; : >"$_script.done"; done
"""
PYTHON_DRIVER = """
def _run_scripts():
    import os, pathlib, sys
    for line in sys.stdin:
        script = pathlib.Path(line.strip())
        variables = script.with_name("environment").read_text().split("\\0")[:-1]
        os.environ.update(variable.split("=", 1) for variable in variables)
        os.chdir(os.environ["PWD"])
        exec(compile(script.read_text(), script, "exec"), globals())
        pathlib.Path(f"{script}.done").touch()
_run_scripts()
"""

LOCAL_ADDRESS_PATTERN = re.compile(r"(?:127\.0\.0\.1|0\.0\.0\.0|localhost):([1-9]\d*)")
ADDRESS_PATTERN = re.compile(r"(?<![\w.-])(?<!-newkey )([\w.-]+):\d{4,5}\b")
REMOTE_URL_PATTERN = re.compile(r"https?://(?!127\.0\.0\.1:|localhost:)[^\s'\")]+")
SERVE_COMMAND_PATTERN = re.compile(r"^[^#\n]*?\bslideaug serve\b(?:\\\n|[^\n#])*", re.MULTILINE)


class _Interpreter(Process):
    """Runs scripts one at a time. Its context ends its background jobs too."""

    def __init__(self, program, *arguments, **options):
        options |= {"stdin": subprocess.PIPE, "start_new_session": True}
        super().__init__(*arguments, program=program, **options)

    def run_script(self, script_path):
        """Asserts that the script succeeds, and returns its standard output."""
        output_offset, done_path = len(self.read_stdout()), Path(f"{script_path}.done")
        print(script_path, file=self.process.stdin, flush=True)
        wait_until(lambda: done_path.exists() or self.process.poll() is not None, 3600)
        assert done_path.exists(), (
            f"{script_path.read_text()}\nfailed:\n{self.read_stderr()[-3000:]}"
        )
        return self.read_stdout()[output_offset:]

    def __exit__(self, *exception_info):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        super().__exit__(*exception_info)


def get_build_environment():
    """Returns the test's environment, with the built programs and this Python first on PATH."""
    search_path = f"{PROGRAM.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    return {**os.environ, "PATH": search_path}


class Session(ExitStack):
    """Runs shell and Python text in `directory`, with the PATH of `environment`.

    Shell text shares one bash. Python text shares one interpreter, which follows the shell's
    working directory and exported variables. Every local port becomes a free loopback port, and a
    URL becomes the file in `downloads_directory` that has its base name.
    """

    def __init__(self, root, environment, get_fixture):
        super().__init__()
        self.directory, self.downloads_directory = root / "work", root / "downloads"
        self.get_fixture = get_fixture
        self._scripts_directory, self._script_count = root / "scripts", 0
        self._addresses, self._outputs = defaultdict(reserve_address), []
        self._server_count, self._python = 0, None
        for name in ("work", "downloads", "scripts", "home"):
            (root / name).mkdir(parents=True)
        self._environment = {
            "HF_HOME": str(Path.home() / ".cache/huggingface"),
            **environment,
            "HOME": str(root / "home"),
            # A block must neither install into the test's environment nor reach a remote host.
            "PIP_REQUIRE_VIRTUALENV": "1",
            "PIP_NO_INDEX": "1",
            "GIT_ALLOW_PROTOCOL": "file",
        }
        self._environment.pop("SLIDEAUG_TOKEN", None)
        self._shell = self._start_interpreter("bash", "-c", SHELL_DRIVER)

    def get_address(self, port=DEFAULT_PORT):
        """Returns the loopback address that stands for `port` in the page."""
        return self._addresses[str(port)]

    def get_output(self, marker):
        """Returns the standard output of the latest text that contained `marker`."""
        return next(output for text, output in reversed(self._outputs) if marker in text)

    def localize_text(self, text):
        """Replaces the addresses and URLs of `text`."""
        text = SERVE_COMMAND_PATTERN.sub(_add_listen_flag, text).replace("$(hostname)", "localhost")
        text = LOCAL_ADDRESS_PATTERN.sub(self._replace_address, text)
        remote_hosts = set(ADDRESS_PATTERN.findall(text)) - {"127.0.0.1", "localhost"}
        assert not remote_hosts, f"{remote_hosts} is not a loopback host: write $(hostname)"
        return REMOTE_URL_PATTERN.sub(self._replace_url, text)

    def run_shell(self, text):
        """Returns standard output, once the servers that `text` starts are listening."""
        output = self._run_text(self._shell, self.localize_text(text))
        self._outputs.append((text, output))
        commands = SERVE_COMMAND_PATTERN.findall(text)
        if started_count := sum(c.rstrip().endswith("&") and ">" not in c for c in commands):
            self._server_count += started_count
            wait_until(lambda: self._are_servers_listening() or not self._has_jobs(), 120)
            assert self._are_servers_listening(), f"a server exited:\n{self._shell.read_stderr()}"
        return output

    def run_python(self, text):
        """Returns standard output."""
        self._run_text(self._shell, f"env -0 >'{self._scripts_directory}/environment'")
        self._python = self._python or self._start_interpreter("python", "-uc", PYTHON_DRIVER)
        output = self._run_text(self._python, self.localize_text(text))
        self._outputs.append((text, output))
        return output

    def _start_interpreter(self, *command):
        return self.enter_context(_Interpreter(*command, cwd=self.directory, env=self._environment))

    def _run_text(self, interpreter, text):
        self._script_count += 1
        script_path = self._scripts_directory / str(self._script_count)
        script_path.write_text(text)
        return interpreter.run_script(script_path)

    def _are_servers_listening(self):
        return self._shell.read_stdout().count("listening on") >= self._server_count

    def _has_jobs(self):
        return bool(self._run_text(self._shell, "jobs -r"))

    def _replace_address(self, match):
        address = self.get_address(match[1])
        # A certificate for $(hostname) is valid only for the name.
        return address.replace("127.0.0.1", "localhost") if "localhost" in match[0] else address

    def _replace_url(self, match):
        path = self.downloads_directory / match[0].rpartition("/")[2]
        assert path.exists(), f"{match[0]} has no local copy: prepare() must write {path}"
        return path.as_uri()


def _add_listen_flag(match):
    if "--listen" in match[0]:
        return match[0]
    return match[0].replace("slideaug serve", f"slideaug serve --listen 127.0.0.1:{DEFAULT_PORT}")

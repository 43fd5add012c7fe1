"""Downloading an encoder from a mock Hugging Face Hub on loopback."""

import email.utils
import hashlib
import http.server
import re
import threading
from collections import namedtuple
from contextlib import contextmanager

import pytest
from images import create_image
from program import (
    Process,
    run_expecting_failure,
    run_program,
    run_unchecked,
    wait_until,
)

hub = pytest.importorskip("huggingface_hub")

COMMIT_HASH = "c" * 40
TOKEN = "hf_secret"
WEIGHTS_NAME = "pytorch_model.bin"

Request = namedtuple("Request", "method file_name authorization offset")


class MockHandler(http.server.BaseHTTPRequestHandler):
    """Calls `server.faults`, one per request for the weights, before it responds normally."""

    def do_HEAD(self):
        file_name = self.path.rpartition("/")[2]
        byte_range = re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        self.offset = int(byte_range[1]) if byte_range else 0
        self.body = self.server.files.get(file_name)
        request = Request(self.command, file_name, self.headers["Authorization"], self.offset)
        self.server.requests.append(request)
        if file_name == WEIGHTS_NAME and self.server.faults:
            self.server.faults.pop(0)(self)
        else:
            self.send_default_response()

    def do_GET(self):
        self.do_HEAD()

    def send_body(self, status, body=b"error page", headers=(), sent_byte_count=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent_byte_count])

    def log_message(self, *arguments):
        pass


class HubHandler(MockHandler):
    """Redirects downloads to a second server, as the real hub does for large files."""

    def send_default_response(self):
        authorization, server = self.headers["Authorization"], self.server
        if authorization == "Bearer hf_without_access":
            self.send_body(403)
        elif authorization != f"Bearer {TOKEN}" and (authorization or server.is_gated):
            self.send_body(401)
        elif self.body is None:
            self.send_body(404)
        else:
            headers = {
                "Location": f"http://{server.storage_host}:{server.storage.server_port}{self.path}",
                "X-Repo-Commit": COMMIT_HASH,
                "X-Linked-Etag": f'"{server.hash_function(self.body).hexdigest()}"',
                "X-Linked-Size": len(self.body),
            }
            self.send_body(302, b"redirect", headers)


class StorageHandler(MockHandler):
    def send_default_response(self, sent_byte_count=None):
        if not self.offset:
            self.send_body(200, self.body, sent_byte_count=sent_byte_count)
            return
        headers = {"Content-Range": f"bytes {self.offset}-{len(self.body) - 1}/{len(self.body)}"}
        self.send_body(206, self.body[self.offset :], headers, sent_byte_count)


def fail_with(status, retry_after=0):
    return lambda handler: handler.send_body(status, headers={"Retry-After": retry_after})


def disconnect_after(byte_count):
    return lambda handler: handler.send_default_response(byte_count)


def send_altered_body(alter):
    return lambda handler: handler.send_body(200, alter(handler.body))


def list_weight_offsets(server):
    return [request.offset for request in server.requests if request.file_name == WEIGHTS_NAME]


@contextmanager
def serve(handler_class, files):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        server.files, server.requests, server.faults = files, [], []
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def mock_hub(encoder_directory, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in encoder_directory.iterdir()}
    with serve(HubHandler, files) as server, serve(StorageHandler, files) as storage:
        server.storage, server.storage_host = storage, "localhost"
        server.is_gated, server.hash_function = False, hashlib.sha256
        for name in ("HF_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("no_proxy", "*")
        yield server


@pytest.fixture
def extract_command(tmp_path):
    """The output directory is last."""
    (tmp_path / "tiles").mkdir()
    create_image(32, 32).save(tmp_path / "tiles/tile.png")
    return ("extract", tmp_path / "tiles", "--encoder", "lab/model", "--out", tmp_path)


def test_gated_model_is_downloaded_once_into_hub_cache(
    mock_hub, extract_command, tmp_path, monkeypatch
):
    mock_hub.is_gated = True
    error = run_expecting_failure(*extract_command)
    assert f"request access at http://127.0.0.1:{mock_hub.server_port}/lab/model" in error
    assert "set HF_TOKEN" in error
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text(f"{TOKEN}\n")
    assert "model lab/model" in run_program(*extract_command)

    mock_hub.requests.clear()
    run_program(*extract_command)
    assert not mock_hub.requests
    cached_path = hub.try_to_load_from_cache("lab/model", WEIGHTS_NAME, tmp_path / "home/hub")
    assert cached_path.endswith(f"{COMMIT_HASH}/{WEIGHTS_NAME}")
    assert not list(tmp_path.glob("home/**/*.incomplete"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE" in run_expecting_failure(*extract_command)
    assert not mock_hub.requests


@pytest.mark.parametrize("storage_host", ["localhost", "127.0.0.1"])
def test_padded_token_is_sent_only_to_the_hub(mock_hub, extract_command, monkeypatch, storage_host):
    mock_hub.is_gated, mock_hub.storage_host = True, storage_host
    monkeypatch.setenv("HF_TOKEN", f" {TOKEN}\r\n")
    run_program(*extract_command)
    assert {request.authorization for request in mock_hub.storage.requests} == {None}


@pytest.mark.parametrize(
    ("token", "expected_error"),
    [
        ("hf_expired", "the token is invalid or has expired"),
        ("hf_without_access", "the token has no access to this model"),
        ("hf_first\nhf_second", "the Hugging Face token contains whitespace"),
    ],
)
def test_rejected_token_is_explained_and_not_printed(
    mock_hub, extract_command, monkeypatch, token, expected_error
):
    mock_hub.is_gated = True
    monkeypatch.setenv("HF_TOKEN", token)
    error = run_expecting_failure(*extract_command)
    assert expected_error in error
    assert "hf_" not in error


def test_expired_token_does_not_block_a_public_model(mock_hub, extract_command, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    run_program(*extract_command)


def test_transient_failures_are_retried_and_resumed(mock_hub, extract_command):
    past_date = email.utils.formatdate(0, usegmt=True)
    mock_hub.faults = [fail_with(429, 1), fail_with(503, past_date), lambda handler: None]
    # More failures than the limit, which counts only those since the last progress.
    mock_hub.storage.faults = [*[fail_with(502)] * 5, disconnect_after(1000), *[fail_with(500)] * 5]
    result = run_unchecked(*extract_command)
    assert result.returncode == 0, result.stderr
    assert "HTTP 429 for lab/model; retrying in 1s" in result.stderr
    assert "HTTP 503 for lab/model; retrying in 0" in result.stderr
    assert list_weight_offsets(mock_hub.storage) == [0] * 6 + [1000] * 6


def test_retries_are_bounded(mock_hub, extract_command):
    mock_hub.storage.faults = [fail_with(503)] * 100
    assert "HTTP 503 for lab/model (attempts: 7)" in run_expecting_failure(*extract_command)
    assert len(list_weight_offsets(mock_hub.storage)) == 7


@pytest.mark.parametrize(
    ("second_run_faults", "damages_partial_file", "expected_offsets"),
    [([], False, [1000]), ([send_altered_body(bytes)], False, [1000]), ([], True, [1000, 0])],
    ids=["resumed", "range-ignored", "damaged"],
)
def test_next_run_continues_the_download(
    mock_hub, extract_command, tmp_path, second_run_faults, damages_partial_file, expected_offsets
):
    mock_hub.storage.faults = [disconnect_after(1000), fail_with(429, 3600)]
    assert "run the command again in 1h to resume" in run_expecting_failure(*extract_command)
    (partial_path,) = tmp_path.glob("home/**/*.incomplete")
    if damages_partial_file:
        partial_path.write_bytes(bytes(1000))
    mock_hub.storage.requests.clear()
    mock_hub.storage.faults = list(second_run_faults)
    run_program(*extract_command)
    assert list_weight_offsets(mock_hub.storage) == expected_offsets


@pytest.mark.parametrize(
    ("hash_function", "alter", "expected_error"),
    [
        (hashlib.sha256, lambda body: body[:-1] + b"?", "download checksum mismatch"),
        (hashlib.sha1, lambda body: body[:-1], "download size mismatch"),
        (hashlib.sha1, lambda body: body + b"?", "download size mismatch"),
    ],
)
def test_corrupt_download_is_not_cached(
    mock_hub, extract_command, hash_function, alter, expected_error
):
    mock_hub.hash_function = hash_function
    mock_hub.storage.faults = [send_altered_body(alter)]
    assert expected_error in run_expecting_failure(*extract_command)
    run_program(*extract_command)


def test_concurrent_processes_download_once(mock_hub, extract_command, tmp_path):
    may_respond = threading.Event()

    def respond_later(handler):
        may_respond.wait()
        handler.send_default_response()

    mock_hub.storage.faults = [respond_later]
    commands = [(*extract_command[:-1], tmp_path / name) for name in ("first", "second")]
    try:
        with Process(*commands[0]) as first, Process(*commands[1]) as second:
            wait_until(
                lambda: (
                    f"another process to download {WEIGHTS_NAME}"
                    in first.read_stderr() + second.read_stderr()
                )
            )
            may_respond.set()
            assert (first.wait_for_exit(), second.wait_for_exit()) == (0, 0)
    finally:
        may_respond.set()
    assert list_weight_offsets(mock_hub.storage) == [0]


def test_unsupported_model_is_refused_before_its_weights_are_downloaded(mock_hub, extract_command):
    assert ".pt2" in run_expecting_failure(*extract_command[:3], "musk", *extract_command[4:])
    assert not mock_hub.requests
    mock_hub.files["config.json"] = b'{"model_type": "swin"}'
    assert ".pt2" in run_expecting_failure(*extract_command)
    assert {request.file_name for request in mock_hub.requests} == {"config.json"}

"""The Python client against servers that are secured, overloaded, unresponsive or restarted."""

import os
import random
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from certificates import issue_certificate
from program import Server, reserve_address, run_program, wait_until
from slideaug import Client, Error, Tls

ROWS = 4 * np.random.default_rng(0).random((100_000, 24), np.float32)
PARTITION_COUNT = 4  # Of a call with all of ROWS.
ACTIVE_STREAMS_METRIC = ("slideaug_active_requests", "AugmentBag")
SERVED_ROWS_METRIC = ("slideaug_rows_total", "bags")


def wait_for_active_streams(server, expected_count):
    wait_until(lambda: server.scrape_metrics()[ACTIVE_STREAMS_METRIC] == expected_count)


def test_tls_token_and_client_certificate(models_directory, tmp_path):
    issue_certificate(tmp_path, "ca")
    issue_certificate(tmp_path, "other-ca")
    issue_certificate(tmp_path, "client", "ca")
    (tmp_path / "token").write_text(token := "0123456789abcdef\n")
    ca_path, other_ca_path = tmp_path / "ca.crt", tmp_path / "other-ca.crt"
    identity = (tmp_path / "client.crt", tmp_path / "client.key")
    flags = ("--tls-client-ca", ca_path, "--token-file", tmp_path / "token")
    with Server(models_directory, *issue_certificate(tmp_path, "server", "ca"), *flags) as server:
        client = Client(server.address, token=token, tls=Tls(ca_path, *identity, name="server"))
        np.testing.assert_array_equal(client.augment_bag(ROWS, strength=0), ROWS)
        for options, expected_message in (
            ({"tls": Tls(ca_path, *identity)}, "requires a token"),
            ({"tls": Tls(other_ca_path, *identity), "retry_for": 1e9}, "certificate"),
            ({"tls": Tls(ca_path, *identity, name="other-host"), "retry_for": 1e9}, "mismatch"),
            ({"tls": Tls(ca_path), "token": token, "retry_for": 0}, "no response"),
            ({"token": token, "retry_for": 0}, "no response"),
        ):
            with pytest.raises(Error, match=expected_message):
                Client(server.address, **options).list_models()


def test_unix_socket_address(models_directory, tmp_path):
    with Server(models_directory, listen=f"unix:{tmp_path}/socket") as server:
        assert Client(server.address).list_models()


def test_unreachable_replica_is_skipped(server):
    address = f"{reserve_address()},{server.address}"
    for _ in range(8):
        assert Client(address, retry_for=0).list_models()


def test_unreachable_server_error_includes_address():
    address = reserve_address()
    with pytest.raises(Error, match=f"no response from server {address}") as error_info:
        Client(address, retry_for=0.2).list_models()
    assert error_info.value.code == "UNAVAILABLE"


def test_invalid_client_arguments_are_rejected(server):
    with pytest.raises(ValueError, match="HOST:PORT"):
        Client(f"http://{server.address}")
    with pytest.raises(ValueError, match="connections must be a positive integer; got 0"):
        Client(server.address, connections=0)


def test_fragmented_tcp_stream(client, server):
    def forward_fragments(source, destination, seed):
        rng = random.Random(seed)
        while data := source.recv(rng.choice([1, 2, 7, 9, 14, 5000])):
            destination.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(3) as executor:
        proxied_client = Client(f"127.0.0.1:{listener.getsockname()[1]}", retry_for=0, timeout=30)
        future = executor.submit(
            lambda: [proxied_client.augment_bag(ROWS[:count], seed=1) for count in (3000, 0, 1)]
        )
        with (
            listener.accept()[0] as client_socket,
            socket.create_connection(server.address.split(":")) as server_socket,
        ):
            sockets = (client_socket, server_socket)
            for seed, (source, destination) in enumerate([sockets, sockets[::-1]]):
                destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                executor.submit(forward_fragments, source, destination, seed)
            future.exception()  # Waits without raising, so that the sockets are shut down.
            for proxy_socket in sockets:
                proxy_socket.shutdown(socket.SHUT_RDWR)
    for result in future.result():
        np.testing.assert_array_equal(result, client.augment_bag(ROWS[: len(result)], seed=1))


def test_non_grpc_port_raises_error(server):
    with pytest.raises(Error, match="no response"):
        Client(server.metrics_address, retry_for=0, timeout=30).list_models()


def test_draining_server_finishes_active_call(models_directory):
    flags = ("--threads", 1, "--grace", 600)
    with Server(models_directory, *flags) as server, ThreadPoolExecutor(1) as executor:
        future = executor.submit(Client(server.address, retry_for=0).augment_bag, ROWS)
        wait_for_active_streams(server, PARTITION_COUNT)
        server.process.terminate()
        assert future.result().shape == ROWS.shape


def test_connection_age_and_stream_limit_are_transparent(models_directory, client):
    rows = ROWS[:20_000]
    expected = client.augment_bag(rows, seed=1)
    flags = ("--connection-age", 0.2, "--max-streams", 1, "--log", "none")
    with Server(models_directory, *flags) as server:
        shared_client = Client(server.address)
        with ThreadPoolExecutor(4) as executor:
            results = list(
                executor.map(lambda _: shared_client.augment_bag(rows, seed=1), range(4))
            )
        metrics = server.scrape_metrics()
        assert metrics["slideaug_requests_total", "AugmentBag", "RESOURCE_EXHAUSTED"] > 0
        # More partitions than --max-streams: the rejected ones are retried.
        np.testing.assert_array_equal(shared_client.augment_bag(ROWS, strength=0), ROWS)
        client_without_retries = Client(server.address, retry_for=0)
        client_without_retries.list_models()
        time.sleep(0.5)  # Exceeds --connection-age.
        client_without_retries.list_models()
    np.testing.assert_allclose(results, [expected] * 4, atol=1e-3)


@pytest.mark.parametrize("same_model", [True, False])
def test_call_resumes_after_restart_only_with_same_model(
    models_directory, client, tmp_path, same_model
):
    model_path = tmp_path / "bags.safetensors"
    if same_model:
        shutil.copy(models_directory / model_path.name, model_path)
    else:
        bag_path = models_directory / "bag.npy"
        run_program("train-denoiser", bag_path, "--out", model_path, "--max-steps", 1)
    address = reserve_address()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(Client(address).augment_bag, ROWS, seed=1)
        with Server(models_directory, "--threads", 1, listen=address) as first_server:
            wait_until(lambda: first_server.scrape_metrics()[SERVED_ROWS_METRIC] > 20_000)
        with Server(tmp_path, listen=address) as second_server:
            if not same_model:
                assert "results cannot be combined" in str(future.exception(120))
                return
            np.testing.assert_allclose(
                future.result(120), client.augment_bag(ROWS, seed=1), atol=1e-3
            )
            assert 0 < second_server.scrape_metrics()[SERVED_ROWS_METRIC] < len(ROWS)


def test_stalled_call_times_out_and_releases_gil(models_directory):
    with Server(models_directory) as server, ThreadPoolExecutor(1) as executor:
        server.process.send_signal(signal.SIGSTOP)
        future = executor.submit(Client(server.address, timeout=1).augment_bag, ROWS)
        iteration_count = 0
        while not future.done():
            time.sleep(0.01)
            iteration_count += 1
    assert future.exception().code == "DEADLINE_EXCEEDED"
    assert iteration_count > 10


@pytest.fixture
def default_sigint_handler():
    """A process that was started in the background inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
def test_keyboard_interrupt_cancels_all_partitions(models_directory):
    with Server(models_directory, "--log", "none") as server, ThreadPoolExecutor(1) as executor:

        def send_sigint():
            wait_for_active_streams(server, PARTITION_COUNT)
            os.kill(os.getpid(), signal.SIGINT)

        client = Client(server.address)
        executor.submit(send_sigint)
        with pytest.raises(KeyboardInterrupt):
            client.augment_bag(ROWS, strength=1, steps=50)
        wait_for_active_streams(server, 0)
        metrics = server.scrape_metrics()
        assert metrics[SERVED_ROWS_METRIC] < len(ROWS)
        assert metrics["slideaug_requests_total", "AugmentBag", "OK"] == 0
        assert client.augment_bag(ROWS[:1]).shape == (1, 24)

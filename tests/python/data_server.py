"""A server with a data root, which requires a token."""

import tempfile
from contextlib import contextmanager

from program import Server


@contextmanager
def serve_data_root(data_root, models_directory, *flags):
    """Yields the flags with which a command connects to the server."""
    with tempfile.NamedTemporaryFile("w") as token_file:
        print("a-token-for-these-tests", file=token_file, flush=True)
        token_flags = ("--token-file", token_file.name)
        with Server(models_directory, "--data-root", data_root, *token_flags, *flags) as server:
            yield ("--server", server.address, *token_flags)

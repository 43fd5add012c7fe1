"""A fixture that imports the modules of another project from its source directory."""

import importlib
import sys

import pytest


@pytest.fixture
def import_peer_module(peer_directory, monkeypatch):
    """Imports a module without its packages' __init__.py, which need every optional dependency."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    package_names = []

    def import_module(peer_name, source_directory, module_name):
        root, parts = peer_directory(peer_name) / source_directory, module_name.split(".")
        package_names.append(parts[0])
        for length in range(1, len(parts)):
            package = type(sys)(".".join(parts[:length]))
            package.__path__ = [str(root.joinpath(*parts[:length]))]
            sys.modules[package.__name__] = package
        return importlib.import_module(module_name)

    yield import_module
    for name in [name for name in sys.modules if name.split(".")[0] in package_names]:
        del sys.modules[name]

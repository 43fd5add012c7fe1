"""The installed programs, C++ client and Python package, used from outside the repository."""

import os
import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from program import PROGRAM, REPOSITORY_ROOT, TRAINER, Server, augment_rows, run_program, run_tool


@pytest.fixture(scope="module")
def install_prefix(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prefix")
    run_tool("cmake", "--install", PROGRAM.parents[1], "--prefix", directory)
    return directory


@pytest.fixture(scope="module")
def installed_server(install_prefix, models_directory, tmp_path_factory):
    """The installed server with an empty environment, serving `bags` and its bundled model."""
    directory = tmp_path_factory.mktemp("models")
    shutil.copy(models_directory / "bags.safetensors", directory)
    with Server(directory, program=install_prefix / "bin/slideaug", env={}) as server:
        yield server


@pytest.fixture
def expected_outputs(installed_server, models_directory, tmp_path):
    """Writes bag.f32 and tile.png in tmp_path, and returns the command line's results for them."""
    rows = np.load(models_directory / "bag.npy").astype(np.float32)
    rows.tofile(tmp_path / "bag.f32")
    Image.effect_noise((80, 64), 40).convert("RGB").save(tmp_path / "tile.png")
    flags = ("--server", installed_server.address, "--seed", 1)
    run_program("stylize", tmp_path / "tile.png", "--out", tmp_path / "expected.png", *flags)
    return augment_rows(rows, *flags), np.asarray(Image.open(tmp_path / "expected.png"))


def test_cmake_project_links_installed_client(
    install_prefix, installed_server, expected_outputs, tmp_path
):
    prefix_flag = f"-DCMAKE_PREFIX_PATH={install_prefix};{os.environ['CONDA_PREFIX']}"
    source_directory = shutil.copytree(REPOSITORY_ROOT / "examples/cpp", tmp_path / "source")
    run_tool("cmake", "-S", source_directory, "-B", tmp_path / "build", "-G", "Ninja", prefix_flag)
    run_tool("cmake", "--build", tmp_path / "build")
    example_path = tmp_path / "build/example"
    run_tool(example_path, installed_server.address, "bag.f32", 24, "tile.png", cwd=tmp_path)
    expected_rows, expected_tile = expected_outputs
    epoch_rows = [np.fromfile(tmp_path / f"epoch-{epoch}.f32", np.float32) for epoch in (0, 1)]
    np.testing.assert_allclose(epoch_rows[0], expected_rows.ravel(), atol=1e-3)
    assert np.abs(epoch_rows[0] - epoch_rows[1]).mean() > 0.01
    np.testing.assert_array_equal(Image.open(tmp_path / "styled.png"), expected_tile)
    assert not re.search("torch|opencv", run_tool("ldd", example_path))


def test_client_installs_from_git_and_from_sdist(installed_server, expected_outputs, tmp_path):
    source_directory = tmp_path / "source"
    ignore_generated = shutil.ignore_patterns("*_pb2*", "__pycache__")
    for name in ("proto", "client/python", "deploy/wheel"):
        shutil.copytree(REPOSITORY_ROOT / name, source_directory / name, ignore=ignore_generated)
    for name in (".gitignore", "CMakeLists.txt", "pyproject.toml"):
        shutil.copy(REPOSITORY_ROOT / name, source_directory)
    identity_flags = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init"], ["add", "."], [*identity_flags, "commit", "--message=Test"]):
        run_tool("git", *arguments, cwd=source_directory)

    def build_wheel(name, requirement):
        run_tool(
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "--no-deps",
            "--wheel-dir",
            tmp_path / name,
            requirement,
        )
        return next((tmp_path / name).iterdir())

    git_url = f"git+{source_directory.as_uri()}"
    wheel_path = build_wheel("bare_url", git_url)
    subdirectory_path = build_wheel("subdirectory", f"{git_url}#subdirectory=client/python")
    run_tool(
        sys.executable,
        "-m",
        "build",
        "--sdist",
        "--outdir",
        "sdist",
        source_directory / "client/python",
        cwd=tmp_path,
    )
    shutil.rmtree(source_directory)
    sdist_wheel_path = build_wheel("from_sdist", next((tmp_path / "sdist").iterdir()))
    assert (
        wheel_path.read_bytes() == subdirectory_path.read_bytes() == sdist_wheel_path.read_bytes()
    )

    run_tool(sys.executable, "-m", "venv", tmp_path / "venv")
    python, environment = tmp_path / "venv/bin/python", os.environ | {"PATH": "", "PYTHONPATH": ""}
    run_tool(python, "-m", "pip", "install", "--no-compile", wheel_path, env=environment)
    script = f"""
import importlib.metadata, numpy as np, slideaug
client = slideaug.Client("{installed_server.address}")
np.save("rows", client.augment_bag(np.fromfile("bag.f32", "f4").reshape(-1, 24), seed=1))
np.save("tile", client.stylize_tiles("tile.png", seed=1))
try:
    slideaug.Engine()
except ImportError as error:
    assert "make wheel" in str(error)
    print(importlib.metadata.version("slideaug"))
"""
    assert run_tool(python, "-c", script, cwd=tmp_path, env=environment) == run_program("--version")
    expected_rows, expected_tile = expected_outputs
    np.testing.assert_allclose(np.load(tmp_path / "rows.npy"), expected_rows, atol=1e-3)
    np.testing.assert_array_equal(np.load(tmp_path / "tile.npy"), expected_tile)


def test_engine_is_found_through_installed_program(install_prefix):
    script = """
import sys, slideaug, slideaug._extension
sys.path[:] = [path for path in sys.path if not path.endswith("lib/slideaug")]
print(slideaug.Engine(device="cpu").list_models()[0].name, slideaug._extension.extension.__file__)
"""
    environment = os.environ | {"PATH": str(install_prefix / "bin")}
    name, path = run_tool(sys.executable, "-c", script, env=environment).split()
    assert (name, path) == ("strap", str(install_prefix / "lib/slideaug/slideaug_native.abi3.so"))


def test_conda_recipe_pins_tested_versions():
    yaml, deploy_directory = pytest.importorskip("yaml"), REPOSITORY_ROOT / "deploy"
    recipe = yaml.safe_load((deploy_directory / "conda/recipe.yaml").read_text())
    tested_specs = {
        line
        for name in ("build", "cpu")
        for line in (deploy_directory / f"env/{name}.txt").read_text().splitlines()
    }
    host_specs = {spec.replace("==", "") for spec in recipe["requirements"]["host"]}
    assert host_specs - tested_specs == {"re2"}
    assert recipe["package"]["version"] == run_program("--version").strip()


@pytest.mark.parametrize("program", [PROGRAM, TRAINER], ids=lambda path: path.name)
def test_every_command_has_example_with_valid_flags(program):
    command_list = run_program("--help", program=program).partition("SUBCOMMANDS:")[2]
    commands = re.findall(r"^  (\S+)", command_list, re.MULTILINE)
    assert len(commands) >= 5
    for command in commands:
        options, _, example = run_program(command, "--help", program=program).partition("Example:")
        assert example.split()[:2] == [program.name, command]
        assert set(re.findall(r"--[\w-]+", example)) <= set(re.findall(r"--[\w-]+", options))

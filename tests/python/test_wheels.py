"""The wheels in SLIDEAUG_WHEELS, installed in new virtual environments without conda.

`make test` packs the build under test; `make test SLIDEAUG_WHEELS=dist` tests other wheels.
"""

import json
import os
import re
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from manual import inputs
from manual.harness import run_page
from program import (
    REPOSITORY_ROOT,
    Server,
    augment_rows,
    run_program,
    run_tool,
    run_unchecked,
)

# The first test downloads PyTorch and its CUDA libraries.
pytestmark = pytest.mark.timeout(1200)

# Their wheels include other copies of the engine's libraries.
NEIGHBOR_PACKAGES = {
    "cv2": "opencv-python-headless",
    "grpc": "grpcio",
    "h5py": "h5py",
    "PIL": "pillow",
}
ENGINE_SCRIPT = """
import slideaug
try:
    print(slideaug.Engine(device="auto").device)
    slideaug.Engine(device="cuda")
except (ImportError, slideaug.Error) as error:
    print(error)
"""


class VirtualEnvironment:
    """Its commands have only its own bin/ on PATH, and the host's oldest libstdc++."""

    def __init__(self, directory, base_python, *flags):
        run_tool(base_python, "-m", "venv", *flags, directory)
        self.directory, self.python = directory, directory / "bin/python"
        self.site_packages = next(directory.glob("lib/python*/site-packages"))
        self.variables = {
            **{
                name: value
                for name, value in os.environ.items()
                if name.startswith(("HF_", "OMP_"))
            },
            "PATH": str(directory / "bin"),
            "HOME": str(directory),
        }
        if paths := list(Path("/usr/lib/x86_64-linux-gnu").glob("libstdc++.so.6.0.??")):
            (directory / "host").mkdir()
            (directory / "host/libstdc++.so.6").symlink_to(min(paths, key=lambda path: path.name))
            self.variables["LD_LIBRARY_PATH"] = str(directory / "host")

    def install_packages(self, *arguments):
        """Keeps the variables that configure pip's index and certificates."""
        variables = os.environ | {"PATH": self.variables["PATH"], "PYTHONPATH": ""}
        run_tool(self.python, "-m", "pip", "install", "--no-compile", *arguments, env=variables)

    def run_command(self, name, *arguments, **variables):
        options = {"cwd": self.directory, "env": self.variables | variables}
        return run_unchecked(*arguments, program=self.directory / "bin" / name, **options)

    def run_script(self, script, *arguments, **variables):
        result = self.run_command("python", "-c", script, *arguments, **variables)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def start_server(self, models_directory, *flags, **variables):
        program, variables = self.directory / "bin/slideaug", self.variables | variables
        return Server(models_directory, *flags, program=program, env=variables)


@pytest.fixture(scope="module")
def engine_wheel():
    if "SLIDEAUG_WHEELS" not in os.environ:
        pytest.skip("SLIDEAUG_WHEELS is not set")
    (path,) = Path(os.environ["SLIDEAUG_WHEELS"]).resolve().glob("slideaug_engine-*.whl")
    return path


@pytest.fixture(scope="module")
def torch_release(engine_wheel):
    return re.search(r"\+torch([\d.]+)-", engine_wheel.name)[1]


@pytest.fixture(scope="module")
def base_python():
    """The host's own Python, which unlike conda's has no newer libstdc++ on its search path."""
    directories = [path for path in os.get_exec_path() if not Path(path).is_relative_to(sys.prefix)]
    if python := shutil.which("python3", path=os.pathsep.join(directories)):
        script = "import ensurepip, sys; assert sys.version_info >= (3, 11); print(sys.executable)"
        variables = os.environ | {"PATH": os.pathsep.join(directories)}
        if output := run_unchecked("-c", script, program=python, env=variables).stdout:
            return output.strip()
    pytest.skip("requires python3 3.11 or later with venv, outside the conda environment")


@pytest.fixture(scope="module")
def installation(engine_wheel, base_python, tmp_path_factory):
    environment = VirtualEnvironment(tmp_path_factory.mktemp("venv"), base_python)
    environment.install_packages(*engine_wheel.parent.glob("*.whl"))
    yield environment
    shutil.rmtree(environment.directory)  # Several gigabytes, even after a failure.


def write_torch_package(site_packages, version, cuda_version, original_directory=None):
    """Writes a torch package with these versions, whose other files are `original_directory`'s."""
    (site_packages / "torch").mkdir(parents=True)
    lines = [f"__version__ = {version!r}", f"cuda = {cuda_version!r}"]
    if original_directory:
        lines.insert(0, (original_directory / "version.py").read_text())
        for path in original_directory.iterdir():
            if path.name not in ("version.py", "__pycache__"):
                (site_packages / "torch" / path.name).symlink_to(path)
    else:
        (site_packages / "torch/__init__.py").write_text("raise SystemExit('torch was imported')")
    (site_packages / "torch/version.py").write_text("\n".join(lines))


def list_mapped_libraries(maps_text):
    return {Path(path) for path in re.findall(r"/.*\.so[.\d]*$", maps_text, re.MULTILINE)}


def check_libraries(maps_text):
    libraries = list_mapped_libraries(maps_text)
    assert [path for path in libraries if path.is_relative_to(REPOSITORY_ROOT)] == []
    openmp_paths = [path for path in libraries if re.match("lib(g|i)?omp", path.name)]
    assert [path.parts[-3:-1] for path in openmp_paths] == [("torch", "lib")]


def test_readme_quick_start(installation, tmp_path, request):
    """The encoder is downloaded over HTTPS, with no variable that names CA certificates."""
    variables = installation.variables | {"HF_HOME": str(tmp_path / "hub")}
    variables["PATH"] += ":/usr/bin:/bin"
    run_page("README.md", tmp_path, request, variables)
    assert list((tmp_path / "hub").rglob("*.safetensors"))


def test_engine_wheel_is_relocatable_and_has_licenses(engine_wheel, tmp_path):
    assert engine_wheel.stat().st_size < 100e6
    with zipfile.ZipFile(engine_wheel) as archive:
        archive.extractall(tmp_path)
    binaries = [
        path
        for path in tmp_path.rglob("*")
        if path.is_file() and path.read_bytes().startswith(b"\x7fELF")
    ]
    assert [
        path.name for path in binaries if bytes(REPOSITORY_ROOT / ".env") in path.read_bytes()
    ] == []
    headers = run_tool("objdump", "--private-headers", *binaries)
    search_paths = ":".join(re.findall(r"^  R(?:UN)?PATH +(.*)", headers, re.MULTILINE)).split(":")
    assert {path.partition("/")[0] for path in search_paths} == {"$ORIGIN"}
    sonames = re.findall(r"^  SONAME +(.*)", headers, re.MULTILINE)
    assert len(sonames) > 50
    assert [soname for soname in sonames if "slideaug" not in soname] == []
    glibc_minor = max(map(int, re.findall(r" GLIBC_2\.(\d+)", headers)))
    assert engine_wheel.name.endswith(f"-manylinux_2_{glibc_minor}_x86_64.whl")
    licensed_names = {path.parent.name for path in tmp_path.glob("*.dist-info/licenses/*/*")}
    assert licensed_names >= {"cli11", "libgrpc", "libstdcxx", "nanobind", "openslide-bin"}


def test_launcher_keeps_exit_status_and_starts_without_torch(installation):
    for arguments in (["unknown"], ["inspect", "missing.h5"], ["--version"]):
        expected, actual = (
            run_unchecked(*arguments),
            installation.run_command("slideaug", *arguments),
        )
        assert (actual.returncode, actual.stdout, actual.stderr) == (
            expected.returncode,
            expected.stdout,
            expected.stderr,
        )
    variables = {"LD_DEBUG": "libs", "PYTHONPROFILEIMPORTTIME": "1"}
    result = installation.run_command("slideaug", "study", "--help", **variables)
    assert result.stdout == run_program("study", "--help")
    assert "slideaug_launcher" in result.stderr
    assert not re.search("libtorch|numpy", result.stderr)
    assert installation.run_command("slideaug-trainer", "--version").stdout == run_program(
        "--version"
    )


def test_server_replaces_launcher_and_matches_build(installation, models_directory):
    script = """
import numpy as np, slideaug, sys
np.save("rows", slideaug.Client(sys.argv[1]).augment_bag(np.load(sys.argv[2]).astype("f4"), seed=1))
"""
    with installation.start_server(models_directory, "--precision", "fp32") as server:
        installation.run_script(script, server.address, models_directory / "bag.npy")
        process_directory = Path(f"/proc/{server.process.pid}")
        assert (process_directory / "exe").readlink().name == "slideaug-engine"
        check_libraries((process_directory / "maps").read_text())
        ignored_mask = int(
            re.search(r"SigIgn:\s*(\w+)", (process_directory / "status").read_text())[1], 16
        )
        assert not ignored_mask >> (signal.SIGXFSZ - 1) & 1
        server.process.terminate()
        assert server.wait_for_exit() == 0
    rows = np.load(models_directory / "bag.npy").astype(np.float32)
    flags = ("--model", models_directory / "bags.safetensors", "--precision", "fp32", "--seed", 1)
    np.testing.assert_allclose(
        np.load(installation.directory / "rows.npy"), augment_rows(rows, *flags), atol=1e-3
    )


@pytest.mark.parametrize("is_engine_first", [True, False])
def test_engine_works_beside_other_packages(
    installation, encoder_directory, tmp_path, is_engine_first
):
    installation.install_packages(*NEIGHBOR_PACKAGES.values())
    inputs.write_example_slide(slide_path := tmp_path / "slide.svs")
    with zipfile.ZipFile(tmp_path / "empty.pt2", "w") as archive:
        archive.writestr("model/version", "0")
    import_lines = [
        "slideaug.Engine(device='cpu')",
        f"import {', '.join(NEIGHBOR_PACKAGES)}, torch",
    ]
    script = f"""
import json, pathlib, sys, numpy as np, slideaug
{"; ".join(import_lines if is_engine_first else reversed(import_lines))}
import PIL.Image
options = dict(encoders=sys.argv[1], data_root=sys.argv[2], precision="fp32")
engine = slideaug.Engine(device="cpu", **options)
np.save("features", engine.embed_slide("slide.svs").features)
tile = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
cv2.imwrite("tile.png", tile[..., ::-1])
styled_tile = engine.stylize_tiles("tile.png", seed=1)
assert (styled_tile != tile).mean() > 0.5 and (np.asarray(PIL.Image.open("tile.png")) == tile).all()
with h5py.File("tile.h5", "w") as file:
    file.create_dataset("tile", data=styled_tile, compression="gzip")
    assert (file["tile"][:] == styled_tile).all()
grpc.ssl_channel_credentials()
try:
    slideaug.Engine(device="cpu", encoders=sys.argv[3]).list_models()
except slideaug.Error as error:
    print(json.dumps([str(error), pathlib.Path("/proc/self/maps").read_text()]))
"""
    output = installation.run_script(script, encoder_directory, tmp_path, tmp_path / "empty.pt2")
    error_message, maps_text = json.loads(output)
    assert "wrapper metadata" in error_message  # The text of LibTorch's C++ exception.
    check_libraries(maps_text)
    flags = ("--encoder", encoder_directory, "--precision", "fp32", "--out", tmp_path / "bags")
    run_program("extract", slide_path, *flags)
    with pytest.importorskip("h5py").File(tmp_path / "bags/slide.h5") as file:
        expected_features = file["features"][:]
    actual_features = np.load(installation.directory / "features.npy")
    np.testing.assert_allclose(
        actual_features.reshape(expected_features.shape), expected_features, atol=1e-3
    )


def test_older_torch_is_kept_and_refused(
    engine_wheel, torch_release, base_python, installation, tmp_path
):
    environment = VirtualEnvironment(tmp_path / "venv", base_python)
    site_packages = environment.site_packages
    write_torch_package(site_packages, "2.11.1+cu130", "13.0")
    (site_packages / "torch-2.11.1.dist-info").mkdir()
    (site_packages / "torch-2.11.1.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: torch\nVersion: 2.11.1\n"
    )
    environment.install_packages(*engine_wheel.parent.glob("*.whl"))

    results = [
        environment.run_command("slideaug", "serve"),
        environment.run_command("slideaug-trainer", "mil"),
    ]
    assert [result.returncode for result in results] == [1, 1]
    for message in (*(result.stderr for result in results), environment.run_script(ENGINE_SCRIPT)):
        assert re.search(rf"requires torch {torch_release}\.\d+; got 2\.11\.1", message)
        assert f"pip install 'torch=={torch_release}.*'" in message
        assert "make wheel TORCH=2.11.1" in message
    assert environment.run_command("slideaug", "--help").stdout == run_program("--help")

    # The right PyTorch works from any directory of sys.path, such as the user's site-packages.
    shutil.rmtree(site_packages / "torch")
    assert "got none" in environment.run_command("slideaug", "serve").stderr
    (site_packages / "other.pth").write_text(str(installation.site_packages))
    with environment.start_server(None, "--device", "cpu") as server:
        check_libraries(Path(f"/proc/{server.process.pid}/maps").read_text())


@pytest.mark.parametrize(
    ("suffix", "is_accepted"),
    [
        (".9+cpu", True),
        (".0.post1", True),
        (".0a0+git1", False),
        (".0.dev20270101", False),
        ("0.0", False),
    ],
)
def test_only_patch_releases_are_accepted(
    installation, torch_release, tmp_path, suffix, is_accepted
):
    write_torch_package(
        tmp_path, torch_release + suffix, None, installation.site_packages / "torch"
    )
    result = installation.run_command("slideaug-trainer", "--version", PYTHONPATH=str(tmp_path))
    assert (result.returncode == 0, "requires torch" not in result.stderr) == (is_accepted,) * 2


@pytest.mark.parametrize("runtime_version", [None, "12.8"])
def test_torch_for_other_accelerator_gets_cpu_only(
    installation, torch_release, tmp_path, runtime_version
):
    if not list(installation.site_packages.glob("slideaug_engine/lib/slideaug/no_cuda")):
        pytest.skip("the wheel was built without CUDA")
    torch_directory = installation.site_packages / "torch"
    write_torch_package(tmp_path, f"{torch_release}.0", runtime_version, torch_directory)
    # Eager binding fails if the stubs lack any symbol.
    variables = {"PYTHONPATH": str(tmp_path), "LD_BIND_NOW": "1"}
    inputs.write_tiles(tmp_path / "tiles", tile_count=1)
    arguments = ("slideaug", "stylize", tmp_path / "tiles", "--out", tmp_path / "styled")
    result = installation.run_command(*arguments, LD_DEBUG="files", **variables)
    assert result.returncode == 0
    assert "libtorch_cpu" in result.stderr and "libtorch_cuda" not in result.stderr
    program_message = installation.run_command(
        *arguments, "--device", "cuda", "--overwrite", **variables
    ).stderr
    device, engine_message = installation.run_command(
        "python", "-c", ENGINE_SCRIPT, **variables
    ).stdout.splitlines()
    assert device == "cpu"
    for message in (program_message, engine_message):
        assert "a GPU requires a CUDA 13 build of PyTorch" in message

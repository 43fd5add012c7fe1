"""Makes an installation of slideaug independent of the conda environments that built it.

The wheel and the GPU bundle share this step. Every dependency is copied into lib/slideaug under a
private soname, so that it cannot be confused with another package's copy. The exceptions are glibc
and the libraries of the user's PyTorch.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

# PyTorch provides libgomp too, so that a process has one OpenMP runtime.
EXTERNAL_SONAMES = re.compile(
    r"(ld-linux-x86-64|lib(c|dl|m|pthread|resolv|rt|c10|gomp|torch_cpu))\.so.*"
)
# Large libraries that slideaug never calls: ICU's tables for non-ASCII host names, and OpenCV's
# AVIF encoders and LAPACK.
STUBBED_SONAMES = re.compile(r"lib(icudata|aom|rav1e|SvtAv1Enc|lapack)\.so.*")

CUDA_RUNTIME_SONAME = "libcudart.so.13"
CUDA_SONAMES = ("libtorch_cuda.so", "libc10_cuda.so", CUDA_RUNTIME_SONAME)
# Replaces CUDA_SONAMES in the binaries. slideaug_launcher.py selects one of its two variants.
CUDA_PROXY_SONAME = "libslideaug_cuda.so"
CUDA_ERROR_STUB_LIBRARY = 34  # cudaErrorStubLibrary
# core/runtime/device.cc tests for this symbol.
CUDA_STUB_MARKER = "\nvoid SlideaugCudaStubMarker(void) {}"


def run_tool(*command: str | Path, input_text: str | None = None) -> str:
    return subprocess.check_output(command, input=input_text, text=True)


def list_binaries(prefix: Path) -> list[Path]:
    def is_elf(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    return [path for path in sorted(prefix.rglob("*")) if path.is_file() and is_elf(path)]


def list_needed_sonames(path: Path) -> list[str]:
    return run_tool("patchelf", "--print-needed", path).split()


def read_symbols(selection_flag: str, *paths: Path) -> dict[str, str]:
    """Maps dynamic symbols to nm's type letters. A versioned name has the form name@VERSION."""
    lines = run_tool("nm", "--dynamic", "--portability", selection_flag, *paths).splitlines()
    return {fields[0]: fields[1] for fields in map(str.split, lines) if len(fields) > 1}


def get_private_soname(soname: str) -> str:
    return soname.replace(".so", "-slideaug.so", 1)


def find_library(soname: str, directories: Sequence[Path]) -> Path:
    for directory in directories:
        if (path := directory / soname).exists():
            return path
    raise FileNotFoundError(f"{soname} is in none of {', '.join(map(str, directories))}")


def collect_libraries(binaries: Iterable[Path], directories: Sequence[Path]) -> dict[str, Path]:
    """Maps the soname of each transitive dependency that must be copied or stubbed to its file."""
    libraries: dict[str, Path] = {}
    pending_paths = list(binaries)
    while pending_paths:
        for soname in list_needed_sonames(pending_paths.pop()):
            if soname in libraries or EXTERNAL_SONAMES.fullmatch(soname):
                continue
            libraries[soname] = find_library(soname, directories)
            if soname not in CUDA_SONAMES and not STUBBED_SONAMES.fullmatch(soname):
                pending_paths.append(libraries[soname])
    return libraries


def generate_stub_source(libraries: Iterable[Path], imported_names: set[str]) -> str:
    """Returns C definitions of the symbols of `libraries` that are in `imported_names`."""
    lines = ["#include <stdio.h>", "#include <stdlib.h>"]
    for library in libraries:
        for symbol, symbol_type in read_symbols("--defined-only", library).items():
            name = symbol.partition("@")[0]
            # Outside the CUDA namespaces, a weak symbol is inline code that other libraries define.
            if name not in imported_names or (symbol_type in "VWu" and "cuda" not in name):
                continue
            if symbol_type in "BDRVu":
                lines.append(f"char {name}[64];")
            elif library.name == CUDA_RUNTIME_SONAME:  # Kernels register themselves at start-up.
                lines.append(f"int {name}(void) {{ return {CUDA_ERROR_STUB_LIBRARY}; }}")
            else:
                message = rf"This installation of slideaug omits {name} of {library.name}\n"
                lines.append(f'void {name}(void) {{ fputs("{message}", stderr); abort(); }}')
    return "\n".join(lines)


def compile_library(path: Path, source: str, *flags: str) -> None:
    path.parent.mkdir(exist_ok=True)
    output_flags = ("-shared", "-fPIC", "-s", f"-Wl,-soname,{path.name}", "-o", path)
    run_tool("gcc", *output_flags, *flags, "-xc", "-", input_text=source)
    run_tool("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN", path)  # Replaces conda's.


def write_cuda_proxies(directory: Path, stub_source: str) -> None:
    """cuda/ loads the CUDA libraries of PyTorch, and no_cuda/ defines their symbols as stubs.

    A stub that was named libcudart.so.13 would also be given to other packages in the process.
    """
    with tempfile.NamedTemporaryFile("w") as version_script:
        print(f"{CUDA_RUNTIME_SONAME} {{ global: *; }};", file=version_script, flush=True)
        flag = f"-Wl,--version-script={version_script.name}"
        stub_source += CUDA_STUB_MARKER
        compile_library(directory / "no_cuda" / CUDA_PROXY_SONAME, stub_source, flag)
        compile_library(directory / "cuda" / CUDA_PROXY_SONAME, "", flag)
    needed_flags = [f for soname in CUDA_SONAMES for f in ("--add-needed", soname)]
    run_tool("patchelf", *needed_flags, directory / "cuda" / CUDA_PROXY_SONAME)


def erase_environment_paths(path: Path, environments: Sequence[Path]) -> None:
    """Conda libraries read configuration and plugins from their prefix, which anyone may own."""
    contents = path.read_bytes()
    for environment in map(bytes, environments):
        replacement = b"/nonexistent".ljust(len(environment), b"/")[: len(environment)]
        contents = contents.replace(environment, replacement)
    path.write_bytes(contents)


def relink_binary(path: Path, rpath: str, environments: Sequence[Path], *flags: str) -> None:
    """Makes `path` depend on the private libraries. `flags` are further patchelf arguments."""
    run_tool("strip", "--strip-unneeded", path)
    erase_environment_paths(path, environments)
    arguments = list(flags)
    for soname in list_needed_sonames(path):
        if soname == CUDA_RUNTIME_SONAME:
            arguments += ["--replace-needed", soname, CUDA_PROXY_SONAME]
        elif soname in CUDA_SONAMES:
            arguments += ["--remove-needed", soname]
        elif not EXTERNAL_SONAMES.fullmatch(soname):
            arguments += ["--replace-needed", soname, get_private_soname(soname)]
    # Unlike DT_RUNPATH, DT_RPATH also applies to indirect dependencies, such as libgomp.
    run_tool("patchelf", *arguments, "--force-rpath", "--set-rpath", rpath, path)


def prepend_host_runtime(path: Path) -> None:
    """Makes the host's C++ runtime provide every symbol that it has.

    The private copies then provide only the symbols that are newer than the host's, like the static
    supplement of Red Hat's GCC toolsets. All code in the process therefore shares one unwinder, one
    exception state and one set of locale facets. A program needs only the host's unwinder, which
    glibc loads by name; its private libstdc++ precedes the host's for LibTorch too.
    """
    is_extension = path.name.endswith(".abi3.so")
    for soname in ["libgcc_s.so.1", *(["libstdc++.so.6"] if is_extension else [])]:
        run_tool("patchelf", "--add-needed", soname, path)


def relocate_prefix(
    prefix: Path, environments: Sequence[Path], extra_rpath: Sequence[str] = ()
) -> list[Path]:
    """Relocates the binaries in `prefix`, and returns the files that it copied libraries from.

    The first of `environments` whose lib/ has a library provides it. `extra_rpath` lists further
    search directories, relative to `prefix`.
    """
    library_directory = prefix / "lib/slideaug"
    binaries = list_binaries(prefix)
    directories = [library_directory, *(environment / "lib" for environment in environments)]
    libraries = collect_libraries(binaries, directories)
    cuda_libraries = [libraries.pop(soname) for soname in CUDA_SONAMES if soname in libraries]
    stubbed_sonames = list(filter(STUBBED_SONAMES.fullmatch, libraries))
    stubbed_libraries = [libraries.pop(soname) for soname in stubbed_sonames]

    imported_symbols = read_symbols("--undefined-only", *binaries, *libraries.values())
    # Weak references, such as those of the C runtime's start files, need no definition.
    imported_names = {
        name.partition("@")[0] for name, letter in imported_symbols.items() if letter == "U"
    }
    for library in stubbed_libraries:
        path = library_directory / get_private_soname(library.name)
        compile_library(path, generate_stub_source([library], imported_names))
    if cuda_libraries:
        write_cuda_proxies(library_directory, generate_stub_source(cuda_libraries, imported_names))

    for soname, library in libraries.items():
        path = shutil.copyfile(library, library_directory / get_private_soname(soname))
        relink_binary(path, "$ORIGIN", environments, "--set-soname", path.name)
    for path in binaries:
        if path in libraries.values():
            path.unlink()
            continue
        root = f"$ORIGIN/{prefix.relative_to(path.parent, walk_up=True)}"
        rpath = ":".join(f"{root}/{directory}" for directory in ("lib/slideaug", *extra_rpath))
        relink_binary(path, rpath, environments)
        prepend_host_runtime(path)
    return list(libraries.values())


def add_environment_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--environments",
        nargs="+",
        required=True,
        type=lambda text: Path(text).absolute(),
        help="directories whose lib/ is searched for libraries, in order",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="the installation, which is modified in place")
    parser.add_argument("--rpath", nargs="*", default=[], help="search directories in the prefix")
    add_environment_argument(parser)
    arguments = parser.parse_args()
    relocate_prefix(arguments.prefix, arguments.environments, arguments.rpath)

"""Creates a conda-forge environment on a machine without conda. Arguments: PREFIX LIST..."""

import asyncio
import sys
from pathlib import Path

import rattler


async def create_environment(prefix: str, list_paths: list[str]) -> None:
    lines = [line for path in list_paths for line in Path(path).read_text().splitlines()]
    specs = [rattler.MatchSpec(line) for line in lines if not line.startswith("#")]
    virtual_packages = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=virtual_packages)
    await rattler.install(records, prefix)


if __name__ == "__main__":
    asyncio.run(create_environment(sys.argv[1], sys.argv[2:]))

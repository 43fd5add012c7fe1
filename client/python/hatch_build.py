"""Generates the protobuf modules at build time, so that users do not need protoc."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ProtocBuildHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if Path(self.root, "PKG-INFO").exists():  # A source distribution includes the modules.
            return
        proto_directory = Path(self.root).parents[1] / "proto"
        output_flags = (f"--python_out={self.root}", f"--pyi_out={self.root}")
        command = (sys.executable, "-m", "grpc_tools.protoc", f"-I{proto_directory}", *output_flags)
        subprocess.run([*command, *proto_directory.glob("slideaug/v1/*.proto")], check=True)

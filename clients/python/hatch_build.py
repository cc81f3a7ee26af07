"""Generates the protobuf messages at build time, so that they cannot drift from `proto/`."""

from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GenerateMessages(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source, protos = Path(self.root, "src"), Path(self.root).parent.parent / "proto"
        api = protos / "lockstep/v1/lockstep.proto"
        if not api.exists():
            return  # A source distribution already holds the generated files.
        if protoc.main(["protoc", f"-I{protos}", f"--python_out={source}", f"--pyi_out={source}", str(api)]):
            raise RuntimeError(f"cannot compile {api}")
        (source / "lockstep/v1/__init__.py").touch()

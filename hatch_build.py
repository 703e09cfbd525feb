"""Assembles the code that runs in a target, with the compiler of the ziglang package."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PROGRAMS = ("gate", "stub")


class AssembleTargetCode(BuildHookInterface):
    """Leaves an object file beside each source, so that an editable install has it too."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for name in _PROGRAMS:
            for source in Path(self.root).glob(f"tracer/arch/*/{name}.s"):
                folder, output = source.parent, source.with_suffix(".o")
                # `zig cc` would reuse its own cached result, whatever became of an included file.
                options = ["clang", "-target", f"{folder.name}-linux-gnu", "-I", folder, "-c"]
                command = [sys.executable, "-m", "ziglang", *options, source, "-o", output]
                subprocess.run(command, check=True)
                build_data["artifacts"].append(str(output.relative_to(self.root)))

"""Builds the plugin and the lockstep command with CMake."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from toolkit.errors import ToolError
from toolkit.host import ROOT, absolute

DEFAULT_BUILD = ROOT / "build"
PLUGIN_NAME = "libggml-lockstep.so"


def add_build_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--build",
        type=absolute,
        default=DEFAULT_BUILD,
        metavar="DIR",
        help="the build directory (default: build)",
    )


def cores() -> int:
    return len(os.sched_getaffinity(0))


def build(directory: Path, options: Sequence[str] = ()) -> None:
    """Configures and builds. Options that an earlier configuration set stay as they are."""
    if not shutil.which("cmake"):
        raise ToolError("cmake is not on PATH. Install CMake 3.18 or later, make and a C compiler.")
    steps = {
        "configuring": ["-S", str(ROOT), "-B", str(directory), "-DCMAKE_RULE_MESSAGES=OFF", *options],
        "building": ["--build", str(directory), "--parallel", str(cores())],
    }
    for name, arguments in steps.items():
        if subprocess.run(["cmake", *arguments], stdout=sys.stderr, check=False).returncode != 0:
            raise ToolError(f"{name} in {directory} failed; the cause is above")

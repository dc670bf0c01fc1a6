"""Builds the plugin and the lockstep command with CMake."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from toolkit.errors import ToolError
from toolkit.setup import conda
from toolkit.setup.host import ROOT, absolute

DEFAULT_BUILD = ROOT / "build"
PLUGIN_NAME = "libggml-lockstep.so"
# tools/CMakeLists.txt looks here for what the system lacks.
LOCAL_LIBRARIES = ROOT / ".local" / "libraries"
LIBRARIES = ("json-c", "libopenssl-static")
# The scripts run what they build on this machine, so with no GPU one architecture is enough.
OPTIONS = ("-DCMAKE_RULE_MESSAGES=OFF", "-DLOCKSTEP_CUDA_WITHOUT_GPU=90")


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


def _cmake(*arguments: str) -> bool:
    return subprocess.run(["cmake", *arguments], stdout=sys.stderr, check=False).returncode == 0


def _lacks_a_library(directory: Path) -> bool:
    cache = directory / "CMakeCache.txt"
    return cache.is_file() and bool(re.search(rb"LOCKSTEP_(JSON_C|CRYPTO)\w*-NOTFOUND", cache.read_bytes()))


def configure(directory: Path, options: Sequence[str] = ()) -> None:
    """Installs the command's libraries if they are missing. Options of an earlier configuration stay."""
    if not shutil.which("cmake"):
        raise ToolError("cmake is not on PATH. Install CMake 3.18 or later, make and a C compiler.")
    arguments = ["-S", str(ROOT), "-B", str(directory), *OPTIONS, *options]
    configured = _cmake(*arguments)
    if not configured and _lacks_a_library(directory):
        conda.install(LOCAL_LIBRARIES, LIBRARIES, "install the packages that cmake names above")
        configured = _cmake(*arguments)
    if not configured:
        raise ToolError(f"configuring in {directory} failed; the cause is above")


def build(directory: Path, options: Sequence[str] = ()) -> None:
    configure(directory, options)
    if not _cmake("--build", str(directory), "--parallel", str(cores())):
        raise ToolError(f"building in {directory} failed; the cause is above")

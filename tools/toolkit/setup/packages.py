"""Gets a script the Python packages of tools/requirements.txt."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

from toolkit.errors import ToolError, note
from toolkit.files import locked
from toolkit.process import describe, execute
from toolkit.setup.host import ROOT

REQUIREMENTS = ROOT / "tools" / "requirements.txt"
VENV = ROOT / ".local" / f"python{sys.version_info.major}.{sys.version_info.minor}"

# The modules that each job imports.
GENERATING = ("gguf", "numpy")
CONVERTING = (*GENERATING, "huggingface_hub", "safetensors")
TESTING = (*CONVERTING, "pytest", "xdist")


def _run(argv: list[object], problem: str, remedy: str) -> None:
    result = execute(argv)
    if result.returncode != 0:
        raise ToolError(f"{problem}. {describe(result)}\n{remedy}")


def install() -> Path:
    """The Python of the virtual environment, which is made on first use."""
    python = VENV / "bin" / "python3"
    # A virtual environment cannot be moved into place, so a stamp tells a whole one from an interrupted one.
    stamp, wanted = VENV / ".installed", REQUIREMENTS.read_text()
    with locked(VENV):
        if python.is_file() and stamp.is_file() and stamp.read_text() == wanted:
            return python
        note(f"Installing the Python packages of {REQUIREMENTS} in {VENV}")
        otherwise = f"or give this Python the packages of {REQUIREMENTS} yourself."
        _run(
            [sys.executable, "-m", "venv", "--clear", VENV],
            "cannot make a virtual environment",
            f"Install Python's venv module (python3-venv on Debian and Ubuntu), {otherwise}",
        )
        _run(
            # -E: a package on PYTHONPATH would count as installed, and be missed later.
            [python, "-E", "-m", "pip", "install", "-q", "--disable-pip-version-check", "-r", REQUIREMENTS],
            "cannot install the Python packages",
            f"Run this again when pip can reach its index, {otherwise}",
        )
        stamp.write_text(wanted)
    return python


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _is_usable(module: str) -> bool:
    """Whether it can be imported, and is not known to be older than the requirements allow."""
    wanted = re.search(rf"(?m)^(\S*{module})>=([\d.]+)", REQUIREMENTS.read_text())
    with suppress(metadata.PackageNotFoundError):
        if wanted and _release(metadata.version(wanted[1])) < _release(wanted[2]):
            return False
    return util.find_spec(module) is not None


def require(modules: tuple[str, ...]) -> None:
    """Returns if this Python has the modules. Otherwise the script starts again in the virtual environment.

    Call it after reading the flags, so that --help installs nothing, and before any other work.
    """
    missing = [name for name in modules if not _is_usable(name)]
    if not missing:
        return
    if Path(sys.prefix).resolve() == VENV.resolve():
        raise ToolError(
            f"{VENV} lacks {', '.join(missing)}. Delete it, or the older version that PYTHONPATH leads to."
        )
    python = install()
    # With its folder first on PATH, the scripts that this one starts need not start twice.
    path = os.pathsep.join([str(python.parent), *os.get_exec_path()])
    os.execve(python, [str(python), *sys.argv], {**os.environ, "PATH": path})

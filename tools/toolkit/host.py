"""Finds or installs llama.cpp, and gives it a backend."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from toolkit.errors import ToolError, note
from toolkit.files import locked
from toolkit.process import capture, describe

ROOT = Path(__file__).resolve().parents[2]
LOCAL_HOST = ROOT / ".local" / "host"
LOCAL_MODELS = ROOT / ".local" / "models"
PACKAGE = "llama.cpp=9222"
NEWEST_HOST = ROOT / ".local" / "newest"
NEWEST_VERSION = "0.3.38"  # of llama-cpp-python
INSTALLERS = ("micromamba", "mamba", "conda")
MARKER = "llama-completion"
DEVICE = "LOCKSTEP0"
REFERENCE = "Lockstep reference"


def absolute(text: str) -> Path:
    """An argparse type. The paths are handed to programs that resolve relative ones differently."""
    return Path(text).expanduser().absolute()


def add_host_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host",
        type=absolute,
        metavar="PREFIX",
        help=f"your llama.cpp (default: $LOCKSTEP_HOST, else {PACKAGE} installed in .local/host)",
    )


def add_models_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models",
        type=absolute,
        default=LOCAL_MODELS,
        metavar="DIR",
        help="where models are kept (default: .local/models)",
    )


def named_host() -> Path | None:
    name = os.environ.get("LOCKSTEP_HOST", "").strip()
    return absolute(name) if name else None


def find_host(given: Path | None) -> Path:
    """The prefix of the user's llama.cpp, else of the local one, which is installed on first use.

    That of llama-cpp-python is the folder that holds llama_cpp. It has the libraries, and no tools.
    """
    prefix = given or named_host()
    if prefix is None:
        return _install()
    if prefix.name == "bin" and (prefix / MARKER).is_file():
        return prefix.parent
    if prefix.name == "llama_cpp" and (prefix / "lib" / "libllama.so").is_file():
        return prefix.parent
    if not (prefix / "bin" / MARKER).is_file() and not (prefix / "lib" / "libllama.so").is_file():
        source = "--host" if given else "LOCKSTEP_HOST"
        raise ToolError(
            f"{source} names {prefix}, which is no llama.cpp prefix: it has no bin/{MARKER} or libllama"
        )
    return prefix


def _install() -> Path:
    # A conda prefix cannot be moved into place, so a stamp tells a whole one from an interrupted one.
    stamp = LOCAL_HOST / ".installed"
    with locked(LOCAL_HOST.parent):
        if stamp.is_file() and stamp.read_text() == PACKAGE:
            return LOCAL_HOST
        installer = next(filter(None, map(shutil.which, INSTALLERS)), None)
        if installer is None:
            raise ToolError(
                "llama.cpp is needed, and there is no micromamba, mamba or conda to install it with.\n"
                "Install one of them (https://mamba.readthedocs.io) and run this again, or name your own\n"
                "llama.cpp with --host PREFIX or LOCKSTEP_HOST."
            )
        note(f"Installing conda-forge's {PACKAGE} in {LOCAL_HOST}")
        verb = "install" if (LOCAL_HOST / "conda-meta" / "history").is_file() else "create"
        channel = ["--override-channels", "-c", "conda-forge"]
        # Where there is a driver the solver would take the CUDA build, gigabytes that the plugin replaces.
        capture(
            [installer, verb, "-y", "-q", "-p", LOCAL_HOST, *channel, PACKAGE],
            {**os.environ, "CONDA_OVERRIDE_CUDA": ""},
        )
        program(LOCAL_HOST, MARKER)
        stamp.write_text(PACKAGE)
    return LOCAL_HOST


def newest_host() -> Path:
    """The prefix of the newest tested host, llama-cpp-python. On first use pip compiles it, for minutes."""
    package = f"llama-cpp-python=={NEWEST_VERSION}"
    with locked(NEWEST_HOST.parent):
        if (NEWEST_HOST / f"llama_cpp_python-{NEWEST_VERSION}.dist-info").is_dir():
            return NEWEST_HOST
        note(f"Compiling {package} for {NEWEST_HOST}, which takes some minutes")
        # No test needs its multimodal library, or speed from its CPU backend.
        options = "-DLLAVA_BUILD=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O1"
        env = {
            **os.environ,
            "CMAKE_ARGS": options,
            "CMAKE_BUILD_PARALLEL_LEVEL": str(len(os.sched_getaffinity(0))),
        }
        with tempfile.TemporaryDirectory(dir=NEWEST_HOST.parent) as folder:
            venv, draft = Path(folder, "venv"), Path(folder, "packages")
            capture([sys.executable, "-m", "venv", venv])
            capture([venv / "bin" / "pip", "install", "--quiet", "--target", draft, package], env)
            shutil.rmtree(NEWEST_HOST, ignore_errors=True)
            draft.rename(NEWEST_HOST)
    return NEWEST_HOST


def program(host: Path, name: str) -> Path:
    path = host / "bin" / name
    if not path.is_file():
        raise ToolError(f"the llama.cpp in {host} has no bin/{name}")
    return path


def backend_environment(library: Path | None) -> dict[str, str]:
    """What makes llama.cpp load `library`, and keeps its Vulkan backend off the same GPU."""
    if library and not library.is_file():
        raise ToolError(f"the backend library {library} does not exist")
    return {"GGML_DISABLE_VULKAN": "1", **({"GGML_BACKEND_PATH": str(library)} if library else {})}


def device_description(host: Path, library: Path, device: str, env: Mapping[str, str]) -> str:
    """What `library` calls `device`. It is an error if llama.cpp does not get that device from it."""
    argv = [program(host, "llama-bench"), "--list-devices"]
    result = capture(argv, {**env, **backend_environment(library)})
    found = re.search(rf"^\s*{device}: (.*) \(\d+ MiB, \d+ MiB free\)$", result.stdout, re.MULTILINE)
    if not found:
        raise ToolError(f"{library} gives llama.cpp no device {device}. {describe(result)}")
    return found[1]

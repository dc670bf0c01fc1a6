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
from toolkit.setup import conda

ROOT = Path(__file__).resolve().parents[3]
LOCAL_HOST = ROOT / ".local" / "host"
LOCAL_MODELS = ROOT / ".local" / "models"
PACKAGE = "llama.cpp=9222"
NEWEST_HOST = ROOT / ".local" / "newest"
NEWEST_VERSION = "0.3.38"  # of llama-cpp-python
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
    conda.install(LOCAL_HOST, [PACKAGE], "name your own llama.cpp with --host PREFIX or LOCKSTEP_HOST")
    program(LOCAL_HOST, MARKER)
    return LOCAL_HOST


def newest_host() -> Path:
    """The prefix of the newest tested host, llama-cpp-python. On first use pip compiles it, for minutes."""
    package = f"llama-cpp-python=={NEWEST_VERSION}"
    # A lock of its own, so that the other host and the models can be installed meanwhile.
    with locked(NEWEST_HOST.with_name("newest.lock")):
        if (NEWEST_HOST / f"llama_cpp_python-{NEWEST_VERSION}.dist-info").is_dir():
            return NEWEST_HOST
        note(f"Compiling {package} for {NEWEST_HOST}, which takes some minutes")
        options = {
            "CMAKE_ARGS": "-DLLAVA_BUILD=OFF -DGGML_RPC=ON",
            "SKBUILD_CMAKE_DEFINE": f"CMAKE_PROJECT_INCLUDE={Path(__file__).with_name('newest_host.cmake')}",
            "CMAKE_BUILD_PARALLEL_LEVEL": str(len(os.sched_getaffinity(0))),
        }
        with tempfile.TemporaryDirectory(dir=NEWEST_HOST.parent) as folder:
            venv, draft = Path(folder, "venv"), Path(folder, "packages")
            capture([sys.executable, "-m", "venv", venv])
            # Without the cache, where this reduced build would stand in for the user's next one.
            pip = [venv / "bin" / "pip", "install", "--quiet", "--no-cache-dir"]
            capture([*pip, "--target", draft, package], {**os.environ, **options})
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

"""Where the plugin, the native command and llama.cpp are. Nothing here imports llama_cpp."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
import sys
from pathlib import Path

PLUGIN_NAME = "libggml-lockstep.so"
_PACKAGE = Path(__file__).resolve().parent
_WHEEL = _PACKAGE / "native"  # a prefix, as cmake --install makes it
_BUILD = _PACKAGE.parent.parent / "build"
_ADVICE = "or install the whole of Lockstep, with pip install on the root of its repository"


@functools.cache
def warn_of_unused_gpu(plugin_path: Path) -> None:
    """Once, for a wheel that was built without CUDA: pip shows nothing of a build that succeeds."""
    chosen = os.environ.get("LOCKSTEP_DEVICE") == "reference"
    if plugin_path.with_name("without-cuda").exists() and shutil.which("nvidia-smi") and not chosen:
        print(
            "lockstep: warning: this machine has NVIDIA's driver, but Lockstep was built without CUDA, so it "
            "computes on the CPU alone. Install it again with nvcc on PATH and pip's "
            "--no-cache-dir, or set LOCKSTEP_DEVICE=reference to choose the CPU.",
            file=sys.stderr,
        )


def own_plugin() -> Path | None:
    """The plugin that came with this package: the wheel's, or that in the checkout's build directory."""
    places = [_WHEEL / "lib" / "lockstep" / PLUGIN_NAME]
    if (_BUILD.parent / "CMakeLists.txt").is_file():
        places.append(_BUILD / PLUGIN_NAME)
    return next((place for place in places if place.is_file()), None)


def plugin(named: str | os.PathLike[str] | None = None) -> Path:
    """`named`, else GGML_BACKEND_PATH, else this package's own. Raises FileNotFoundError."""
    path = named or os.environ.get("GGML_BACKEND_PATH") or own_plugin()
    if not path:
        raise FileNotFoundError(f"give the path of {PLUGIN_NAME}, or set GGML_BACKEND_PATH, {_ADVICE}")
    if not os.path.isfile(path):
        raise FileNotFoundError(f"the plugin {os.fspath(path)} is not a file")
    warn_of_unused_gpu(Path(path))
    return Path(path).absolute()


def command(plugin_path: Path) -> Path:
    """The native command that was built or installed with that plugin, else the wheel's.

    Raises FileNotFoundError.
    """
    folder = plugin_path.resolve().parent
    for place in (folder, folder.parent.parent / "bin", _WHEEL / "bin"):
        if (place / "lockstep").is_file():
            return place / "lockstep"
    raise FileNotFoundError(f"there is no lockstep command with {plugin_path}: build it, {_ADVICE}")


def host() -> Path | None:
    """The llama.cpp for --host: LOCKSTEP_HOST, else the one that llama-cpp-python loads, if installed."""
    if named := os.environ.get("LOCKSTEP_HOST") or os.environ.get("LLAMA_CPP_LIB_PATH"):
        return Path(named)
    found = importlib.util.find_spec("llama_cpp")
    return Path(found.origin).parent / "lib" if found and found.origin else None

"""Paths, models and process helpers for every test. Import it before anything from toolkit."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
import unittest
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable, TypeVar

import settings

from toolkit import process
from toolkit.errors import OfflineError
from toolkit.models.checkpoint import Checkpoint
from toolkit.models.generate import generate_adapter, generate_assistant, generate_projector, generated
from toolkit.models.shapes import SHAPES, file_name
from toolkit.models.smollm2 import SMOLLM2
from toolkit.setup import host
from toolkit.setup.build import PLUGIN_NAME

ROOT = host.ROOT
BUILD = settings.build
HOST = settings.host
MODELS = settings.models
PEER = settings.peer
PLUGIN = BUILD / PLUGIN_NAME
LOCKSTEP = BUILD / "lockstep"
WHOLE_LOG = {"LD_PRELOAD": BUILD / "liblockstep-whole-log.so"}
# The host's CPU backend takes every core, and waits at each node for those that other tests hold.
ONE_HOST_THREAD = {"OMP_THREAD_LIMIT": 1, "MKL_NUM_THREADS": 1, "KMP_WARNINGS": 0}
ENCODED_FOR = {
    "gemma3": "tiny-12b",
    "gemma4": "tiny-gemma4",
    "qwen3vl": "tiny-qwen35",
    "whisper": "tiny-qwen2",
}
LOSE_OUTPUT = {"llama-completion", "llama-speculative-simple"}

Test = TypeVar("Test", bound=Callable[..., Any])


def run(
    argv: Sequence[object], env: Mapping[str, object] | None = None, timeout: float = 300
) -> subprocess.CompletedProcess[str]:
    """Runs a program with no input. `env` is added to an environment free of the user's knobs."""
    # Test classes share the cores, where OpenMP threads that spin hold up the ones they wait for.
    usual: dict[str, object] = {"OMP_WAIT_POLICY": "passive"}
    if any(str(word).rpartition("/")[2] in LOSE_OUTPUT for word in argv):
        usual.update(WHOLE_LOG)
    if any(word == "CPU" or str(word).endswith("libggml-cpu.so") for word in argv):
        usual.update(ONE_HOST_THREAD)
    return process.execute(argv, process.clean_environment({**usual, **(env or {})}), timeout)


def succeed(
    argv: Sequence[object], env: Mapping[str, object] | None = None, timeout: float = 300
) -> subprocess.CompletedProcess[str]:
    """As run(), and the test fails with the program's last lines unless it exits with 0."""
    result = run(argv, env, timeout)
    if result.returncode != 0:
        raise AssertionError(process.describe(result))
    return result


def warnings(log: str) -> list[str]:
    """Lockstep's warnings, but for the one that a CUDA build gives on every machine without a GPU."""
    return re.findall("^lockstep: warning: (?!no GPU can be used).*", log, re.M)


def scratch(test: unittest.TestCase) -> Path:
    """An empty directory, with a space in its name, that is removed after the test."""
    directory = tempfile.TemporaryDirectory(prefix="lockstep test ")
    test.addCleanup(directory.cleanup)
    return Path(directory.name)


def tiny_model(shape: str, quant: str, layers: int | None = None) -> Path:
    """`shape` is a tiny shape, with or without "tiny-", or an architecture, where "llama" means 8b."""
    tiny = {name: entry for name, entry in SHAPES.items() if name.startswith("tiny-")}
    for name, entry in tiny.items():
        if shape.lower() in (name, name.removeprefix("tiny-"), entry.architecture):
            return generated(MODELS, name, quant.lower(), layers)
    raise ValueError(f"{shape} is none of {', '.join(tiny)}")


def tiny_adapter(shape: str) -> Path:
    """A LoRA adapter of rank 16 for `tiny_model(shape, ...)`."""
    path = MODELS / file_name(f"tiny-{shape}-lora16", "f16")
    generate_adapter(path, f"tiny-{shape}", "f16", 16)
    return path


def tiny_assistant(quant: str) -> Path:
    """The draft model for `tiny_model("gemma4", quant)`."""
    path = MODELS / file_name("tiny-gemma4-assistant", quant)
    generate_assistant(path, quant)
    return path


def tiny_encoder(encoder: str) -> tuple[Path, Path]:
    """A tiny model of the encoder's family, and the tiny encoder for it."""
    shape = ENCODED_FOR[encoder]
    path = MODELS / file_name(f"{shape}-mmproj-tiny-{encoder}", "f16")
    generate_projector(path, shape, f"tiny-{encoder}")
    return tiny_model(shape, "q8_0"), path


def real_model(
    checkpoint: Checkpoint, quant: str, layers: int | None = None, vocabulary: int | None = None
) -> Path:
    """Skips the calling test when the model is neither at hand nor reachable."""
    try:
        return checkpoint.converted(MODELS, HOST, quant.lower(), layers, vocabulary)
    except OfflineError as error:
        raise unittest.SkipTest(f"no {checkpoint.title}: {error}") from error


smollm2 = functools.partial(real_model, SMOLLM2)


@functools.cache
def gpu_name() -> str | None:
    """The GPU that the plugin offers first, or None when it offers the reference device."""
    name = host.device_description(HOST, PLUGIN, host.DEVICE, process.clean_environment())
    return None if name.startswith(host.REFERENCE) else name


@functools.cache
def has_blas() -> bool:
    """Whether the host has its BLAS backend, which takes the GEMMs of weights in host memory."""
    return "BLAS:" in succeed([host.program(HOST, "llama-bench"), "--list-devices"]).stdout


@functools.cache
def newest_host() -> Path:
    """The prefix of llama-cpp-python, with ggml 1.0: libraries and public headers, and no tools."""
    if settings.newest_host_failure:
        raise unittest.SkipTest(settings.newest_host_failure)
    return settings.newest_host or host.newest_host()


def other_hosts(*files: str, reason: str = "") -> list[Path]:
    """Those given with --other-host that have these files. Skips the calling test when there is none."""
    found = [prefix for prefix in settings.other_hosts if all((prefix / name).exists() for name in files)]
    if not found:
        raise unittest.SkipTest(reason or f"no --other-host has {' and '.join(files)}")
    return found


def needs_gpu(test: Test) -> Test:
    """For a test method or class."""
    return unittest.skipUnless(PLUGIN.is_file() and gpu_name(), "no GPU")(test)


def needs_peer(test: Test) -> Test:
    return needs_gpu(unittest.skipUnless(PEER, "no stock ggml-cuda given with --peer")(test))

"""Runs programs, and says how one failed."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence

from toolkit.errors import ToolError

_SETTINGS = re.compile(
    r"LOCKSTEP_|LLAMA_ARG_|(GGML_CUDA_)?(BATCH_INVARIANT|PTQ1_MMVQ_MAX)$|GGML_BACKEND_PATH$"
)


def clean_environment(extra: Mapping[str, object] | None = None) -> dict[str, str]:
    """The caller's environment plus `extra`, with no tuning and no settings of the plugin or llama.cpp."""
    kept = {name: value for name, value in os.environ.items() if not _SETTINGS.match(name)}
    kept["LOCKSTEP_TUNING"] = "off"
    return {**kept, **{name: str(value) for name, value in (extra or {}).items()}}


def execute(
    argv: Sequence[object], env: Mapping[str, str] | None = None, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [str(word) for word in argv],
        env=env,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )


def describe(result: subprocess.CompletedProcess[str]) -> str:
    tails = [line for text in (result.stdout, result.stderr) for line in text.splitlines()[-20:]]
    return "\n".join([f"`{shlex.join(result.args)}` ended with status {result.returncode}:", *tails])


def capture(argv: Sequence[object], env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Runs a program that has to succeed."""
    result = execute(argv, env)
    if result.returncode != 0:
        raise ToolError(describe(result))
    return result

"""Runs a model under several placements through tests/cli/placements.c, and draws such placements."""

from __future__ import annotations

import json
import random
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import support

from probing import ON_GPU, ON_REFERENCE
from toolkit import process

PROGRAM = support.BUILD / "lockstep-placements"
LAZY_CARD = support.BUILD / "liblockstep-lazy-card.so"
# Parts of a layer that -ot may move. The last two cut a layer in the middle of attention and of a recurrence.
PARTS = (
    "exps",
    "ffn_",
    "attn_",
    "ssm_",
    "norm",
    r"blk\.0\.",
    r"blk\.1\.",
    "output",
    "attn_[qk]",
    "ssm_(a|conv)",
)


def place(
    model: Path,
    placements: Sequence[str],
    *flags: object,
    on_gpu: bool = False,
    env: Mapping[str, object] | None = None,
) -> tuple[list[Any], str]:
    """The result of each placement, and the log. tests/backend/lazy_card.c stands in for two GPUs."""
    argv = [PROGRAM, "probe", "--host", support.HOST, "--plugin", support.PLUGIN if on_gpu else LAZY_CARD]
    settings = {
        **(ON_GPU if on_gpu else ON_REFERENCE),
        **support.ONE_HOST_THREAD,
        "GGML_NO_BACKTRACE": 1,
        "LAZY_CARD_PLUGIN": support.PLUGIN,
        "LOCKSTEP_LOGICAL_DEVICES": 2,
        "LOCKSTEP_STREAM_FROM": 4,
        **(env or {}),
    }
    result = subprocess.run(
        list(map(str, [*argv, *flags, model])),
        env=process.clean_environment(settings),
        input="".join(f"{placement}\n" for placement in placements),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    results = [json.loads(line) for line in result.stdout.splitlines()]
    if result.returncode != 0:
        raise AssertionError(f"{placements[len(results) :][:1]}: {process.describe(result)}")
    return results, result.stderr


def draw(
    generator: random.Random,
    has_expert_cache: bool = False,
    device_lists: Sequence[str] = ("LOCKSTEP0", "LOCKSTEP0,LOCKSTEP1"),
) -> str:
    """Where the layers, their parts and their caches lie, and how the prompt is cut."""
    devices = generator.choice(device_lists).split(",")
    words = [
        f"devices={','.join(devices)}",
        f"layers={generator.choice((0, 1, 2, 3, -1, -1))}",
        f"ubatch={generator.choice((7, 16, 33))}",
        f"sequences={generator.choice((1, 1, 4))}",
        f"census={generator.randrange(2)}",  # being observed changes how graphs run
    ]
    words += [f"{name}=0" for name in ("kv_offload", "op_offload", "mapped") if generator.random() < 0.25]
    # llama.cpp may turn off a fused op whose weights are moved between a server and another card.
    targets = ["CPU"] if "RPC0" in devices else ["CPU", "CPU", *devices]
    if has_expert_cache and generator.random() < 0.4:
        targets = ["CPU"]  # llama.cpp aborts if a router lies on another card than its layer's cache
        words += ["move=exps=CPU", "expert_cache=3", f"cpu_percent={generator.choice((0, 50, 100))}"]
    for part in generator.sample(PARTS, generator.randrange(3)):
        words.append(f"move={part}={generator.choice(targets)}")
    return " ".join(words)

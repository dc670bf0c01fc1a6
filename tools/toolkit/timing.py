"""Times pieces of work on one backend with llama.cpp's own benchmarks."""

from __future__ import annotations

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.build import cores
from toolkit.errors import ToolError
from toolkit.host import backend_environment, capture, clean_environment, program

DECODE_TOKENS = 32
SEQUENCE_PROMPT = 512
DEEP = 32768


@dataclass(frozen=True)
class Work:
    batch: int = 0  # tokens in one batch; 0 for one token at a time
    sequences: int = 1
    depth: int = 0
    cache: str = "f16"

    @property
    def process(self) -> tuple[bool, int, str]:
        """Works with the same key share a process. llama-bench would cross depths and cache types."""
        return self.sequences > 1, self.depth, self.cache


WORKS = {
    "decode": Work(),
    "block5": Work(batch=5),
    "sequences8": Work(sequences=8),
    "sequences32": Work(sequences=32),
    "prefill": Work(batch=512),
    "deep-decode": Work(depth=DEEP),
    "deep-decode-q8_0": Work(depth=DEEP, cache="q8_0"),
    "deep-prefill": Work(batch=512, depth=DEEP),
}


@dataclass
class Arm:
    name: str
    library: Path | None  # None for ggml's CPU backend
    device: str
    knobs: Mapping[str, str] = field(default_factory=dict)
    description: str = "ggml's CPU backend"
    warnings: set[str] = field(default_factory=set)

    def environment(self) -> dict[str, str]:
        return clean_environment({**self.knobs, **backend_environment(self.library)})


def _records(arm: Arm, argv: Sequence[object]) -> tuple[list[Any], str]:
    layers = 999 if arm.library else 0
    result = capture([*argv, "-dev", arm.device, "-ngl", layers, "-t", min(cores(), 8)], arm.environment())
    # An op that the plugin leaves to the CPU changes what was timed, so the report repeats the warning.
    arm.warnings.update(line for line in result.stderr.splitlines() if line.startswith("lockstep: warning"))
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")], result.stderr


def check_device(arm: Arm, record: Mapping[str, Any]) -> None:
    """llama-bench times the CPU without a word when a backend fails to load."""
    loaded = arm.library is None or arm.description in record["gpu_info"]
    if record["devices"] != arm.device or not loaded or not record["flash_attn"]:
        ran = {key: record[key] for key in ("devices", "gpu_info", "backends", "flash_attn")}
        raise ToolError(f"{arm.name} should run on {arm.device} ({arm.description}), but ran with {ran}")


def _one_sequence(
    host: Path, arm: Arm, model: Path, works: Sequence[Work], repetitions: int
) -> dict[Work, float]:
    depth, cache = works[0].depth, works[0].cache
    batches = ",".join(str(work.batch) for work in works if work.batch) or "0"
    tokens = DECODE_TOKENS if any(not work.batch for work in works) else 0
    argv: list[object] = [
        program(host, "llama-bench"),
        "-m",
        model,
        "-fa",
        1,
        "-o",
        "jsonl",
        "-r",
        repetitions,
    ]
    records, _ = _records(
        arm, [*argv, "-p", batches, "-n", tokens, "-d", depth, "-ctk", cache, "-ctv", cache]
    )
    for record in records:
        check_device(arm, record)
    return {
        Work(batch=record["n_prompt"], depth=depth, cache=cache): statistics.median(record["samples_ts"])
        for record in records
    }


def _many_sequences(host: Path, arm: Arm, model: Path, works: Sequence[Work]) -> dict[Work, float]:
    tokens = 4 * DECODE_TOKENS  # this tool has no warm-up for decoding, so the run is longer
    context = max(work.sequences for work in works) * (SEQUENCE_PROMPT + tokens)
    argv: list[object] = [program(host, "llama-batched-bench"), "-m", model, "-fa", "on", "--fit", "off"]
    argv += ["-c", context, "-npp", SEQUENCE_PROMPT, "-ntg", tokens, "--output-format", "jsonl", "-lv", 4]
    records, log = _records(arm, [*argv, "-npl", ",".join(str(work.sequences) for work in works)])
    if arm.library and f"{arm.device} KV buffer size" not in log:
        raise ToolError(f"{arm.name} should run on {arm.device}, but the KV cache was not put there")
    return {Work(sequences=record["pl"]): record["speed_tg"] for record in records}


def measure(host: Path, arm: Arm, model: Path, works: Sequence[Work], repetitions: int) -> dict[Work, float]:
    """Tokens per second for each work."""
    speeds = {}
    for key in dict.fromkeys(work.process for work in works):
        group = [work for work in works if work.process == key]
        if group[0].sequences > 1:
            speeds.update(_many_sequences(host, arm, model, group))
        else:
            speeds.update(_one_sequence(host, arm, model, group, repetitions))
    for work in works:
        if work not in speeds:
            raise ToolError(f"{arm.name} gave no result for {work} on {model}")
    return speeds

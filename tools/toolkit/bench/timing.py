"""Drives lockstep-timer: one process that holds one arm's model, and times works on request."""

from __future__ import annotations

import json
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.bench.arms import Arm
from toolkit.bench.supply import text_model_of
from toolkit.bench.works import ENCODE, WIDEST, Context, Work
from toolkit.errors import ToolError
from toolkit.models import ggml
from toolkit.process import describe, execute
from toolkit.setup.build import cores

PROGRAM = "lockstep-timer"
DRAFTS, ACCEPTED_PERCENT = 4, 63
# With the prompt these stay within the cache's first 256 cells. They end with a step: the 62nd, at 2.43 each.
SPECULATION_TOKENS = 151
SLOW_REPETITIONS = 3
# Stock runs a graph twice before it captures it as a CUDA graph, and the capture is slow too.
WARM_UP_STEPS, WARM_UP_ENCODINGS = 4, 2
ROOM, ROOM_OF_SEVERAL = 2048, 256  # cells of a sequence beyond its prefix
CACHE_TYPES = {kind.name: kind.number for kind in (ggml.F16, ggml.Q8_0)}
HEAVY_OPS = {"MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT"}

Facts = dict[str, float]


@dataclass(frozen=True)
class Setup:
    host: Path
    build: Path
    repetitions: int
    threads: int | None
    on_cpu: bool = False

    def argv(self, arm: Arm) -> list[str]:
        return list(map(str, (self.build / PROGRAM, self.host, arm.kind, arm.library or "-")))


def identify(arms: Sequence[Arm], setup: Setup) -> None:
    """Has each arm name its device, so that one that does not load stops the run before it starts."""
    answers = {}
    for arm in arms:
        key = arm.library, *arm.knobs.items()
        if key not in answers:
            result = execute(setup.argv(arm), arm.environment())
            if result.returncode != 0:
                raise ToolError(f"the arm {arm.name} does not start. {describe(result)}")
            answers[key] = json.loads(result.stdout.splitlines()[-1])
        answer = answers[key]
        arm.free_bytes = answer["free_bytes"]
        arm.description = {"device": answer["device"], "ggml": answer["ggml"]}
        if arm.kind != "plugin":
            arm.description["features"] = " ".join(answer["features"])


def cells(works: Sequence[Work]) -> int:
    """Of each sequence, for works that share a context."""
    context = works[0].context
    return context.depth + max(ROOM if context.sequences == 1 else ROOM_OF_SEVERAL, *(w.width for w in works))


def plan(work: Work, setup: Setup) -> tuple[int, int, int]:
    """The steps in a repetition, the repetitions that warm up, and those that are timed."""
    # A token may take a tenth of a second, and a prefill a minute.
    slow, repetitions = setup.on_cpu or work.context.placement.in_host_memory, setup.repetitions
    if work.width > WIDEST:
        count = min(repetitions, SLOW_REPETITIONS) if work.context.depth else repetitions
        return (
            (1, 0 if setup.on_cpu and work.kind == "prefill" else 1, 1) if slow else (1, WARM_UP_STEPS, count)
        )
    steps = {"decode": 16 if slow else 32, "sequences": 16}.get(work.kind, WARM_UP_STEPS)
    return steps, 1, 1 if slow else repetitions


class Timer:
    def __init__(self, arm: Arm, setup: Setup, model: Path, context: Context) -> None:
        placement = context.placement
        words = [model, placement.gpu_layers, int(placement.cpu_moe)]
        if context == ENCODE.context:
            words = [text_model_of(model), 0, 0, model]
        self.arm, self._setup = arm, setup
        self.held_bytes = 0  # of the GPU, as far as a meter has seen
        self._checked: set[str] = set()  # cache types
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 - close() closes it
        self._process = subprocess.Popen(
            [*setup.argv(arm), *map(str, words)],
            env=arm.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            errors="replace",
        )

    def close(self) -> list[str]:
        """Ends the process, and returns its log."""
        if self._log.closed:
            return []
        self._process.kill()  # freeing a model takes longer, and changes nothing
        with suppress(BrokenPipeError):
            self._process.communicate()
        with self._log:
            self._log.seek(0)
            lines = self._log.read().splitlines()
        # An op that the plugin leaves to the CPU changes what was timed, so the report repeats the warning.
        self.arm.warnings.update(line for line in lines if line.startswith("lockstep: warning"))
        return lines

    def _ask(self, *words: object) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(*words, file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("{") and line.endswith("}\n"):
                return dict(json.loads(line))
        status = self._process.wait()
        raise ToolError("\n".join([f"{PROGRAM} ended with status {status}", *self.close()[-20:]]))

    def _threads(self, context: Context) -> int:
        """Where the CPU computes beside a GPU, two cores stay free: its threads spin while they wait."""
        if self._setup.on_cpu:
            return cores()
        return max(min(cores(), 8), min(cores() - 2, 14) if context.placement.in_host_memory else 0)

    def open(self, works: Sequence[Work]) -> Facts:
        """Makes the context that these works share. Of the first, it tells the load times."""
        context = works[0].context
        if context == ENCODE.context:
            return self._ask("open")
        cache = context.sequences, context.depth, cells(works), CACHE_TYPES[context.cache]
        threads = self._setup.threads or self._threads(context)
        return self._ask("open", *cache, threads, context.expert_cache_mib, DRAFTS * context.speculates)

    def steps(self, work: Work) -> tuple[float, Facts]:
        outputs = work.width if work.kind == "block" else 1
        if work == ENCODE:
            counts = (0, 1) if self._setup.on_cpu else (WARM_UP_ENCODINGS, self._setup.repetitions)
            answer = self._ask("encode", *counts)
        else:
            answer = self._ask("steps", work.width, outputs, *plan(work, self._setup))
        return statistics.median(answer.pop("speeds")), answer

    def speculate(self) -> Facts:
        """The speeds of `undrafted` and `drafted`, and what the drafts changed."""
        return self._ask("drafts", SPECULATION_TOKENS, DRAFTS, ACCEPTED_PERCENT)

    def check_device(self, context: Context) -> None:
        """llama.cpp leaves to the CPU, without a word, whatever a device declines."""
        if context.placement.in_host_memory or context.cache in self._checked or self.arm.kind == "cpu":
            return
        strays = self._ask("strays")["strays"]
        remark = f"{', '.join(strays)} ran off the device"
        # A newer host computes a sound's spectrogram on its CPU, beside stock.
        if HEAVY_OPS.intersection(strays) and (context != ENCODE.context or self.arm.kind == "plugin"):
            raise ToolError(remark)
        self.arm.warnings.update([f"{self.arm.name}: {remark}"] if strays else [])
        self._checked.add(context.cache)

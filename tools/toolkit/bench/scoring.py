"""Times lockstep score beside prefill, and watches its memory at one and at ten times the input."""

from __future__ import annotations

import json
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from toolkit.bench.arms import Arm
from toolkit.bench.meter import MIB, Meter
from toolkit.bench.timing import Setup, Timer
from toolkit.bench.works import PREFILL, work_named
from toolkit.errors import ToolError

LINES_PER_REPETITION = 4
CONTEXT, CHOICE = 800, 5  # tokens


@dataclass
class Run:
    seconds_per_line: float
    host_mib: int
    gpu_mib: int | None

    def memory(self) -> str:
        gpu = "" if self.gpu_mib is None else f" and {self.gpu_mib:,} MiB of the GPU's"
        return f"{self.host_mib:,} MiB of host memory{gpu}"


def _resident_mib(pid: int) -> int:
    """0 once the process has ended."""
    with suppress(OSError):
        found = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        return int(found[1]) >> 10 if found else 0
    return 0


def _score(arm: Arm, setup: Setup, model: Path, lines: Sequence[object], meter: Meter) -> Run:
    """The time runs from the answer a quarter of the way in, so that loading and warming up are left out."""
    times, resident = [], 0
    with tempfile.NamedTemporaryFile("w") as file, meter.watch() as peak:
        file.writelines(json.dumps(line) + "\n" for line in lines)
        file.flush()
        argv = [setup.build / "lockstep", "score", "--host", setup.host, model, file.name]
        environment = {**arm.environment(), "LOCKSTEP_LOG": "warn"}
        with subprocess.Popen(list(map(str, argv)), env=environment, stdout=subprocess.PIPE) as process:
            for _ in process.stdout or ():
                times.append(time.monotonic())
                resident = max(resident, _resident_mib(process.pid))
    if process.returncode != 0:
        raise ToolError(f"lockstep score ended with status {process.returncode}")
    first = len(times) // 4
    return Run(
        (times[-1] - times[first]) / (len(times) - 1 - first), resident, peak.bytes and peak.bytes // MIB
    )


def _prefill_speed(arm: Arm, setup: Setup, model: Path) -> float:
    work = work_named("prefill")
    assert work
    with closing(Timer(arm, setup, model, work.context)) as timer:
        timer.open([work])
        return timer.steps(work)[0]


def measure(arm: Arm, setup: Setup, model: Path) -> Iterator[str]:
    draw, count, meter = random.Random(1), LINES_PER_REPETITION * setup.repetitions, Meter()

    def tokens(length: int) -> list[int]:
        return draw.choices(range(3, 500), k=length)

    def questions(choices: int) -> list[object]:
        return [
            {"context": tokens(CONTEXT), "choices": [tokens(CHOICE) for _ in range(choices)]}
            for _ in range(count)
        ]

    prefill = _prefill_speed(arm, setup, model)
    yield f"prefill {PREFILL}: {prefill:,.0f} tokens/s"
    with meter.running():
        for lines in (count, 10 * count):
            run = _score(arm, setup, model, [tokens(PREFILL + 1) for _ in range(lines)], meter)
            speed = PREFILL / run.seconds_per_line
            ratio = f"{speed / prefill:.2f}x prefill"
            yield f"score, {lines} lines: {speed:,.0f} tokens/s, {ratio}, {run.memory()}"
        one, four = (_score(arm, setup, model, questions(n), meter).seconds_per_line for n in (1, 4))
    yield f"{CONTEXT} tokens of context: {one * 1e3:.1f} ms with one choice, {four / one:.2f}x that with four"

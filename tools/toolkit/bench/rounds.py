"""Has the arms take turns at the works of one loaded model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Callable

from toolkit.bench.arms import Arm, Arms
from toolkit.bench.meter import Meter
from toolkit.bench.timing import Facts, Setup, Timer, cells
from toolkit.bench.works import Context, Work
from toolkit.errors import ToolError, note

# More than an arm holds beside its weights, on the generated shapes.
OVERHEAD_BYTES, CELL_BYTES = 3 << 30, 1 << 18


@dataclass
class Outcome:
    """Of the works that share a context."""

    context: Context
    speeds: dict[str, dict[str, list[float]]]  # in each round, by work and by arm
    facts: dict[str, Facts] = field(default_factory=lambda: defaultdict(dict))  # by arm
    failures: dict[str, str] = field(default_factory=dict)  # likewise

    def keep_worst(self, arm: str, facts: Facts) -> None:
        kept = self.facts[arm]
        for key, value in facts.items():
            kept[key] = (min if key == "reused_graphs" else max)(value, kept.get(key, value))


def _rotated(arms: Sequence[Arm], by: int) -> list[Arm]:
    return [arms[(by + n) % len(arms)] for n in range(len(arms))]


@dataclass
class Rounds:
    setup: Setup
    arms: Arms
    meter: Meter
    count: int
    apart: bool
    model: str
    path: Path
    _timers: dict[str, Timer] = field(default_factory=dict)

    def _arms_of(self, works: Sequence[Work]) -> list[Arm]:
        return list({arm.name: arm for work in works for arm in self.arms.of(self.model, work)}.values())

    def _fit_together(self, contexts: Sequence[Mapping[str, Work]]) -> bool:
        groups = [list(works.values()) for works in contexts]
        most = max(cells(works) * works[0].context.sequences for works in groups)
        arms = self._arms_of([work for works in groups for work in works])
        each = self.path.stat().st_size + OVERHEAD_BYTES + CELL_BYTES * most
        if groups[0][0].context.placement.cpu_moe:  # nearly all of the file stays in host memory
            each = OVERHEAD_BYTES * 2 + max(works[0].context.expert_cache_mib for works in groups) * 2**20
        return len(arms) == 1 or len(arms) * each <= min(arm.free_bytes for arm in arms)

    def _close(self, *names: str) -> None:
        for name in names:
            self._timers.pop(name).close()

    def _open(self, arm: Arm, works: Sequence[Work], outcome: Outcome) -> None:
        if not self._timers:
            self.meter.settle()
        old = self._timers.get(arm.name)
        with self.meter.turn() as turn:
            timer = self._timers[arm.name] = old or Timer(arm, self.setup, self.path, works[0].context)
            outcome.keep_worst(arm.name, timer.open(works))
        if not old and turn.peak_bytes > 0:  # later, the peak would be that of the context before
            outcome.keep_worst(arm.name, {"peak_bytes": turn.peak_bytes})
        timer.held_bytes += turn.kept_bytes

    def _time(self, arm: Arm, works: Mapping[str, Work], outcome: Outcome) -> None:
        timer, first = self._timers[arm.name], next(iter(works.values()))
        # Later rounds allocate nothing more, and waiting for readings takes time.
        watched = not outcome.speeds[next(iter(works))][arm.name]
        with self.meter.turn() if watched else nullcontext() as turn:
            if first.context.speculates:
                facts = timer.speculate()
                speeds = {kind: facts.pop(kind) for kind in ("undrafted", "drafted")}
            else:
                speed, facts = timer.steps(first)
                speeds = {first.kind: speed}
        if turn and timer.held_bytes + turn.peak_bytes > 0:
            facts["peak_bytes"] = timer.held_bytes + turn.peak_bytes
            timer.held_bytes += turn.kept_bytes
        outcome.keep_worst(arm.name, facts)
        for name, work in works.items():
            outcome.speeds[name][arm.name].append(speeds[work.kind])

    def _check(self, arm: Arm, works: Sequence[Work]) -> None:
        timer = self._timers[arm.name]
        with self.meter.turn() as turn:
            timer.check_device(works[0].context)
        timer.held_bytes += turn.kept_bytes

    def _play(self, arms: Sequence[Arm], works: Mapping[str, Work], rounds: int, outcome: Outcome) -> None:
        """Opens the context in these arms, which then take turns at each work."""
        every = list(works.values())
        # One request gives both works of speculation.
        jobs = [works] if every[0].context.speculates else [{name: work} for name, work in works.items()]
        turns: list[tuple[Arm, Callable[[], None]]] = [
            (a, partial(self._open, a, every, outcome)) for a in arms
        ]
        for job in jobs:
            turns += [
                (arm, partial(self._time, arm, job, outcome))
                for first in range(rounds)
                for arm in _rotated(arms, first)
                if arm.name in outcome.speeds[next(iter(job))]
            ]
        turns += [(arm, partial(self._check, arm, every)) for arm in arms]
        base = self.arms.always[0]
        for arm, act in turns:
            try:
                if not {arm.name, base} & set(outcome.failures):
                    act()
            except ToolError as error:  # the other arms' figures are still worth having
                note(f"bench: error: {arm.name}: {error}")
                outcome.failures[arm.name] = str(error).splitlines()[-1]
                self._close(*self._timers.keys() & {arm.name})

    def run(self, contexts: Sequence[Mapping[str, Work]]) -> Iterator[Outcome]:
        """The works of each context, all of one placement."""
        together = not self.apart and self._fit_together(contexts)
        if not together:
            note(f"{self.model}: each turn starts its arm afresh")
        try:
            for works in contexts:
                arms = self._arms_of(list(works.values()))
                outcome = Outcome(
                    next(iter(works.values())).context,
                    {
                        name: {a.name: [] for a in self.arms.of(self.model, work)}
                        for name, work in works.items()
                    },
                )
                if together:
                    self._play(arms, works, self.count, outcome)
                else:
                    for arm in (arm for first in range(self.count) for arm in _rotated(arms, first)):
                        self._play([arm], works, 1, outcome)
                        self._close(*self._timers)
                yield outcome
        finally:
            self._close(*self._timers)

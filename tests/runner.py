"""Finds the unittest cases, runs their classes side by side, and counts each test once."""

from __future__ import annotations

import multiprocessing
import time
import unittest
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"

# The classes that take longest start first, so that none is left running alone at the end.
LONGEST = (
    "test_ops.OnGpu",
    "test_ops.OnReference",
    "test_sanitizers.Address",
    "test_hosts.NewestArchitectures",
    "test_attention.Caches",
    "test_attention.Depth",
    "test_sanitizers.Thread",
    "test_measuring.Accuracy",
    "test_cli_faults.Tracing",
    "test_end_to_end.ReferenceHash",
    "test_cli_probe.Passing",
    "test_server_drafts.Mtp",
    "test_setup.Quickstart",
)


@dataclass
class Outcome:
    name: str
    status: str
    detail: str = ""
    seconds: float = 0.0


class Recorder(unittest.TestResult):
    """A test has passed only if it ran to its end with no part of it failed or skipped."""

    def __init__(self) -> None:
        super().__init__()
        self.buffer = True
        self.outcomes: dict[str, Outcome] = {}
        self._started = 0.0

    def startTest(self, test: unittest.TestCase) -> None:
        super().startTest(test)
        self._started = time.monotonic()

    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        self.outcomes[test.id()] = Outcome(test.id(), PASSED, seconds=time.monotonic() - self._started)

    def verdicts(self, tests: Sequence[unittest.TestCase]) -> list[Outcome]:
        surprises = [
            (test, "passed, but is marked as an expected failure") for test in self.unexpectedSuccesses
        ]
        reports = [(SKIPPED, *report) for report in self.skipped]
        reports += [(SKIPPED, test, "an expected failure") for test, _ in self.expectedFailures]
        reports += [(FAILED, *report) for report in self.failures + self.errors + surprises]
        outcomes = {test.id(): self.outcomes.get(test.id(), Outcome(test.id(), SKIPPED)) for test in tests}
        for status, source, text in reports:
            name = getattr(source, "test_case", source).id()  # a subtest counts towards its test
            # What belongs to no test comes from the set-up or tear-down of the class, and so to all.
            for outcome in [outcomes[name]] if name in outcomes else outcomes.values():
                earlier = outcome.detail if outcome.status == status == FAILED else ""
                outcome.detail = f"{earlier}--- {source.id()}\n{text}" if status == FAILED else text
                outcome.status = status
        return list(outcomes.values())


def _flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for entry in suite:
        yield from _flatten(entry) if isinstance(entry, unittest.TestSuite) else [entry]


def _turn(kind: type) -> int:
    name = f"{kind.__module__}.{kind.__name__}"
    return LONGEST.index(name) if name in LONGEST else len(LONGEST)


def discover(directory: Path, filters: Sequence[str]) -> list[list[unittest.TestCase]]:
    """The tests whose names contain any of `filters`, by class. A file that does not load always counts."""
    classes: dict[type, list[unittest.TestCase]] = {}
    loader = unittest.TestLoader()
    for test in _flatten(loader.discover(str(directory))):
        unloaded = type(test).__module__ == "unittest.loader"
        if unloaded or not filters or any(part in test.id() for part in filters):
            classes.setdefault(type(test), []).append(test)
    return [classes[kind] for kind in sorted(classes, key=_turn)]


# Tests cannot be pickled, so the workers inherit them through fork and are sent an index.
_classes: list[list[unittest.TestCase]] = []


def _run_class(index: int) -> list[Outcome]:
    recorder = Recorder()
    unittest.TestSuite(_classes[index]).run(recorder)
    return recorder.verdicts(_classes[index])


def _outcomes(jobs: int) -> Iterator[Outcome]:
    with ProcessPoolExecutor(jobs, mp_context=multiprocessing.get_context("fork")) as pool:
        futures = {pool.submit(_run_class, index): tests for index, tests in enumerate(_classes)}
        for future in as_completed(futures):
            try:
                yield from future.result()
            except BrokenProcessPool:
                yield from (Outcome(test.id(), FAILED, "a test process died\n") for test in futures[future])


def run_tests(classes: list[list[unittest.TestCase]], jobs: int) -> int:
    """Prints a line for each test, then the failures, then the counts. Returns the exit status."""
    _classes[:] = classes
    outcomes = []
    for outcome in _outcomes(jobs):
        reason = f" ({outcome.detail})" if outcome.status == SKIPPED else ""
        print(f"{outcome.status:7} {outcome.seconds:5.1f}s  {outcome.name}{reason}", flush=True)
        outcomes.append(outcome)
    for detail in dict.fromkeys(outcome.detail for outcome in outcomes if outcome.status == FAILED):
        print(f"\n{detail}")
    counts = Counter(outcome.status for outcome in outcomes)
    print(", ".join(f"{counts[status]} {status}" for status in (PASSED, FAILED, SKIPPED)))
    return 1 if counts[FAILED] else 0

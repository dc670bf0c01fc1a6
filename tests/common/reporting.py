"""What tests/run adds to pytest: choosing tests by name, a line for each test, and the counts."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pytest

from toolkit.errors import ToolError

# The classes that take longest start first, so that none is left running alone at the end.
LONGEST = (
    "test_ops.OnGpu",
    "test_hosts.NewestArchitectures",
    "test_setup.Quickstart",
    "test_hosts.OtherHosts",
    "test_model_ops.Oracles",
    "test_ops.OnReference",
    "test_sanitizers.Address",
    "test_sanitizers.Thread",
    "test_newest_ops.OnReference",
    "test_attention.Caches",
    "test_attention.Depth",
    "test_measuring.Bench",
    "test_cli_faults.Tracing",
    "test_cli_probe.Passing",
)
OPTIONS = ("-p", "xdist.plugin", "-qq", "-rN", "--no-header", "--tb=short", "-oconsole_output_style=classic")


def dotted(node_id: str) -> str:
    """As in test_ops.OnGpu.test_every_case_passes."""
    file, *rest = node_id.split("::")
    return ".".join([Path(file).stem, *rest])


class Choice:
    """The tests whose names contain any of `filters`, and the files that did not load."""

    def __init__(self, filters: Sequence[str]) -> None:
        self.filters = filters
        self.tests: list[str] = []
        self.unloaded = 0

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.unloaded += not report.passed

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        def turn(item: pytest.Item) -> int:
            owner = dotted(item.nodeid).rpartition(".")[0]
            return LONGEST.index(owner) if owner in LONGEST else len(LONGEST)

        for item in sorted(items, key=turn):
            if not self.filters or any(part in dotted(item.nodeid) for part in self.filters):
                self.tests.append(f"{item.path}::{item.nodeid.partition('::')[2]}")
        items.clear()  # the workers run them


class Report:
    """Counts each test once. It has passed only if no part of it, subtest or set-up, failed or skipped."""

    def __init__(self, allowed_skips: Sequence[str]) -> None:
        self.allowed_skips = allowed_skips
        self.parts: dict[str, list[pytest.TestReport]] = defaultdict(list)
        self.counts: Counter[str] = Counter()

    def verdict(self, parts: Sequence[Any]) -> tuple[str, str]:
        if any(part.failed for part in parts):
            return "failed", ""
        reasons = [
            "an expected failure" if hasattr(part, "wasxfail") else part.longrepr[2].removeprefix("Skipped: ")
            for part in parts
            if part.skipped
        ]
        for reason in reasons:
            if not any(fnmatchcase(reason, pattern) for pattern in self.allowed_skips):
                return "failed", f" (skipped for a reason that is not allowed: {reason})"
        return ("skipped", f" ({reasons[0]})") if reasons else ("passed", "")

    def pytest_configure(self, config: pytest.Config) -> None:
        config.option.loadscopereorder = False  # or xdist starts with the classes that have the most tests

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.parts[report.nodeid].append(report)
        if report.when not in ("setup", "call"):  # the tear-down, or the death of the worker
            parts = self.parts.pop(report.nodeid)
            status, remark = self.verdict(parts)
            seconds = sum({part.when: part.duration for part in parts}.values())  # subtests are in the call
            self.counts[status] += 1
            print(f"{status:7} {seconds:5.1f}s  {dotted(report.nodeid)}{remark}", flush=True)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_report_teststatus(self) -> Any:
        category, _, _ = yield
        return category, "", ""  # no row of dots


def call_pytest(arguments: Sequence[str], plugin: object) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the machine's own plugins may reorder or rerun tests
    pytest.main([*arguments, *OPTIONS], [plugin])


def choose(directory: Path, filters: Sequence[str]) -> Choice:
    choice = Choice(filters)
    call_pytest([str(directory)], choice)
    for part in filters:
        if not choice.unloaded and not any(part in dotted(test) for test in choice.tests):
            raise ToolError(f"no test has {part!r} in its name")
    if not choice.tests and not choice.unloaded:
        raise ToolError(f"pytest found no test in {directory}")
    return choice


def run_tests(choice: Choice, jobs: int, allowed_skips: Sequence[str] = ("*",)) -> int:
    """Prints a line for each test, then the failures, then the counts. Returns the exit status."""
    report = Report(allowed_skips)
    if choice.tests:
        call_pytest([*choice.tests, f"-n{jobs}", "--dist=loadscope", "--max-worker-restart=0"], report)
    passed, skipped = report.counts["passed"], report.counts["skipped"]
    failed = len(choice.tests) - passed - skipped + choice.unloaded  # with those that never ran
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed else 0

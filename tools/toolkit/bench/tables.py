"""The benchmark's figures as the Markdown tables of docs/reference/performance.md."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from toolkit.bench.arms import AGAIN, BLACKWELL, INVARIANCE_OFF, NO_PDL, OTHER_CARDS, OURS
from toolkit.bench.report import Report, is_width, label, ranges, summarize
from toolkit.bench.works import work_named

HEADINGS = {INVARIANCE_OFF: "With `BATCH_INVARIANT=0`", "cpu": "CPU", "stock" + NO_PDL: "Stock without PDL"}


def _table(title: str, heading: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        lines = [f"| {' | '.join(cells)} |".replace("|  |", "| |") for cells in (heading, *rows)]
        yield "\n".join([f"### {title}", "", lines[0], "|---" * len(heading) + "|", *lines[1:], ""])


def _speed(figures: Mapping[str, float]) -> str:
    speed = figures["tokens_per_second"]
    return f"{speed:,.{0 if speed >= 99.95 else 1}f}"


def _ratio(figures: Mapping[str, float]) -> str:
    return f"**{figures['ratio']:.2f}**" if figures["ratio"] < 1 else f"{figures['ratio']:.2f}"


def _speeds(title: str, rows: Mapping[str, Any], arm: str, others: Sequence[str] = ()) -> Iterator[str]:
    """The arm beside the first, and then any of the others that ran."""
    for base in dict.fromkeys(next(iter(row)) for row in rows.values()):
        chosen = {name: row for name, row in rows.items() if next(iter(row)) == base != arm and arm in row}
        extra = [other for other in others if other != base and any(other in row for row in chosen.values())]
        lines, last = [], ""
        for name, row in chosen.items():
            model, work = label(name)
            cells = [model * (model != last), work[0].upper() + work[1:], _speed(row[base])]
            cells += [_speed(row[arm]), _ratio(row[arm])]
            lines.append(cells + [f"{_speed(row[x])} ({_ratio(row[x])})" if x in row else "" for x in extra])
            last = model
        heading = ["Model", "Work", HEADINGS.get(base, base.capitalize()), "Lockstep", "Ratio"]
        yield from _table(title, heading + [HEADINGS.get(other, other) for other in extra], lines)


def _without_pdl(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """The row with its ratios taken to the peer that has PDL off, if that ran."""
    arms = [next(iter(row)) + NO_PDL, OTHER_CARDS]
    return summarize({arm: row[arm]["rounds"] for arm in arms}) if all(arm in row for arm in arms) else row


def _in_host_memory(row: str) -> bool:
    work = work_named(row.split("/")[1])
    return bool(work and work.context.placement.in_host_memory)


def _runs(numbers: Iterable[int]) -> str:
    """The numbers in order, with neighbours joined, as in `4, 17 to 24`."""
    groups = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _widths(rows: Mapping[str, Any]) -> Iterator[str]:
    """For each model and depth, the range of the ratios, and the widths at which the first arm is faster."""
    groups: dict[tuple[str, int], dict[int, Mapping[str, float]]] = {}
    for name, row in rows.items():
        work = work_named(name.split("/")[1])
        if work and work.kind == "width" and OURS in list(row)[1:]:
            groups.setdefault((label(name)[0], work.context.depth), {})[work.width] = row[OURS]
    lines, last = [], ""
    for (model, depth), widths in groups.items():
        ordered = sorted(widths.values(), key=lambda figures: figures["ratio"])
        span = f"{_ratio(ordered[0])} to {_ratio(ordered[-1])}"
        slower = _runs(width for width, figures in widths.items() if figures["ratio"] < 1)
        lines.append([model * (model != last), f"{depth:,}", span, slower])
        last = model
    yield from _table("Batch widths", ["Model", "Depth", "Ratio", "Slower at"], lines)


def markdown(report: Report) -> str:
    rows = {name: row for name, row in report["rows"].items() if not is_width(name)}
    on_card = {name: row for name, row in rows.items() if not _in_host_memory(name)}
    apart = (OURS, OTHER_CARDS, BLACKWELL)
    others = [arm for arm in report["arms"] if arm not in apart and not arm.endswith((AGAIN, NO_PDL))]
    spans = [[title, " to ".join(f"{value:.2f}" for _, value in ends)] for title, ends in ranges(report)]
    tables = [
        *_speeds("On the CPU" if "cpu" in report["arms"] else "On the card", on_card, OURS, others),
        *_widths(report["rows"]),
        *_speeds("The route of other cards", {n: _without_pdl(on_card[n]) for n in on_card}, OTHER_CARDS),
        *_speeds("The route of Blackwell", on_card, BLACKWELL),
        *_speeds("Weights in host memory", {n: rows[n] for n in rows if n not in on_card}, OURS, others),
        *_table("Memory, load time and noise", ["Figure", "Ratio"], spans),
    ]
    return "\n".join(tables)

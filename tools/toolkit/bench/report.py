"""The benchmark's figures as JSON, what follows from them, and their printed form."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit.bench.arms import AGAIN, INVARIANCE_OFF, NO_PDL, OURS
from toolkit.bench.works import GENERATED, work_named
from toolkit.errors import ToolError

Report = dict[str, Any]
PEERS = ("stock", "cpu")
FACTS = {  # of a context: title, unit and digits
    "peak_bytes": ("peak GB", 1e9, 2),
    "host_bytes": ("host GB", 1e9, 2),
    "load_seconds": ("load s", 1, 2),
    "ready_seconds": ("ready s", 1, 2),
    "reused_graphs": ("graphs reused %", 0.01, 0),
    "encoded_tokens": ("tokens", 1, 0),
    "tokens_per_step": ("tokens a step", 1, 2),
    "changed_tokens": ("changed tokens", 1, 0),
}
COSTS = {
    "peak_bytes": "Peak GPU memory",
    "host_bytes": "Peak host memory",
    "load_seconds": "Load time",
    "ready_seconds": "Time to the first token",
}
TITLES = {
    "12b": "Gemma 3 12B",
    "30b": "30B MoE",
    "gemma4-12b": "Gemma 4 12B",
    "bonsai-27b": "Bonsai 27B",
    "gpt-oss-20b": "gpt-oss 20B",
    "deepseek-16b": "DeepSeek 16B",
    "gemma3-encoder": "Gemma 3's encoder",
    "gemma4-encoder": "Gemma 4's encoder",
    "qwen3vl-encoder": "Qwen3-VL's encoder",
    "whisper-encoder": "Whisper large's encoder",
}


def summarize(rounds: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """Each ratio is taken within a round, against the first arm, so that drift between rounds cancels."""
    base = next(iter(rounds.values()))
    summary = {}
    for name, speeds in rounds.items():
        ratios = [speed / other for speed, other in zip(speeds, base)]
        summary[name] = {
            "tokens_per_second": statistics.median(speeds),
            "ratio": statistics.median(ratios),
            "ratio_min": min(ratios),
            "ratio_max": max(ratios),
            "rounds": speeds,
        }
    return summary


def empty() -> Report:
    return {"arms": {}, "rows": {}, "processes": {}, "failures": []}


def _merge(report: Report, other: Report) -> None:
    for name, arm in other["arms"].items():
        kept = report["arms"].setdefault(name, {"warnings": []})
        kept["warnings"] = sorted({*kept["warnings"], *arm["warnings"]})
        for key in arm.keys() - {"warnings"}:
            kept[key] = " and ".join(dict.fromkeys([*kept.get(key, arm[key]).split(" and "), arm[key]]))
    report["rows"].update(other["rows"])
    report["processes"].update(other.get("processes", {}))
    redone = tuple(f"{name}: " for name in other.get("processes", {}))
    report["failures"] = [each for each in report["failures"] if not each.startswith(redone)]
    report["failures"] += other.get("failures", [])


def merged(paths: Sequence[Path]) -> Report:
    """A later file's row replaces an earlier one whole, since a ratio holds only within a run."""
    report = empty()
    for path in paths:
        try:
            _merge(report, json.loads(path.read_bytes()))
            list(row_lines(report)), list(closing_lines(report))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ToolError(f"{path} is not what --json writes: {error!r}") from error
    return report


def label(row: str) -> tuple[str, str]:
    """A row's model and work, in words."""
    model, name = row.split("/")
    if model in GENERATED:
        shape, quant = GENERATED[model]
        model = f"{TITLES.get(shape, shape.upper())} {quant.upper()}"
    work = work_named(name)
    return TITLES.get(model, model), work.words if work else name


def is_width(row: str) -> bool:
    work = work_named(row.split("/")[1])
    return bool(work and work.kind == "width")


def _speed_ratios(report: Report, arm: str, work: str, other: str) -> dict[str, float]:
    """Wherever a model has both works in one setting, the arm's speed in one over its speed in the other."""
    speeds = {name: row[arm]["tokens_per_second"] for name, row in report["rows"].items() if arm in row}
    starts = [name.removesuffix(work) for name in speeds if name.endswith((f"/{work}", f"-{work}"))]
    return {
        start + work: speeds[start + work] / speeds[start + other]
        for start in starts
        if start + other in speeds
    }


def _comparisons(report: Report) -> Iterator[tuple[str, dict[str, float]]]:
    rows = report["rows"]
    for peer in PEERS:
        ratios = {name: row for name, row in rows.items() if next(iter(row)) == peer}
        again = peer + AGAIN
        yield (
            f"Noise: {peer} over itself",
            {n: row[again]["ratio"] for n, row in ratios.items() if again in row},
        )
        widths = {name: row[OURS]["ratio"] for name, row in ratios.items() if OURS in row and is_width(name)}
        yield f"Batch widths, over {peer}", widths
        for key, title in COSTS.items():
            costs = {
                name: facts[OURS][key] / facts[peer][key]
                for name, facts in report["processes"].items()
                if all(facts.get(arm, {}).get(key) for arm in (OURS, peer))
            }
            yield f"{title}, over {peer}", costs
    blocks = _speed_ratios(report, OURS, "block8", "decode")
    yield "Time of a block of 8, over one token's", {name: 8 / ratio for name, ratio in blocks.items()}
    for arm in (OURS, *PEERS):
        yield (
            f"Scripted drafts over plain decoding, on {arm}",
            _speed_ratios(report, arm, "drafted", "undrafted"),
        )
    gains = {
        name: row[INVARIANCE_OFF]["tokens_per_second"] / row[OURS]["tokens_per_second"]
        for name, row in rows.items()
        if {INVARIANCE_OFF, OURS} <= set(row)
    }
    yield "Invariance off, over on", gains


def ranges(report: Report) -> Iterator[tuple[str, list[tuple[str, float]]]]:
    """Figures that span rows. Each has its least and its greatest value, with the row of each."""
    for title, values in _comparisons(report):
        ordered = sorted(values.items(), key=lambda item: item[1])
        if ordered:
            yield title, ordered[:1] + ordered[1:][-1:]


def inexact(report: Report) -> list[str]:
    """Where speculation changed a result on the plugin."""
    return [
        f"{name}: speculation changed {facts['changed_tokens']:.0f} tokens and {facts['changed_logits']:.0f} "
        f"logits on {arm}"
        for name, arms in report["processes"].items()
        for arm, facts in arms.items()
        if arm.removesuffix(AGAIN).removesuffix(NO_PDL) not in PEERS
        and (facts.get("changed_tokens") or facts.get("changed_logits"))
    ]


def _line(name: str, cells: Sequence[str]) -> str:
    return f"{name:36}{cells[0]:>10}" + "".join(f"{cell:>28}" for cell in cells[1:])


def opening_lines(report: Report) -> Iterator[str]:
    yield "Tokens per second, and the ratio to the first arm with its range over the rounds"
    for name, arm in report["arms"].items():
        if not name.endswith(AGAIN):
            yield f"{name}: " + "; ".join(
                f"{key} {arm[key]}" for key in ("device", "ggml", "features") if arm.get(key)
            )


def row_lines(report: Report) -> Iterator[str]:
    """The table of speeds, with a new heading wherever the arms change."""
    heading = ""
    for name, row in report["rows"].items():
        if _line("row", list(row)) != heading:
            yield (heading := _line("row", list(row)))
        base, *others = row.values()
        cell = "{tokens_per_second:.1f} {ratio:.2f}x ({ratio_min:.2f}-{ratio_max:.2f})"
        yield _line(name, [f"{base['tokens_per_second']:.1f}", *(cell.format(**each) for each in others)])


def _process_lines(report: Report) -> Iterator[str]:
    heading = ""
    for name, arms in report["processes"].items():
        cells = [
            f"{title} " + " ".join(f"{facts[key] / unit:.{digits}f}" for facts in arms.values())
            for key, (title, unit, digits) in FACTS.items()
            if all(key in facts for facts in arms.values())
        ]
        wanted = f"{'context':36}{', '.join(arms)}"
        if cells and wanted != heading:
            yield (heading := wanted)
        if cells:
            yield f"{name:35} " + " | ".join(cells)


def closing_lines(report: Report) -> Iterator[str]:
    yield from _process_lines(report)
    for title, ends in ranges(report):
        yield f"{title}: " + " to ".join(f"{value:.3f} ({name})" for name, value in ends)
    yield from sorted({warning for arm in report["arms"].values() for warning in arm["warnings"]})
    yield from (f"FAILED {failure}" for failure in (*report["failures"], *inexact(report)))

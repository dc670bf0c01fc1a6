"""Draws the benchmark's ratios as an SVG bar chart."""

from __future__ import annotations

import math
from html import escape

from toolkit.bench.arms import OURS
from toolkit.bench.report import Report, is_width, label
from toolkit.errors import ToolError

# No background, and middle tones with a contrast over 4 on white and on near black: an image cannot
# tell which theme the page around it has.
INK, FASTER, SLOWER = "#747d87", "#2f7fe0", "#c8650f"
WIDTH, LEFT, RIGHT, TOP, PITCH = 760, 320, 60, 46, 20


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def _line(path: str, more: str) -> str:
    return f'<path d="{path}" stroke="{INK}" {more}/>'


def draw(report: Report) -> str:
    """The rows that compare the plugin with an arm before it. Widths are drawn only if there is no other."""
    compared = {name: row for name, row in report["rows"].items() if OURS in list(row)[1:]}
    rows = {name: row for name, row in compared.items() if not is_width(name)} or compared
    if not rows:
        raise ToolError(f"a chart needs a row that compares {OURS} with an arm before it")
    most = max(1, *(row[OURS]["ratio_max"] for row in rows.values()))
    scale, bottom = (WIDTH - LEFT - RIGHT) / most, TOP + PITCH * len(rows)
    base = next(iter(next(iter(rows.values()))))
    version = report["arms"].get(base, {}).get("ggml", "")
    title = f"Lockstep's speed over {f'stock ggml-cuda {version}'.strip() if base == 'stock' else base}"
    title += f", on {report['arms'][OURS]['device']}"
    legend = "Whiskers: the range over rounds. Orange: Lockstep is slower."
    parts = [_text(WIDTH / 2, 16, title, "middle"), _text(WIDTH / 2, 34, legend, "middle")]
    for index, (name, row) in enumerate(rows.items()):
        y, ours = TOP + PITCH * index + PITCH // 2, row[OURS]
        low, high = (LEFT + scale * ours[key] for key in ("ratio_min", "ratio_max"))
        fill = SLOWER if ours["ratio"] < 1 else FASTER
        parts += [
            _text(LEFT - 8, y + 4, ", ".join(label(name)), "end"),
            f'<rect x="{LEFT}" y="{y - 6}" width="{scale * ours["ratio"]:.1f}" height="12" fill="{fill}"/>',
            _line(f"M{low:.1f} {y - 3}v6m0 -3H{high:.1f}m0 -3v6", 'fill="none"'),
            _text(max(high, LEFT + scale) + 8, y + 4, f"{ours['ratio']:.2f}x"),
        ]
    parts.append(_line(f"M{LEFT + scale:.1f} {TOP}V{bottom}", 'stroke-dasharray="3 3"'))
    for tick in range(0, math.floor(most) + 1, math.ceil(most / 10)):
        parts.append(_text(LEFT + scale * tick, bottom + 16, f"{tick}x", "middle"))
    size = f'width="{WIDTH}" height="{bottom + 24}" viewBox="0 0 {WIDTH} {bottom + 24}"'
    style = f'font-family="sans-serif" font-size="12" fill="{INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}><title>{escape(title)}</title>'
    return "\n".join([head, *parts, "</svg>\n"])

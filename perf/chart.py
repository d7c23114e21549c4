"""The headline speed-ups as an SVG bar chart on a log scale, with a panel for each device."""

import math
from html import escape

from perf.case import Row

WIDTH, LEFT, RIGHT, LINE = 760, 160, 700, 22
TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
FASTER, SLOWER = "#2a78b5", "#d1731c"


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'


def _line(x: float, top: float, bottom: float, colour: str) -> str:
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{colour}"/>'


def draw_chart(panels: dict[str, list[tuple[str, Row]]]) -> str:
    panels = {title: bars for title, bars in panels.items() if bars}
    values = [v for bars in panels.values() for _, row in bars for v in (row.value, *row.targets)]
    low, high = min([0.8, *values]), max([2, *values])

    def place(value: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(value / low) / math.log(high / low)

    shapes = [_text(10, 22, "Step speed-up over the fastest peer. A black mark is the target.")]
    y = 30
    for title, bars in panels.items():
        shapes.append(_text(10, y + LINE, title, 'font-weight="bold"'))
        y += LINE + 10
        bottom = y + LINE * len(bars)
        for tick in (tick for tick in TICKS if low <= tick <= high):
            shapes.append(_line(place(tick), y, bottom, "#777" if tick == 1 else "#ddd"))
            shapes.append(_text(place(tick), bottom + 15, f"{tick:g}x", 'text-anchor="middle"'))
        for label, row in bars:
            start, end = sorted((place(1), place(row.value)))
            marks = [place(target) for target in row.targets[:1]]
            label_start = max([end, *(mark for mark in marks if mark < end + 50)]) + 6
            shapes += [
                _text(LEFT - 8, y + 15, label, 'text-anchor="end"'),
                f'<rect x="{start:.1f}" y="{y + 4}" width="{end - start:.1f}" height="14" '
                f'fill="{FASTER if row.value >= 1 else SLOWER}"/>',
                *(_line(mark, y + 1, y + LINE - 1, "black") for mark in marks),
                _text(label_start, y + 15, row.show(row.value)),
            ]
            y += LINE
        y += LINE
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 6}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )

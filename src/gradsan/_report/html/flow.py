"""The gradient's size along its way: one bar for each step, on a logarithmic scale."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from gradsan._report.html.markup import CHARACTER, Markup, clipped, tag, width
from gradsan._report.html.parts import Level, Margin, canvas, part

_PITCH, _GAP, _HEADING, _PLOT, _VALUES, _LONGEST_NAME = 26, 16, 26, 260, 90, 24


def number(size: float | None) -> str:
    if size is None:
        return ""
    return "NaN" if math.isnan(size) else f"{size:.3g}" if size == 0 or 1e-3 <= size < 1e3 else f"{size:.1e}"


class Scale:
    """Whole powers of ten around the sizes that are positive and finite."""

    def __init__(self, sizes: Iterable[float | None]) -> None:
        orders = [math.log10(size) for size in sizes if size and math.isfinite(size)] or [0.0]
        self.low, self.high = math.ceil(min(orders)) - 2, math.ceil(max(orders))

    def share(self, size: float | None) -> float:
        return (math.log10(size) - self.low) / (self.high - self.low) if size and math.isfinite(size) else 0.0

    def ticks(self) -> range:
        return range(self.high, self.low - 1, -math.ceil((self.high - self.low) / 4))


def figure(levels: Sequence[Level]) -> Markup:
    margin, scale = Margin([level.row for level in levels], 44), Scale(level.size for level in levels)
    left = margin.width + 8 + CHARACTER * min(_LONGEST_NAME, max(width(level.name) for level in levels))
    wide = left + _PLOT + _VALUES + CHARACTER * max(width(level.mark) for level in levels)
    high = _HEADING + sum(_PITCH + _GAP * bool(level.skipped) for level in levels) + 2

    def shapes() -> Iterator[Markup]:
        for order in scale.ticks():
            x = left + _PLOT * (order - scale.low) / (scale.high - scale.low)
            yield tag("path", "rule", d=f"M{x:.0f} {_HEADING - 4}V{high}")
            yield tag("text", "tick", f"1e{order}" if order else "1", x=x, y=14)
        y = _HEADING
        for index, level in enumerate(levels):
            repeats = index and level.row.number and level.row == levels[index - 1].row and not level.mark
            if level.skipped:
                yield tag("text", "skipped", f"⋮  {level.skipped:,} more", x=left + 6, y=y + 12)
                y += _GAP
            middle, length = y + _PITCH / 2, _PLOT * scale.share(level.size)
            spoiled = level.size is not None and not length
            yield part(
                "level" + " marked" * bool(level.mark),
                level.details,
                tag("rect", "row", x=1, y=y + 1, width=wide - 2, height=_PITCH - 2, rx=5),
                None if repeats else margin.label(level.row, middle),
                tag(
                    "text",
                    "name" + " plain" * (not level.named),
                    clipped(level.name, _LONGEST_NAME),
                    x=left - 10,
                    y=middle + 4,
                ),
                tag("rect", "bar", x=left, y=middle - 6, width=length, height=12, rx=2) if length else None,
                tag(
                    "text",
                    "value" + " spoiled" * spoiled,
                    number(level.size),
                    tag("tspan", "mark", f"◂ {level.mark}", dx=10) if level.mark else None,
                    x=left + length + 6,
                    y=middle + 4,
                ),
            )
            y += _PITCH

    return canvas(wide, high, "the size of the gradient at each step of its way", shapes())

"""The gradient's size along its way: one bar for each step, on a logarithmic scale."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from gradsan._report.html.markup import CHARACTER, Markup, class_list, clipped, tag, width
from gradsan._report.html.parts import Level, Margin, canvas, part

# These lengths are in pixels.
_PITCH = 26  # from one bar to the next
_GAP = 16  # more, where steps are left out
_HEADING = 26
_PLOT = 260  # the longest bar
_VALUES = 90  # room for the number after a bar
# Labels are cut to so many characters, which leaves room for the bars.
_LONGEST_LABEL = 44
_LONGEST_NAME = 24
# The scale has about this many intervals between its ticks.
_INTERVALS = 4


def number(size: float | None) -> str:
    if size is None:
        return ""
    if math.isnan(size):
        return "NaN"
    if size == 0 or 1e-3 <= size < 1e3:
        return f"{size:.3g}"
    return f"{size:.1e}"


class Scale:
    """Whole powers of ten around the sizes that are positive and finite."""

    def __init__(self, sizes: Iterable[float | None]) -> None:
        orders = [math.log10(size) for size in sizes if size and math.isfinite(size)] or [0.0]
        self.low = math.ceil(min(orders)) - 2  # Even the smallest size then gets a bar that can be seen.
        self.high = math.ceil(max(orders))

    def share(self, size: float | None) -> float:
        return (math.log10(size) - self.low) / (self.high - self.low) if size and math.isfinite(size) else 0.0

    def ticks(self) -> range:
        return range(self.high, self.low - 1, -math.ceil((self.high - self.low) / _INTERVALS))


def figure(levels: Sequence[Level]) -> Markup:
    margin = Margin([level.row for level in levels], _LONGEST_LABEL)
    scale = Scale(level.size for level in levels)
    left = margin.width + 8 + CHARACTER * min(_LONGEST_NAME, max(width(level.name) for level in levels))
    wide = left + _PLOT + _VALUES + CHARACTER * max(width(level.mark) for level in levels)
    gaps = len([level for level in levels if level.skipped])
    high = _HEADING + _PITCH * len(levels) + _GAP * gaps + 2

    shapes = []
    for order in scale.ticks():
        x = left + _PLOT * (order - scale.low) / (scale.high - scale.low)
        shapes.append(tag("path", "rule", d=f"M{x:.0f} {_HEADING - 4}V{high}"))
        shapes.append(tag("text", "tick", f"1e{order}" if order else "1", x=x, y=14))
    y = _HEADING
    previous_row = None
    for level in levels:
        if level.skipped:
            shapes.append(tag("text", "skipped", f"⋮  {level.skipped:,} more", x=left + 6, y=y + 12))
            y += _GAP
        middle = y + _PITCH / 2
        repeats_line = level.row.number and level.row == previous_row and not level.mark
        label = None if repeats_line else margin.label(level.row, middle)
        frame = tag("rect", "row", x=1, y=y + 1, width=wide - 2, height=_PITCH - 2, rx=5)
        bar = _bar(level, left, middle, length=_PLOT * scale.share(level.size))
        shapes.append(part(class_list("level", marked=bool(level.mark)), level.details, frame, label, *bar))
        y += _PITCH
        previous_row = level.row
    return canvas(wide, high, "the size of the gradient at each step of its way", shapes)


def _bar(level: Level, left: float, middle: float, length: float) -> Iterator[Markup]:
    """A step's name, bar and value. A size that is zero or not finite has no bar."""
    name = clipped(level.name, _LONGEST_NAME)
    yield tag("text", class_list("name", plain=not level.named), name, x=left - 10, y=middle + 4)
    if length:
        yield tag("rect", "bar", x=left, y=middle - 6, width=length, height=12, rx=2)
    classes = class_list("value", spoiled=level.size is not None and not length)
    mark = tag("tspan", "mark", f"◂ {level.mark}", dx=10) if level.mark else None
    yield tag("text", classes, number(level.size), mark, x=left + length + 6, y=middle + 4)

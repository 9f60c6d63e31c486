"""Boxes in rows and columns, with arrows between them."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Iterator

from gradsan._report.html.markup import CHARACTER, Markup, class_list, clipped, joined, tag
from gradsan._report.html.parts import Box, Chart, Link, Margin, canvas, part

Point = tuple[float, float]

# These lengths are in pixels.
_HIGH = 34  # of a box
_PITCH = 48  # from one box to the next below it
_GUTTER = 56  # between the boxes of two columns
_HEADING = 30
_LINE_HEIGHT = 13
_SMALL = 5.7  # the width of a character in a caption
_LEGEND = {
    "live": "operations",
    "freed": "freed or spent by an earlier backward",
    "leaf": "leaf",
    "crossing": "crosses iterations",
    "then": "what happens next",
}


def figure(chart: Chart, label: str) -> Markup:
    layout = _Layout(chart)
    boxes = sorted(range(len(chart.boxes)), key=lambda index: layout.corners[index])
    links = sorted(chart.links, key=lambda link: link.style == "crossing")
    shapes = [*layout.backdrop(), *map(layout.arrow, links), *map(layout.box, boxes)]
    styles = {box.style for box in chart.boxes} | {link.style for link in chart.links}
    keys = [tag("span", "", tag("i", style), words) for style, words in _LEGEND.items() if style in styles]
    return joined([canvas(layout.width, layout.height, label, shapes), tag("div", "legend", *keys) if keys else None])


def _widths(columns: int) -> tuple[int, int]:
    """The characters in a row's label and the pixels across a box. Both shrink so that more columns fit on a page."""
    if columns <= 2:
        return 56, 210
    if columns == 3:
        return 44, 150
    if columns == 4:
        return 44, 118
    return 32, 118


class _Layout:
    def __init__(self, chart: Chart) -> None:
        self.chart = chart
        count = len(chart.columns)
        label_room, self.wide = _widths(count)
        self.margin = Margin(chart.rows, label_room)
        self.width = self.margin.width + count * (self.wide + _GUTTER)
        crowds = Counter((box.row, box.column) for box in chart.boxes)
        self.tops = [float(_HEADING if any(chart.columns) else 0)]
        for row in range(len(chart.rows)):
            tallest_stack = max(1, *(crowds[row, column] for column in range(count)))
            self.tops.append(self.tops[-1] + _PITCH * tallest_stack)
        self.height = self.tops[-1] + 2
        placed: Counter[tuple[int, int]] = Counter()
        self.corners: list[Point] = []
        for box in chart.boxes:
            top = self.tops[box.row] + _PITCH * placed[box.row, box.column] + (_PITCH - _HIGH) / 2
            self.corners.append((self._left(box.column) + _GUTTER / 2, top))
            placed[box.row, box.column] += 1

    def _left(self, column: int) -> float:
        return self.margin.width + column * (self.wide + _GUTTER)

    def backdrop(self) -> Iterator[Markup]:
        span = self.wide + _GUTTER
        for column, title in enumerate(self.chart.columns):
            yield tag("rect", "band", x=self._left(column) + 3, y=0, width=span - 6, height=self.height, rx=8)
            yield tag("text", "heading", clipped(title, span // 6), x=self._left(column) + span / 2, y=20)
        for row, top in zip(self.chart.rows, self.tops, strict=False):
            if top:
                yield tag("path", "rule", d=f"M0 {top:.0f}H{self.width:.0f}")
            yield self.margin.label(row, top + _PITCH / 2)

    def box(self, index: int) -> Markup:
        box = self.chart.boxes[index]
        x, y = self.corners[index]
        radius = _HIGH // 2 if box.style in ("event", "alarm", "leaf") else 6
        shapes = [tag("rect", "", x=x, y=y, width=self.wide, height=_HIGH, rx=radius)]
        lines = self._lines(box)
        for number, (style, words) in enumerate(lines):
            from_middle = _LINE_HEIGHT * (number - (len(lines) - 1) / 2)
            shapes.append(tag("text", style, words, x=x + self.wide / 2, y=y + _HIGH / 2 + 4 + from_middle))
        return part(class_list("box", box.style, blamed=box.blamed), box.details, *shapes)

    def _lines(self, box: Box) -> list[tuple[str, str]]:
        small = int((self.wide - 10) / _SMALL)
        if not box.title:
            words = clipped(box.caption.replace("`", ""), 4 * small)
            return [("words", line) for line in textwrap.wrap(words, small - 2, max_lines=2, placeholder="…")]
        title = clipped(box.title, int((self.wide - 12) / CHARACTER))
        if not box.caption:
            return [("name", title)]
        return [("name", title), ("caption", clipped(box.caption, small))]

    def arrow(self, link: Link) -> Markup:
        points = self._route(link)
        (x0, y0), (x1, y1) = points[-2:]
        length = math.hypot(x1 - x0, y1 - y0) or 1
        long = 9 if link.style == "crossing" else 6
        dx, dy = long * (x1 - x0) / length, long * (y1 - y0) / length
        head = f"M{x1:.0f} {y1:.0f}l{-dx - dy * 0.55:.1f} {-dy + dx * 0.55:.1f}l{dy * 1.1:.1f} {-dx * 1.1:.1f}z"
        shaft = _rounded([*points[:-1], (x1 - dx / 2, y1 - dy / 2)])
        return tag("g", f"link {link.style}", tag("path", "shaft", d=shaft), tag("path", "head", d=head))

    def _route(self, link: Link) -> list[Point]:
        """The corners of an arrow, which runs only along and across the page."""
        start, end = self.corners[link.start], self.corners[link.end]
        (x0, y0), (x1, y1) = start, end
        if x0 == x1:
            return self._route_within_column(x0, y0, y1)
        middle0 = y0 + _HIGH / 2
        middle1 = y1 + _HIGH / 2
        if x1 < x0:
            return [(x0, middle0), (x0 - 20, middle0), (x0 - 20, middle1), (x1 + self.wide, middle1)]
        right = x0 + self.wide
        points = [(right, middle0)]
        level = middle0
        if any(y == y0 and x0 < x < x1 for x, y in self.corners):
            # Other boxes of the row are in the way, so the arrow passes between this row and the next.
            level += _PITCH / 2 if y1 >= y0 else -_PITCH / 2
            points += [(right + _GUTTER / 2, middle0), (right + _GUTTER / 2, level)]
        # Arrows that cross iterations have a lane of their own in the gutter.
        lane = x1 - _GUTTER / 2 + (4 if link.style == "crossing" else -4)
        return list(dict.fromkeys([*points, (lane, level), (lane, middle1), (x1, middle1)]))

    def _route_within_column(self, left: float, y0: float, y1: float) -> list[Point]:
        """Straight down to the next box. Otherwise round the others: downwards on the right, upwards on the left."""
        downwards = y1 > y0
        if downwards and not any(x == left and y0 < y < y1 for x, y in self.corners):
            return [(left + self.wide / 2, y0 + _HIGH), (left + self.wide / 2, y1)]
        # A longer arrow swings out further, so that it does not hide a shorter one.
        reach = 10 + 3 * min(4, abs(y1 - y0) // _PITCH - 1)
        side = left + self.wide if downwards else left
        outside = side + reach if downwards else side - min(reach, 14)
        tilt = 8 if downwards else -8
        leaves = y0 + _HIGH / 2 + tilt
        arrives = y1 + _HIGH / 2 - tilt
        return [(side, leaves), (outside, leaves), (outside, arrives), (side, arrives)]


def _rounded(points: list[Point]) -> str:
    """An SVG path through the points, with its corners rounded."""

    def towards(corner: Point, other: Point) -> str:
        distance = math.dist(corner, other) or 1
        share = min(7, distance / 2) / distance
        return f"{corner[0] + (other[0] - corner[0]) * share:.0f} {corner[1] + (other[1] - corner[1]) * share:.0f}"

    bends = (
        f"L{towards(corner, before)}Q{corner[0]:.0f} {corner[1]:.0f} {towards(corner, after)}"
        for before, corner, after in zip(points, points[1:], points[2:], strict=False)
    )
    return f"M{points[0][0]:.0f} {points[0][1]:.0f}{''.join(bends)}L{points[-1][0]:.0f} {points[-1][1]:.0f}"

"""Boxes in rows and columns, with arrows between them."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Iterator

from gradsan._report.html.markup import CHARACTER, Markup, clipped, joined, tag
from gradsan._report.html.parts import Box, Chart, Link, Margin, canvas, part

Point = tuple[float, float]

_HIGH, _PITCH, _GUTTER, _HEADING = 34, 48, 56, 30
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


class _Layout:
    def __init__(self, chart: Chart) -> None:
        self.chart, count = chart, len(chart.columns)
        self.margin = Margin(chart.rows, 56 if count < 3 else 44 if count < 5 else 32)
        self.wide = 210 if count < 3 else 150 if count < 4 else 118
        self.width = self.margin.width + count * (self.wide + _GUTTER)
        crowds = Counter((box.row, box.column) for box in chart.boxes)
        self.tops = [float(_HEADING if any(chart.columns) else 0)]
        for row in range(len(chart.rows)):
            self.tops.append(self.tops[-1] + _PITCH * max(1, *(crowds[row, column] for column in range(count))))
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
        box, (x, y) = self.chart.boxes[index], self.corners[index]
        round_ = box.style in ("event", "alarm", "leaf")
        frame = tag("rect", "", x=x, y=y, width=self.wide, height=_HIGH, rx=_HIGH // 2 if round_ else 6)
        lines = self._lines(box)
        texts = [
            tag("text", style, words, x=x + self.wide / 2, y=y + _HIGH / 2 + 4 + 13 * (number - (len(lines) - 1) / 2))
            for number, (style, words) in enumerate(lines)
        ]
        return part(f"box {box.style}" + " blamed" * box.blamed, box.details, frame, *texts)

    def _lines(self, box: Box) -> list[tuple[str, str]]:
        small = int((self.wide - 10) / _SMALL)
        if not box.title:
            words = clipped(box.caption.replace("`", ""), 4 * small)
            return [("words", line) for line in textwrap.wrap(words, small - 2, max_lines=2, placeholder="…")]
        title = clipped(box.title, int((self.wide - 12) / CHARACTER))
        return [("name", title), *[("caption", clipped(box.caption, small))] * bool(box.caption)]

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
        (x0, y0), (x1, y1) = self.corners[link.start], self.corners[link.end]
        middle0, middle1, right = y0 + _HIGH / 2, y1 + _HIGH / 2, x0 + self.wide
        if x0 == x1:
            if y1 > y0 and not any(x == x0 and y0 < y < y1 for x, y in self.corners):
                return [(x0 + self.wide / 2, y0 + _HIGH), (x0 + self.wide / 2, y1)]
            reach = 10 + 3 * min(4, abs(y1 - y0) // _PITCH - 1)
            side, out = (right, right + reach) if y1 > y0 else (x0, x0 - min(reach, 14))
            tilt = 8 if y1 > y0 else -8
            return [(side, middle0 + tilt), (out, middle0 + tilt), (out, middle1 - tilt), (side, middle1 - tilt)]
        if x1 < x0:
            return [(x0, middle0), (x0 - 20, middle0), (x0 - 20, middle1), (x1 + self.wide, middle1)]
        lane = x1 - _GUTTER / 2 + (4 if link.style == "crossing" else -4)
        points = [(right, middle0)]
        if any(y == y0 and x0 < x < x1 for x, y in self.corners):  # pass beneath the boxes between
            gap = middle0 + _PITCH / 2 * (1 if y1 >= y0 else -1)
            points += [(right + _GUTTER / 2, middle0), (right + _GUTTER / 2, gap)]
        return list(dict.fromkeys([*points, (lane, points[-1][1]), (lane, middle1), (x1, middle1)]))


def _rounded(points: list[Point]) -> str:
    def towards(corner: Point, other: Point) -> str:
        distance = math.dist(corner, other) or 1
        share = min(7, distance / 2) / distance
        return f"{corner[0] + (other[0] - corner[0]) * share:.0f} {corner[1] + (other[1] - corner[1]) * share:.0f}"

    bends = (
        f"L{towards(corner, before)}Q{corner[0]:.0f} {corner[1]:.0f} {towards(corner, after)}"
        for before, corner, after in zip(points, points[1:], points[2:], strict=False)
    )
    return f"M{points[0][0]:.0f} {points[0][1]:.0f}{''.join(bends)}L{points[-1][0]:.0f} {points[-1][1]:.0f}"

"""The drawing of a finding: from its picture, or else from its events."""

from __future__ import annotations

import contextlib
from typing import Any

from gradsan._findings import Finding
from gradsan._folding import VERSION
from gradsan._report.html import flow, grid, growth, timeline
from gradsan._report.html.markup import Markup, tag
from gradsan._report.html.parts import Level, Row
from gradsan._report.terminal import where
from gradsan._words import counted

# gradsan writes at most 56 cells or steps in a picture. Laying one out costs the square of their number.
_MOST_PARTS = 500
_MOST_EDGES = 5000  # more than there are pairs of 56 cells


def drawing(finding: Finding) -> Markup | None:
    picture = finding.picture
    if isinstance(picture, dict) and picture.get("version") == VERSION:
        if _is_too_large(picture):
            limits = f"{_MOST_PARTS:,} parts and {_MOST_EDGES:,} edges"
            return tag("p", "hint", f"The drawing is left out: it is larger than the limit of {limits}.")
        # A stored report may have been edited.
        with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError, AttributeError):
            draw = {"graph": _graph, "growth": _growth, "flow": _flow}[picture["type"]]
            return draw(finding, picture)
    chart = timeline.chart(finding, None)
    return _framed("What happens where", grid.figure(chart, "the events, by line")) if chart.boxes else None


def _is_too_large(picture: dict[str, Any]) -> bool:
    for name, parts in picture.items():
        limit = _MOST_EDGES if name == "edges" else _MOST_PARTS
        if isinstance(parts, list) and len(parts) > limit:
            return True
    return False


def _framed(caption: str, figure: Markup) -> Markup:
    hint = tag("span", "hint", "Select a part, with the mouse or with Tab and the arrow keys, to see more.")
    return tag("figure", "", tag("figcaption", "", caption), figure, tag("div", "details", hint, aria_live="polite"))


def _graph(finding: Finding, picture: dict[str, Any]) -> Markup:
    chart = timeline.chart(finding, picture)
    operations = counted(sum(cell["count"] for cell in picture["cells"]), "operation")
    figure = grid.figure(chart, "the graph, with iterations as columns and source lines as rows")
    return _framed(f"The graph of this backward: {operations}, by line and iteration", figure)


def _growth(finding: Finding, picture: dict[str, Any]) -> Markup:
    samples = [(int(iteration), int(nodes), int(nbytes)) for iteration, nodes, nbytes in picture["samples"]]
    return _framed("What is kept alive, iteration by iteration", growth.figure(samples))


def _flow(finding: Finding, picture: dict[str, Any]) -> Markup:
    levels = [_level(finding, step) for step in picture["steps"]]
    caption = f"The gradient on its way back in iteration {picture['iteration']:,}: its largest value at each step"
    return _framed(caption, flow.figure(levels))


def _level(finding: Finding, step: dict[str, Any]) -> Level:
    place = timeline.place_of(step["place"])
    size = float(step["size"])
    operation = str(step["operation"])
    name = step["name"]
    row = Row("", "(a leaf)") if operation == "leaf" else timeline.row_label(place, finding.location)
    details = [
        ", ".join(filter(None, [name, where(place) if place else ""])) or operation,
        f"{operation} {step['shape']}: the largest value in its gradient is {flow.number(size)}",
    ]
    mark = ""
    if step["passed"] is not None:
        hands_on = f"hands on {flow.number(float(step['passed']))}"
        details.append(f"{operation} {hands_on}")
        # In a stored picture, "turn" flags the step at which the gradient goes wrong.
        if step["turn"]:
            mark = f"{operation} {hands_on}" if name else hands_on
    return Level(row, str(name or operation), size, int(step["skipped"]), mark, tuple(details), named=bool(name))

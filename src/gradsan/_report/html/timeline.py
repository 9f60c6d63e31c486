"""A finding as a chart: iterations are columns, source lines are rows, and its events are laid over its graph."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from gradsan._findings import Event, Finding, Place
from gradsan._report.html.parts import Box, Chart, Link, Row
from gradsan._report.terminal import where
from gradsan._words import counted, quoted, size

_MOST_EVENTS = 12
_ACROSS = ("stale-graph", "carried-state", "rebound-leaf")
_ON_NODES = ("built", "created", "stored", "used")  # roles that speak of the operations at their line
_QUIET = ("built", "created", "stored", "used", "called", "freed", "crossed", "retained")
_STAGES = {"created": 0, "built": 0, "at fault": 1, "stored": 1, "cut": 2, "zeroed": 2, "used": 4, "needed": 5}
_STAGES |= dict.fromkeys(("freed", "retained", "crossed"), 2) | {"overwritten": 3}
_STATES = {
    "freed": ("freed", "an earlier backward has freed what they saved"),
    "partly freed": ("partly freed", "an earlier backward has freed what some of them saved"),
    "spent": ("spent", "an earlier backward has run them; they save no values, so it had nothing to free"),
    "retained": ("retained", "an earlier backward has run them, and kept them with retain_graph=True"),
    "live": ("", ""),
}


@dataclass(eq=False)
class _Column:
    title: str
    first: int | None = None
    last: int | None = None


@dataclass(eq=False)
class _Line:
    """One line of source, or several that are drawn as one, or none that is known."""

    place: Place | None
    words: str = ""


@dataclass(eq=False)
class _Item:
    line: _Line
    column: _Column
    box: Box


def row_label(place: Place | None, home: Place | None) -> Row:
    """Lines outside the finding's own file or cell say where they are."""
    if place is None:
        return Row("", "(line not known)")
    unit = f"cell {place.cell}:" if place.cell is not None else ""
    if not unit and home is not None and place.file != home.file:
        unit = f"{os.path.basename(place.file)}:"
    return Row(f"{unit}{place.line}", (place.source or "").strip())


def place_of(data: dict[str, Any] | None) -> Place | None:
    if not data:
        return None
    return Place(str(data["file"]), int(data["line"]), cell=data.get("cell"), source=str(data.get("source") or ""))


def chart(finding: Finding, picture: dict[str, Any] | None) -> Chart:
    timeline = _Timeline(finding)
    if picture is not None:
        timeline.add_graph(picture)
    timeline.add_events()
    return timeline.chart()


class _Timeline:
    def __init__(self, finding: Finding) -> None:
        self.finding = finding
        self.columns: list[_Column] = []
        self.lines: list[_Line] = []
        self.items: list[_Item] = []
        self.links: list[Link] = []
        self.cells = 0  # the first items are the graph's
        self.roots: list[int] = []
        self.built: list[int] = []

    def add_graph(self, picture: dict[str, Any]) -> None:
        self.columns = [_Column(str(data["title"]), data["first"], data["last"]) for data in picture["columns"]]
        self.lines = [
            _Line(place_of(data["place"]), counted(data["lines"], "more line") if data["lines"] > 1 else "")
            for data in picture["rows"]
        ]
        for cell in picture["cells"]:
            line, column = self.lines[cell["row"]], self.columns[cell["column"]]
            self.items.append(_Item(line, column, _cell_box(cell, line, column)))
        self.cells = len(self.items)
        self.roots = [index for index, cell in enumerate(picture["cells"]) if cell["root"]]
        self.built = [index for index, cell in enumerate(picture["cells"]) if cell["built"]]
        for start, end in picture["edges"]:
            crosses = self.items[start].column is not self.items[end].column
            self.links.append(Link(start, end, "crossing" if crosses else "flow"))

    def add_events(self) -> None:
        finding = self.finding
        events = list(dict.fromkeys(finding.events[:_MOST_EVENTS]))
        location = finding.location
        if location and not any(_same(location, event.place) for event in events) and not self.cells:
            origins = sum(event.role in ("created", "built") for event in events)
            above = sum(_same_unit(event.place, location) and event.place.line < location.line for event in events)
            after = origins if finding.kind in _ACROSS else above
            events.insert(after, Event("at fault", location, None, finding.label or finding.name or finding.kind))
        if not self.cells and finding.kind not in _ACROSS and any(event.iteration is None for event in events):
            events = [replace(event, iteration=None) for event in events]  # their labels say what is known
        placed = [(event, self._add_event(event)) for event in events]
        needed = next((index for event, index in placed if event.role == "needed"), None)
        if self.cells:
            self.links += [Link(root, needed, "then") for root in self.roots if needed is not None]
            return
        for (event, start), (later, end) in pairwise(placed):
            ordered = _STAGES.get(event.role, 9) < _STAGES.get(later.role, -1)
            if ordered and (finding.kind not in _ACROSS or self.items[start].column is self.items[end].column):
                self.links.append(Link(start, end, "then"))
        built = next((index for event, index in placed if event.role == "built"), None)
        built = next((index for event, index in placed if event.role == "at fault"), built)
        user = next((index for event, index in placed if event.role == "used"), needed)
        if finding.kind in _ACROSS and built is not None and user is not None:
            apart = self.items[built].column is not self.items[user].column
            self.links += [Link(built, user, "crossing")] * apart

    def _add_event(self, event: Event) -> int:
        label = event.label or event.role
        if (index := self._cell_of(event)) is not None:
            box = self.items[index].box
            box.details.insert(1, label.replace("`", ""))
            box.blamed = box.blamed or event.role != "used"
            return index
        at_fault = self.finding.location is not None and _same(self.finding.location, event.place)
        style = "event" if event.role in _QUIET and not (at_fault and event.role != "freed") else "alarm"
        details = [where(replace(event.place, column=None)), label.replace("`", "")]
        self.items.append(_Item(self._line(event), self._column(event), Box(0, 0, "", label, style, details)))
        return len(self.items) - 1

    def _cell_of(self, event: Event) -> int | None:
        """The operations that the event speaks of. They may be in a function that its line calls."""
        cells = range(self.cells if event.role in _ON_NODES else 0)
        fitting = [index for index in cells if _same(self.items[index].line.place, event.place)]
        fitting += self.built * (event.role == "built")
        timely = (
            index for index in fitting if not event.iteration or _covers(self.items[index].column, event.iteration)
        )
        return next(timely, None)

    def _line(self, event: Event) -> _Line:
        """A new line goes after the last that precedes it in its file."""
        place = event.place
        if known := next((line for line in self.lines if _same(line.place, place)), None):
            return known
        beside = [(index, line.place) for index, line in enumerate(self.lines) if _same_unit(line.place, place)]
        before = [index for index, other in beside if other and other.line < place.line]
        position = len(self.lines)
        if self.cells and before:
            position = before[-1] + 1
            while position < len(self.lines) and self.lines[position].place is None:
                position += 1
        elif self.cells and event.role in ("built", "created"):
            position = 0
        self.lines.insert(position, _Line(place))
        return self.lines[position]

    def _column(self, event: Event) -> _Column:
        iteration, events = event.iteration, self.finding.events
        last = next((other.iteration for other in events if other.role == "needed"), None)
        across = self.finding.kind in _ACROSS
        if across and iteration is not None and last is not None and event.role in ("freed", "retained", "crossed"):
            iteration = iteration if iteration < last else None  # a pass of another loop, which counts for itself
        if iteration is None and self.finding.kind == "carried-state" and event.role in ("built", "stored", "at fault"):
            iteration = next((other.iteration for other in events if other.role == "freed"), None)
        if iteration is None:
            return self._undated(event)
        if known := next((column for column in self.columns if _covers(column, iteration)), None):
            return known
        later = (index for index, column in enumerate(self.columns) if (column.first or 0) > iteration)
        column = _Column(f"iteration {iteration:,}", iteration, iteration)
        self.columns.insert(next(later, len(self.columns)), column)
        return column

    def _undated(self, event: Event) -> _Column:
        finding = self.finding
        dated = self.cells or any(other.iteration for other in finding.events)
        title = "earlier" if finding.kind in _ACROSS else ""
        if finding.kind not in _ACROSS and (len(self.columns) == 1 or not self.cells):
            self.columns = self.columns or [_Column("")]
            return self.columns[0]
        if finding.kind in _ACROSS and event.role in ("used", "needed"):
            title = "a later iteration"
        elif "before the loop" in event.label:
            title = "before the loop"
        elif not dated and (finding.kind == "carried-state" or "one iteration" in event.label):
            title = "one iteration"
        late = title.endswith("iteration")
        fitting = [column for column in self.columns if column.first is None and (column.title == title or not late)]
        if not fitting:
            fitting = [_Column(title)]
            self.columns.insert(len(self.columns) if late else 0, fitting[0])
        return fitting[0]

    def chart(self) -> Chart:
        home = self.finding.location
        rows = [Row("⋮", line.words) if line.words else row_label(line.place, home) for line in self.lines]
        boxes = [
            replace(item.box, row=self.lines.index(item.line), column=self.columns.index(item.column))
            for item in self.items
        ]
        return Chart([column.title for column in self.columns], rows, boxes, self.links)


def _cell_box(cell: dict[str, Any], line: _Line, column: _Column) -> Box:
    word, story = _STATES[cell["state"]]
    count, nbytes, operations = cell["count"], cell["saved_bytes"], cell["operations"]
    held = f"{'' if cell['all_measured'] else 'at least '}{size(nbytes)}"
    caption = ", ".join(filter(None, [counted(count, "op"), word or (held if nbytes else "")]))
    spot = where(line.place) if line.place else line.words or "line not known"
    details = [", ".join(filter(None, [cell["name"], spot, column.title]))]
    kinds = [
        f"{kind['name']}"
        + f" x{kind['count']:,}" * (kind["count"] > 1)
        + "".join(f" {shape}" for shape in kind["shapes"])
        for kind in operations
    ]
    others = count - sum(kind["count"] for kind in operations)
    details.append(f"{counted(count, 'operation')}: " + ";  ".join([*kinds, *[f"{others:,} others"] * bool(others)]))
    if cell["released"]:
        details.append(f"saved for backward: {held} still held; this backward has just freed the rest")
    else:
        details.append(f"saved for backward: {held}" + f"; {story}" * bool(story))
    if cell["leaves"]:
        unnamed = cell["leaf_count"] - len(cell["leaves"])
        details.append(
            "leaves used: " + quoted(cell["leaves"], 4).replace("`", "") + f" ({unnamed:,} more)" * (unnamed > 0)
        )
    if cell["inferred"]:
        details.append("this iteration was not watched closely: the line is that of its like in one that was")
    title = cell["name"] or ", ".join(kind["name"] for kind in operations)
    style = "freed" if cell["state"] in ("freed", "partly freed", "spent") else "live"
    return Box(0, 0, str(title), caption, style, details)


def _covers(column: _Column, iteration: int) -> bool:
    return column.first is not None and column.first <= iteration <= (column.last or column.first)


def _same_unit(first: Place | None, second: Place) -> bool:
    return first is not None and (first.file, first.cell) == (second.file, second.cell)


def _same(first: Place | None, second: Place) -> bool:
    return first is not None and _same_unit(first, second) and first.line == second.line

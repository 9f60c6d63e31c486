"""A finding as a chart: iterations are columns, source lines are rows, and its events are laid over its graph."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from gradsan._findings import Event, Finding, Place
from gradsan._kinds.groups import OLD_GRAPH
from gradsan._report.html.parts import Box, Chart, Link, Row
from gradsan._report.terminal import where
from gradsan._words import counted, quoted, size

_MOST_EVENTS = 12  # More would not fit on a screen.
_MOST_LEAVES = 4  # This many names fit on a line of a box's details.
# Events with these roles speak of the operations at their line, so they share a box with those.
_ON_NODES = ("built", "created", "stored", "used")
# Events with these roles are a backward pass going through a graph.
_PASSES = ("freed", "retained", "crossed")
# Events with these roles are harmless in themselves, so they are not drawn as alarms.
_QUIET = ("built", "created", "stored", "used", "called", "freed", "crossed", "retained")
# This is the order of roles in the life of a graph. An arrow leads only from one stage to a later one.
_LIFE = (
    ("created", "built"),
    ("at fault", "stored"),
    ("cut", "zeroed", *_PASSES),
    ("overwritten",),
    ("used",),
    ("needed",),
)
_STAGES = {role: stage for stage, roles in enumerate(_LIFE) for role in roles}
# For each state of a group of operations, this gives the word in its box and the explanation in its details.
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
        self.cells = 0  # So many of the first items are groups of operations, and the rest are events.
        self.across = finding.kind in OLD_GRAPH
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
        events = list(dict.fromkeys(self.finding.events[:_MOST_EVENTS]))
        if not self.cells:
            events = self._without_graph(events)
        placed = [(event.role, self._add_event(event)) for event in events]
        first = dict(reversed(placed))  # the first item with each role
        if self.cells:
            if "needed" in first:
                self.links += [Link(root, first["needed"], "then") for root in self.roots]
            return
        for (role, start), (next_role, end) in pairwise(placed):
            in_order = role in _STAGES and next_role in _STAGES and _STAGES[role] < _STAGES[next_role]
            if in_order and (not self.across or self._same_column(start, end)):
                self.links.append(Link(start, end, "then"))
        source = first.get("at fault", first.get("built"))
        user = first.get("used", first.get("needed"))
        if self.across and source is not None and user is not None and not self._same_column(source, user):
            self.links.append(Link(source, user, "crossing"))

    def _without_graph(self, events: list[Event]) -> list[Event]:
        """The events to draw where they are all there is, with one for the finding's location if that has none."""
        finding = self.finding
        location = finding.location
        if location and not any(_same(location, event.place) for event in events):
            if self.across:
                earlier = [event for event in events if event.role in ("created", "built")]
            else:
                same_file = [event for event in events if _same_unit(event.place, location)]
                earlier = [event for event in same_file if event.place.line < location.line]
            at_fault = Event("at fault", location, None, finding.label or finding.name or finding.kind)
            events = [*events[: len(earlier)], at_fault, *events[len(earlier) :]]
        if not self.across and any(event.iteration is None for event in events):
            # They all go into one column, and their labels say what is known of their iterations.
            return [replace(event, iteration=None) for event in events]
        return events

    def _same_column(self, first: int, second: int) -> bool:
        return self.items[first].column is self.items[second].column

    def _add_event(self, event: Event) -> int:
        label = event.label or event.role
        index = self._cell_of(event)
        if index is not None:
            box = self.items[index].box
            box.details.insert(1, label.replace("`", ""))
            box.blamed = box.blamed or event.role != "used"
            return index
        at_fault = self.finding.location is not None and _same(self.finding.location, event.place)
        is_alarm = event.role not in _QUIET or (at_fault and event.role != "freed")
        style = "alarm" if is_alarm else "event"
        details = [where(replace(event.place, column=None)), label.replace("`", "")]
        self.items.append(_Item(self._line(event), self._column(event), Box(0, 0, "", label, style, details)))
        return len(self.items) - 1

    def _cell_of(self, event: Event) -> int | None:
        """The operations that the event speaks of. They may be in a function that its line calls."""
        if event.role not in _ON_NODES:
            return None
        fitting = [index for index in range(self.cells) if _same(self.items[index].line.place, event.place)]
        if event.role == "built":
            fitting += self.built
        for index in fitting:
            if not event.iteration or _covers(self.items[index].column, event.iteration):
                return index
        return None

    def _line(self, event: Event) -> _Line:
        """A new line goes after the last that precedes it in its file."""
        place = event.place
        for line in self.lines:
            if _same(line.place, place):
                return line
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

    def _iteration_of(self, role: str) -> int | None:
        return next((event.iteration for event in self.finding.events if event.role == role), None)

    def _column(self, event: Event) -> _Column:
        iteration = event.iteration
        needed = self._iteration_of("needed")
        if (
            self.across
            and event.role in _PASSES
            and iteration is not None
            and needed is not None
            and iteration >= needed
        ):
            iteration = None  # This pass belongs to another loop, which has a count of its own.
        if iteration is None and self.finding.kind == "carried-state" and event.role in ("built", "stored", "at fault"):
            iteration = self._iteration_of("freed")
        if iteration is None:
            return self._undated(event)
        for column in self.columns:
            if _covers(column, iteration):
                return column
        later = (index for index, column in enumerate(self.columns) if (column.first or 0) > iteration)
        column = _Column(f"iteration {iteration:,}", iteration, iteration)
        self.columns.insert(next(later, len(self.columns)), column)
        return column

    def _undated(self, event: Event) -> _Column:
        """The column for an event whose iteration is not known."""
        finding = self.finding
        dated = self.cells or any(other.iteration for other in finding.events)
        title = "earlier" if self.across else ""
        if not self.across and (len(self.columns) == 1 or not self.cells):
            self.columns = self.columns or [_Column("")]
            return self.columns[0]
        if self.across and event.role in ("used", "needed"):
            title = "a later iteration"
        elif finding.kind == "stale-graph" and event.role in ("built", "stored"):
            title = "once"
        elif self.across and not dated:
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
    """The box for the operations of one line in one iteration."""
    state, explanation = _STATES[cell["state"]]
    held = size(cell["saved_bytes"])
    if not cell["all_measured"]:
        held = f"at least {held}"
    caption = counted(cell["count"], "op")
    if state:
        caption += f", {state}"
    elif cell["saved_bytes"]:
        caption += f", {held}"

    spot = where(line.place) if line.place else (line.words or "line not known")
    details = [", ".join(filter(None, [cell["name"], spot, column.title])), _operations_text(cell)]
    if cell["released"]:
        details.append(f"saved for backward: {held} still held; this backward has just freed the rest")
    elif explanation:
        details.append(f"saved for backward: {held}; {explanation}")
    else:
        details.append(f"saved for backward: {held}")
    if cell["leaves"]:
        details.append(_leaves_text(cell))
    if cell["inferred"]:
        details.append("this iteration was not watched closely: the line comes from the same operation in one that was")

    title = cell["name"] or ", ".join(kind["name"] for kind in cell["operations"])
    style = "freed" if cell["state"] in ("freed", "partly freed", "spent") else "live"
    return Box(0, 0, str(title), caption, style, details)


def _operations_text(cell: dict[str, Any]) -> str:
    kinds = []
    for kind in cell["operations"]:
        words = [kind["name"]]
        if kind["count"] > 1:
            words.append(f"x{kind['count']:,}")
        kinds.append(" ".join(map(str, [*words, *kind["shapes"]])))
    others = cell["count"] - sum(kind["count"] for kind in cell["operations"])
    if others:
        kinds.append(f"{others:,} others")
    return f"{counted(cell['count'], 'operation')}: " + ";  ".join(kinds)


def _leaves_text(cell: dict[str, Any]) -> str:
    text = "leaves used: " + quoted(cell["leaves"], _MOST_LEAVES).replace("`", "")
    unnamed = cell["leaf_count"] - len(cell["leaves"])
    if unnamed > 0:
        text += f" ({unnamed:,} more)"
    return text


def _covers(column: _Column, iteration: int) -> bool:
    return column.first is not None and column.first <= iteration <= (column.last or column.first)


def _same_unit(first: Place | None, second: Place) -> bool:
    return first is not None and (first.file, first.cell) == (second.file, second.cell)


def _same(first: Place | None, second: Place) -> bool:
    return first is not None and _same_unit(first, second) and first.line == second.line

"""What `describe` returns, and how it is shown."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradsan import _folding
from gradsan._inspect import text
from gradsan._report.html import grid, inline
from gradsan._report.html.parts import Box, Chart, Link, Row
from gradsan._words import counted, quoted, size

# These limits keep a description short enough to take in at a glance.
_MOST_ROWS = 10
_MOST_NAMED_ROWS = 3
_MOST_LEAVES_NAMED = 5
_MOST_LEAVES_IN_ROW = 2
_MOST_KINDS = 4
_CAPTIONS = {"freed": "freed", "changed": "saved value changed", "underived": "no derivative"}
_DOT_STYLES = {
    "freed": 'style="rounded,dashed", color=gray55, fontcolor=gray45',
    "changed": "color=red3",
    "underived": "color=red3",
}


class Part(NamedTuple):
    """One node. `inputs` are positions in the list of parts, which starts at the tensor itself."""

    operation: str
    name: str | None
    shape: tuple[int, ...] | None
    saved_bytes: int
    obstacle: str | None
    inputs: tuple[int, ...]

    @property
    def caption(self) -> str:
        if self.obstacle in _CAPTIONS:
            return _CAPTIONS[self.obstacle]
        return f"saves {size(self.saved_bytes)}" if self.saved_bytes else ""


@dataclass(frozen=True, repr=False)
class Description:
    """Facts about one tensor. `can_backward` is None where PyTorch does not show enough, and `reason` says why."""

    name: str | None
    shape: tuple[int, ...] | None
    dtype: str
    requires_grad: bool
    is_leaf: bool
    fills_grad: bool
    operations: int
    saved_bytes: int
    leaves: tuple[str, ...]
    freed: bool
    can_backward: bool | None
    reason: str
    notes: tuple[str, ...]
    _parts: tuple[Part, ...] = field(compare=False)

    def to_dot(self) -> str:
        """The whole history for Graphviz. Arrows point from a value to what is computed from it."""
        nodes = []
        edges = []
        for index, part in enumerate(self._parts):
            label = [part.name or "", f"{part.operation} {text.shape_text(part.shape)}", part.caption]
            style = "shape=ellipse" if part.operation == "leaf" else _DOT_STYLES.get(part.obstacle or "", "")
            nodes.append((label, style))
            edges += [(source, index) for source in part.inputs]
        return text.dot(nodes, edges)

    def __repr__(self) -> str:
        facts = [text.paragraph(f"  {title:<10}", words) for title, words in self._facts()]
        return "\n".join([text.paragraph("", self._headline()), *facts])

    def _repr_html_(self) -> str:
        figure = grid.figure(_chart(self._parts), "the tensor's history") if self.operations else None
        return inline.card(self._headline(), self._facts(), figure)

    def _headline(self) -> str:
        subject = f"`{self.name}`" if self.name else "a tensor"
        return f"{subject}: {self.dtype} {text.shape_text(self.shape)}".rstrip()

    def _facts(self) -> list[tuple[str, str]]:
        if self.is_leaf:
            leaf = "yes: no recorded operation made it"
            if self.fills_grad:
                grad = "is filled by each backward that reaches it, which adds to what is there"
            else:
                grad = "is not filled: no gradient is computed for this tensor"
        else:
            leaf = "no: it is the result of recorded operations"
            if self.fills_grad:
                grad = "is filled, because of `.retain_grad()`"
            else:
                grad = "is not filled, as this is no leaf; call `.retain_grad()` before backward to have it"
        facts = [("leaf", leaf), (".grad", grad)]
        if self.operations:
            held = f"{size(self.saved_bytes)} saved for backward" if self.saved_bytes else "no memory held for backward"
            facts.append(("history", f"{counted(self.operations, 'operation')}, with {held}"))
        else:
            facts.append(("history", "none"))
        if self.leaves and not self.is_leaf:
            names = quoted(self.leaves, _MOST_LEAVES_NAMED)
            facts.append(("reaches", f"{counted(len(self.leaves), 'leaf', 'leaves')}: {names}"))
        verdict = {True: "works", False: "fails", None: "may work"}[self.can_backward]
        return [*facts, ("backward", f"{verdict}: {self.reason}"), *(("note", note) for note in self.notes)]


def _chart(parts: tuple[Part, ...]) -> Chart:
    """A row for each operation, the oldest first, with leaves beside their first use. Long runs share a row."""
    inner = [index for index, part in enumerate(parts) if part.operation != "leaf"]
    marked = [place for place, index in enumerate(inner) if parts[index].obstacle in _CAPTIONS][:1]
    named = [place for place, index in enumerate(inner) if parts[index].name][:_MOST_NAMED_ROWS]
    runs = _folding.runs(len(inner), [0, len(inner) - 1, *marked, *named], _MOST_ROWS)
    chart = Chart(columns=["leaves", "operations"])
    box_of: dict[int, int] = {}
    for row, run in enumerate(reversed(runs)):
        members = [inner[place] for place in reversed(run)]
        used = dict.fromkeys(source for index in members for source in parts[index].inputs)
        leaves = [source for source in used if parts[source].operation == "leaf" and source not in box_of]
        groups = [leaves] if len(leaves) > _MOST_LEAVES_IN_ROW else [[leaf] for leaf in leaves]
        for group in groups:
            first = parts[group[0]]
            caption = f"and {len(group) - 1:,} more" if len(group) > 1 else text.shape_text(first.shape)
            box_of.update(dict.fromkeys(group, len(chart.boxes)))
            chart.boxes.append(Box(row, 0, first.name or "leaf", caption, "leaf"))
        box_of.update(dict.fromkeys(members, len(chart.boxes)))
        label, box = _operations(row, [parts[index] for index in members])
        chart.rows.append(label)
        chart.boxes.append(box)
    pairs = {(box_of[source], box_of[index]) for index in inner for source in parts[index].inputs}
    chart.links = [Link(start, end) for start, end in sorted(pairs) if start != end]
    return chart


def _operations(row: int, members: list[Part]) -> tuple[Row, Box]:
    """The label and the box of a row, which stands for one operation or for a run of them."""
    if len(members) == 1:
        part = members[0]
        style = "live"
        if part.obstacle == "freed":
            style = "freed"
        elif part.obstacle in _CAPTIONS:
            style = "fault"
        label = Row("", f"{part.operation} {text.shape_text(part.shape)}")
        return label, Box(row, 1, part.name or part.operation, part.caption, style)
    freed = len([part for part in members if part.obstacle == "freed"])
    nbytes = sum(part.saved_bytes for part in members)
    caption = ""
    if freed:
        caption = f"{freed:,} freed"
    elif nbytes:
        caption = f"saves {size(nbytes)}"
    kinds = list(dict.fromkeys(part.operation for part in members))
    if len(kinds) > _MOST_KINDS:
        kinds = [*kinds[:_MOST_KINDS], "…"]
    style = "freed" if freed and not nbytes else "live"
    return Row("⋮", ", ".join(kinds)), Box(row, 1, f"{len(members):,} more", caption, style)

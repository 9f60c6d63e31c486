"""What `describe` returns, and how it is shown."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradsan import _folding
from gradsan._inspect import text
from gradsan._report.html import grid, inline
from gradsan._report.html.parts import Box, Chart, Link, Row
from gradsan._words import counted, quoted, size

_MOST_ROWS = 10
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
        return _CAPTIONS.get(self.obstacle or "") or (f"saves {size(self.saved_bytes)}" if self.saved_bytes else "")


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
        nodes = (
            (
                [part.name or "", f"{part.operation} {text.shape_text(part.shape)}", part.caption],
                "shape=ellipse" if part.operation == "leaf" else _DOT_STYLES.get(part.obstacle or "", ""),
            )
            for part in self._parts
        )
        return text.dot(nodes, ((source, index) for index, part in enumerate(self._parts) for source in part.inputs))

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
            grad = "is filled by each backward that reaches it, which adds to what is there"
            grad = grad if self.fills_grad else "is not filled: no gradient is computed for this tensor"
        else:
            leaf = "no: it is the result of recorded operations"
            grad = "is not filled, as this is no leaf; call `.retain_grad()` before backward to have it"
            grad = "is filled, because of `.retain_grad()`" if self.fills_grad else grad
        facts = [("leaf", leaf), (".grad", grad)]
        if self.operations:
            held = f"{size(self.saved_bytes)} saved for backward" if self.saved_bytes else "no memory held for backward"
            facts.append(("history", f"{counted(self.operations, 'operation')}, with {held}"))
        else:
            facts.append(("history", "none"))
        if self.leaves and not self.is_leaf:
            facts.append(("reaches", f"{counted(len(self.leaves), 'leaf', 'leaves')}: {quoted(self.leaves, 5)}"))
        verdict = {True: "works", False: "fails", None: "may work"}[self.can_backward]
        return [*facts, ("backward", f"{verdict}: {self.reason}"), *(("note", note) for note in self.notes)]


def _chart(parts: tuple[Part, ...]) -> Chart:
    """A row for each operation, the oldest first, with leaves beside their first use. Long runs share a row."""
    inner = [index for index, part in enumerate(parts) if part.operation != "leaf"]
    marked = [place for place, index in enumerate(inner) if parts[index].obstacle in _CAPTIONS][:1]
    named = [place for place, index in enumerate(inner) if parts[index].name][:3]
    chart, box_of = Chart(columns=["leaves", "operations"]), dict[int, int]()
    for row, run in enumerate(reversed(_folding.runs(len(inner), [0, len(inner) - 1, *marked, *named], _MOST_ROWS))):
        members = [inner[place] for place in reversed(run)]
        used = dict.fromkeys(source for index in members for source in parts[index].inputs)
        leaves = [source for source in used if parts[source].operation == "leaf" and source not in box_of]
        for group in [leaves] if len(leaves) > 2 else [[leaf] for leaf in leaves]:
            first = parts[group[0]]
            caption = f"and {len(group) - 1:,} more" if group[1:] else text.shape_text(first.shape)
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
    first, freed = members[0], sum(part.obstacle == "freed" for part in members)
    if len(members) == 1:
        style = "freed" if freed else "fault" if first.obstacle in _CAPTIONS else "live"
        label = Row("", f"{first.operation} {text.shape_text(first.shape)}")
        return label, Box(row, 1, first.name or first.operation, first.caption, style)
    nbytes = sum(part.saved_bytes for part in members)
    kinds = list(dict.fromkeys(part.operation for part in members))
    caption = f"{freed:,} freed" if freed else f"saves {size(nbytes)}" * bool(nbytes)
    style = "freed" if freed and not nbytes else "live"
    return Row("⋮", ", ".join(kinds[:4]) + ", …" * (len(kinds) > 4)), Box(
        row, 1, f"{len(members):,} more", caption, style
    )

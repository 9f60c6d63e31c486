"""What `trace` returns, and how it is shown."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from gradsan import _folding
from gradsan._inspect import text
from gradsan._report.html import flow, inline
from gradsan._report.html.parts import Level, Row
from gradsan._words import counted, quoted

Status = Literal["nan", "blocked", "cut", "zero", "exploding", "vanishing", "unknown", "frozen", "ok"]
_GRAVEST_FIRST = ("nan", "blocked", "cut", "zero", "exploding", "vanishing", "unknown", "frozen", "ok")
_MARKS = {
    "nan": "stops being finite here",
    "blocked": "backward fails here",
    "cut": "hands nothing on",
    "zero": "becomes zero here",
    "exploding": "grows here",
    "vanishing": "shrinks here",
    "unknown": "not followed further",
}
# These limits keep a printed trace within one screen.
_MOST_TARGETS = 12
_MOST_REASONS = 6
_MOST_STEPS = 16
_LONGEST_BAR = 20


@dataclass(frozen=True)
class Step:
    """One tensor on the way: the operation that made it, and the largest absolute value in its gradient."""

    operation: str
    name: str | None
    shape: tuple[int, ...] | None
    size: float | None


@dataclass(frozen=True, repr=False)
class Gradient:
    """What arrives at one tensor. `way` leads to it from the output, along the largest share of the gradient."""

    name: str
    status: Status
    size: float | None
    reason: str
    way: tuple[Step, ...] = ()
    _turn: int | None = field(default=None, compare=False)  # the step to mark
    _mark: str = field(default="", compare=False)  # in place of the status's usual words

    def __repr__(self) -> str:
        return "\n".join([text.paragraph("", self._headline()), *self._way_lines()])

    def _repr_html_(self) -> str:
        return inline.card(self._headline(), [], flow.figure(self._levels()) if self.way else None)

    def _headline(self) -> str:
        headline = f"`{self.name}`: {self.status}"
        if self.size is not None:
            headline += f", size {flow.number(self.size)}"
        if self.reason:
            headline += f": {self.reason}"
        return headline

    def _levels(self) -> list[Level]:
        shown = _folding.sample(len(self.way), self._turn, _MOST_STEPS)
        levels = []
        for previous, index in pairwise([-1, *shown]):
            step = self.way[index]
            mark = ""
            if index == self._turn:
                mark = self._mark or _MARKS[self.status]
            row = Row("", f"{step.operation} {text.shape_text(step.shape)}")
            levels.append(Level(row, step.name or "", step.size, skipped=index - previous - 1, mark=mark))
        return levels

    def _way_lines(self) -> list[str]:
        levels = self._levels()
        scale = flow.Scale(level.size for level in levels)
        rows = []
        for level in levels:
            if level.skipped:
                rows.append([f"... {level.skipped:,} more", "", "", "", ""])
            share = scale.share(level.size)
            bar = "#" * max(1, round(_LONGEST_BAR * share)) if share else ""
            mark = f"<- {level.mark}" if level.mark else ""
            rows.append([level.row.text, level.name, flow.number(level.size), bar, mark])
        return text.table(rows)


@dataclass(frozen=True, repr=False)
class Trace:
    """One `Gradient` for each tensor that was asked about. Index it by name or position."""

    output: str | None
    gradients: tuple[Gradient, ...]
    notes: tuple[str, ...]

    def __getitem__(self, key: str | int) -> Gradient:
        if isinstance(key, int):
            return self.gradients[key]
        for gradient in self.gradients:
            if gradient.name == key:
                return gradient
        raise KeyError(f"the trace has no tensor {key!r}; it has {quoted([each.name for each in self.gradients], 8)}")

    def __len__(self) -> int:
        return len(self.gradients)

    def to_dot(self) -> str:
        """The ways to all tensors for Graphviz. Arrows point as the gradient flows."""
        nodes: list[tuple[list[str], str]] = []
        numbers: dict[int, int] = {}  # The ways share their steps, so each step's node is found by its id.
        edges: dict[tuple[int, int], None] = {}
        for gradient in self.gradients:
            arrives = bool(gradient.way) and gradient.way[-1].name == gradient.name
            steps = gradient.way[:-1] if arrives else gradient.way
            path = []
            for step in steps:
                if id(step) not in numbers:
                    numbers[id(step)] = len(nodes)
                    label = [step.name or "", f"{step.operation} {text.shape_text(step.shape)}", flow.number(step.size)]
                    nodes.append((label, ""))
                path.append(numbers[id(step)])
            if gradient._turn is not None and gradient._turn < len(path):
                marked = path[gradient._turn]
                label, _ = nodes[marked]
                nodes[marked] = (label, "color=red3, penwidth=2")
            if arrives:
                path.append(len(nodes))
            outcome: str = gradient.status
            if gradient.size is not None:
                outcome += f", {flow.number(gradient.size)}"
            colour = "" if gradient.status in ("ok", "frozen") else ", color=red3"
            nodes.append(([gradient.name, outcome], f"shape=ellipse{colour}"))
            edges.update(dict.fromkeys(pairwise(path)))
        return text.dot(nodes, edges)

    def __repr__(self) -> str:
        lines = [text.paragraph("", self._headline()), *text.table(self._rows())]
        lines += [text.paragraph(f"{title}: ", words) for title, words in self._facts()]
        focus = self._focus()
        if focus:
            lines += ["", text.paragraph("", self._way_title(focus)), *focus._way_lines()]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        focus = self._focus()
        figure = flow.figure(focus._levels()) if focus else None
        return inline.card(
            self._headline(), self._facts(), figure, self._rows(), self._way_title(focus) if focus else ""
        )

    def _headline(self) -> str:
        tally = Counter(gradient.status for gradient in self.gradients)
        counts = ", ".join(f"{tally[status]:,} {status}" for status in _GRAVEST_FIRST if tally[status])  # type: ignore[index]
        subject = f"`{self.output}`" if self.output else "the output"
        return f"gradient of {subject} for {counted(len(self), 'tensor')}: {counts}"

    def _rows(self) -> list[list[str]]:
        """In the order given; of many, the gravest."""
        shown = {id(gradient) for gradient in sorted(self.gradients, key=_gravity)[:_MOST_TARGETS]}
        rows = [[each.name, flow.number(each.size), each.status] for each in self.gradients if id(each) in shown]
        if len(self) > len(rows):
            rows.append([f"... {len(self) - len(rows):,} more", "", ""])
        return rows

    def _facts(self) -> list[tuple[str, str]]:
        groups: dict[tuple[str, str], list[str]] = {}
        for gradient in sorted(self.gradients, key=_gravity):
            if gradient.status not in ("ok", "frozen") or (gradient.reason and len(self) == 1):
                groups.setdefault((gradient.status, gradient.reason), []).append(gradient.name)
        facts = [(status, f"{quoted(names)}: {reason}") for (status, reason), names in groups.items()]
        notes = list(self.notes)
        if len(facts) > _MOST_REASONS:
            notes.insert(0, f"index the trace by name for {counted(len(facts) - _MOST_REASONS, 'more reason')}")
        return [*facts[:_MOST_REASONS], *(("note", note) for note in notes)]

    def _focus(self) -> Gradient | None:
        """The gravest tensor that has a way, and of equally grave ones the farthest."""
        reached = [gradient for gradient in self.gradients if len(gradient.way) > 1 or gradient._turn is not None]
        return min(reached, key=lambda gradient: (_gravity(gradient), -len(gradient.way)), default=None)

    def _way_title(self, focus: Gradient) -> str:
        return f"the way to `{focus.name}`, with the largest value in each tensor's gradient:"


def _gravity(gradient: Gradient) -> int:
    return _GRAVEST_FIRST.index(gradient.status)

"""A log, list or average keeps each iteration's graph alive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, agree, event, line_of
from gradsan._findings import Event, Finding, Fix, Place
from gradsan._kinds.groups import SPENT_GRAPH
from gradsan._words import counted, quoted, size

KIND = Kind(
    "graph-leak",
    "a log, list or average keeps each iteration's graph alive",
    rank=130,
    follows_from=("graph-leak", *SPENT_GRAPH),
)


@dataclass(frozen=True)
class Evaluation:
    """A loop, or a single call, that builds the graphs and that training does not run."""

    place: Place
    call: Place  # what builds them, as the loop's own function spells it
    is_loop: bool


@dataclass(frozen=True, kw_only=True)
class Leak(Facts):
    kind = KIND

    names: Sequence[str]  # of the holders
    location: Place | None  # where the first is stored
    others: Sequence[Place] = ()
    built: Place | None = None
    unit: Literal["iteration", "entry", "term"] = "iteration"  # by which the growth was measured
    nodes: float | None = None  # that each adds, if that was measured
    nbytes: float = 0
    walked: bool  # whether backward has been through the graphs
    last_use: Place | None = None  # that call of backward
    idle: bool  # whether the loop calls no backward at all
    evaluation: Evaluation | None = None
    is_stored_in_training: bool = False  # whether training runs the line that stores, and needs its graph
    retained: Place | None = None  # the call of backward that has left the saved values in them
    has_holder: bool = True  # whether a variable leads to the tensors
    is_bounded: bool = False  # by a deque's `maxlen`

    def worded(self, words: Vocabulary) -> Finding:
        subject = quoted(self.names) or "something"
        location = self._where_to_edit()
        notes = [self.harm()]
        if not self.has_holder:
            notes.append(
                "no variable leads to these tensors: they are held by a hook, "
                "a custom Function or another cycle through their own graph"
            )
        if self.is_bounded:
            notes.append("the growth ends when the deque is full")
        return self.finding(
            f"{subject} {agree(self.names, 'keeps', 'keep')} the graph of every {self.unit} alive",
            self.names,
            location,
            label="kept with its graph" if location == self.location else "",
            events=self.events(),
            notes=notes,
            fixes=[self._fix()],
            measures=self.measures(),
        )

    def _where_to_edit(self) -> Place | None:
        return self.evaluation.call if self.evaluation and self.is_stored_in_training else self.location

    def events(self) -> list[Event | None]:
        built = self.built if self.built != self.location else None
        stores = [place for place in (self.location, *self.others) if place != self._where_to_edit()]
        return [
            event("built", built, None, "graph built"),
            *(event("stored", place, None, "kept with its graph") for place in stores),
            *self._evaluation_events(),
            event("freed", self.last_use, None, "the graph's last use"),
            event("retained", self.retained, None, "saved values retained"),
        ]

    def _evaluation_events(self) -> list[Event | None]:
        evaluation = self.evaluation
        if evaluation is None:
            return []
        events = []
        if evaluation.is_loop:
            events.append(event("loop", evaluation.place, None, "no backward in this loop"))
        is_marked = any(place and _same_line(place, evaluation.call) for place in (self.location, self.built))
        if not is_marked:
            events.append(event("called", evaluation.call, None, "run with gradients on"))
        return events

    def harm(self) -> str:
        if self.nodes is None and self.walked:
            return "backward frees the saved values, but the nodes stay for as long as a tensor refers to them"
        if self.nodes is None:
            return f"each {self.unit} adds all the activations of its forward pass"
        harm = f"each {self.unit} adds {counted(round(self.nodes), 'node')} and {size(self.nbytes)} of tensors"
        if self.retained is not None:
            line = line_of(self.retained, self.location)
            harm += f"; retain_graph=True in {line} keeps backward from freeing the saved values"
        elif self.walked and not self.idle:
            harm += "; backward frees the saved values, but the nodes stay, at some hundred bytes each"
        return harm

    def measures(self) -> dict[str, float]:
        if self.nodes is None:
            return {}
        return {"nodes_per_iteration": self.nodes, "bytes_per_iteration": self.nbytes}

    def _fix(self) -> Fix:
        if not self.has_holder:
            action = (
                "to let the graph go, keep only `.detach()` of the tensor in hooks and on `ctx`, "
                "or use `ctx.save_for_backward`"
            )
            return Fix("detach", "Python cannot collect a cycle that runs through a graph", action)
        if self.walked and not self.idle:
            why = "only the value is used here: backward has already been through these graphs"
        else:
            why = "no backward has walked these graphs, so they keep every value that they saved"
        if self.idle:
            action = f"to build no graph at all, run {self._evaluating_code()} under `with torch.no_grad():`"
            return Fix("detach", why, action)
        return Fix("detach", why, "to keep the value alone, store `.detach()` of it, or `.item()` of a single number")

    def _evaluating_code(self) -> str:
        if self.evaluation is None:
            return "the forward pass that computes it"
        line = line_of(self.evaluation.place, self._where_to_edit())
        return f"the loop in {line}" if self.evaluation.is_loop else line


def _same_line(first: Place, second: Place) -> bool:
    return (first.file, first.cell, first.line) == (second.file, second.cell, second.line)

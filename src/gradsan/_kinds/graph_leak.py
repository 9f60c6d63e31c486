"""A log, list or average keeps each iteration's graph alive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, agree, event
from gradsan._findings import Event, Finding, Fix, Place
from gradsan._kinds.groups import SPENT_GRAPH
from gradsan._words import counted, quoted, size

KIND = Kind(
    "graph-leak",
    "a log, list or average keeps each iteration's graph alive",
    rank=130,
    follows_from=("graph-leak", *SPENT_GRAPH),
)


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
    has_holder: bool = True  # whether a variable leads to the tensors
    is_bounded: bool = False  # by a deque's `maxlen`

    def worded(self, words: Vocabulary) -> Finding:
        subject = quoted(self.names) or "something"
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
            self.location,
            label="kept with its graph",
            events=self.events(),
            notes=notes,
            fixes=[self._fix()],
            measures=self.measures(),
        )

    def events(self) -> list[Event | None]:
        built = self.built if self.built != self.location else None
        stored = [
            event("stored", place, None, "kept with its graph") for place in self.others if place != self.location
        ]
        return [
            event("built", built, None, "graph built"),
            *stored,
            event("freed", self.last_use, None, "the graph's last use"),
        ]

    def harm(self) -> str:
        if self.nodes is None and self.walked:
            return "backward frees the saved values, but the nodes stay for as long as a tensor refers to them"
        if self.nodes is None:
            return f"each {self.unit} adds all the activations of its forward pass"
        harm = f"each {self.unit} adds {counted(round(self.nodes), 'node')} and {size(self.nbytes)} of tensors"
        if self.walked and not self.idle:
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
            return Fix("detach", why, "to build no graph at all, compute this under `with torch.no_grad():`")
        return Fix("detach", why, "to keep the value alone, store `.detach()` or `.item()` of it")

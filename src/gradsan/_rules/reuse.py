"""The story of a graph that outlived its iteration, which three kinds share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradsan._findings import Event, Finding, Fix, Place
from gradsan._source.naming import events, in_iteration
from gradsan._words import quoted

Symptom = Literal["freed", "overwritten", "silent"]


@dataclass(frozen=True)
class Reuse:
    symptom: Symptom
    names: list[str]
    location: Place | None
    built: Place | None
    built_in: int | None
    crossed: Place | None  # the earlier pass
    crossed_in: int | None
    retained: bool  # whether that pass kept the graph
    changed: Place | None  # what has since changed a value that the graph saved or was made from
    changed_in: int | None
    outdated: list[str]  # the leaves that it changed
    used: Place | None
    needed: Place | None
    needed_in: int
    starved: list[str]  # what detaching would leave without a gradient
    starves_all: bool
    for_derivative: bool  # whether the starved are differentiated for, not trained
    is_term: bool  # whether detaching would leave a term of the loss that trains nothing
    is_target: bool  # whether the tensor itself is differentiated for
    cached: bool
    in_list: bool
    nested: bool  # whether the name is that of a container of tensors
    recurrent: bool  # whether it is the state of a recurrent layer
    in_constructor: bool
    statement: Place | None  # the line, in the function that holds the loop, that led to the building
    loop_line: int | None  # of the inner loop, where the building already sits in an outer one
    others: list[Place]  # where each of the tensors is stored
    crossed_itself: bool  # whether the earlier pass ran this very tensor's node, not just ones behind it
    remarks: list[str]

    @property
    def subject(self) -> str:
        return quoted(self.names) if self.names else "a tensor"

    @property
    def first(self) -> str:
        return self.names[0] if self.names else "tensor"

    def agree(self, singular: str, plural: str) -> str:
        return plural if len(self.names) > 1 else singular

    def finding(self, kind: str, message: str, built_label: str, notes: list[str], fixes: list[Fix]) -> Finding:
        return Finding(
            kind=kind,
            severity="warning" if self.symptom == "silent" else "error",
            message=message,
            name=self.names[0] if self.names else None,
            location=self.location or self.needed,
            label="stored here with its graph" if self.location not in (None, self.built) else "",
            names=tuple(self.names),
            events=self._events(built_label),
            notes=(*self._symptom_notes(), *notes, *self.remarks),
            fix=fixes[0],
            alternatives=tuple(fixes[1:]),
        )

    def _events(self, built_label: str) -> tuple[Event, ...]:
        crossed = ("retained", "kept by retain_graph=True") if self.retained else ("freed", "freed")
        if self.symptom == "silent" and not self.retained:
            crossed = ("crossed", "first backpropagated")
        if not self.crossed_itself:
            crossed = crossed[0], f"its graph {crossed[1]}"
        marked = {place.line for place in (self.location, self.built, self.needed) if place}
        used = self.used if self.used and self.used.line not in marked else None
        return events(
            ("built", self.built, self.built_in, built_label),
            *(("stored", place, None, "likewise") for place in self.others if place.line not in marked),
            (crossed[0], self.crossed, self.crossed_in, crossed[1] + in_iteration(self.crossed_in)),
            ("overwritten", self.changed, self.changed_in, "its inputs changed" + in_iteration(self.changed_in)),
            ("used", used, self.needed_in, "used" + in_iteration(self.needed_in)),
            ("needed", self.needed, self.needed_in, "needed again" + in_iteration(self.needed_in)),
        )

    def _symptom_notes(self) -> list[str]:
        if self.symptom == "freed":
            return ["backward releases the values that a graph saved, so the graph serves once"]
        if self.symptom == "overwritten":
            blame = "retain_graph=True only changes the error: " if self.retained else ""
            return [f"{blame}the old graph needs values that have been changed since it was built"]
        if self.retained:
            return ["retain_graph=True hides the error that PyTorch would raise, and leaves its cause"]
        return ["nothing raises, because these operations save no values for backward to release"]

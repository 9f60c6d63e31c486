"""The life of a graph that outlived its iteration, which three kinds share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradsan._engine.diagnosis import Facts
from gradsan._engine.vocabulary import Vocabulary, When, agree, event, line_of
from gradsan._findings import Event, Finding, Fix, Place
from gradsan._words import listed, quoted

# How the old graph shows: backward finds it freed, or finds a saved value changed, or runs through it.
# An "outdated" graph was made from weights that have been updated since, and it is not known whether backward raises.
Symptom = Literal["freed", "overwritten", "silent", "outdated"]
SERVES_ONCE = "backward releases the values that a graph saved, so the graph serves once"
_FOR_CONTAINERS = " (`gradsan.detach` takes whole tuples, lists and dicts)"
# Advice lists no more line numbers than this.
_MOST_LINES = 6


def building_lines(statement: Place | None, lines: Sequence[int], location: Place | None) -> str:
    """`lines 4 and 5`, which stand in the file of `statement`; that alone if it is the only one."""
    line = line_of(statement, location)
    if statement is None or len(lines) < 2:
        return line
    in_file = line.removeprefix(f"line {statement.line}")
    if len(lines) > _MOST_LINES:
        return f"what builds the graph in lines {lines[0]} to {lines[-1]}{in_file}"
    return f"lines {listed([str(number) for number in lines], _MOST_LINES)}{in_file}"


def built_before_update(graph: str, updated: Sequence[str]) -> str:
    """Such a graph either raises or gives the gradient of the old weights, whichever operations it has."""
    weights = quoted(updated, 2)
    return f"retain_graph=True is no repair: {graph} was built before {weights} {agree(updated, 'was', 'were')} updated"


@dataclass(frozen=True)
class Rerun:
    """A notebook's cell has been run again, and has met a graph from before this run."""

    cell: int | None
    has_loop: bool  # whether backward is called in a loop of the cell's own
    builders: Sequence[int] = ()  # the cells that built the graph
    builders_make_weights: bool = False  # if so, running them again would lose the training


@dataclass(frozen=True, kw_only=True)
class OldGraph(Facts):
    symptom: Symptom
    names: Sequence[str]  # of the tensors through which backward enters it
    location: Place | None  # where the first of them is stored
    others: Sequence[Place] = ()  # and where each is
    nested: bool = False  # whether a name is that of a container of tensors
    in_list: bool = False  # whether it is added to a collection
    # One of them as an attribute of `self`, and as code outside that object reaches it.
    inner_name: str | None = None
    outer_name: str | None = None
    in_library: bool = False
    kept_in: str | None = None  # the container that holds it between iterations, where its name does not say
    built: Place | None = None
    built_in: When = None
    crossed: Place | None = None  # the earlier pass
    crossed_in: When = None
    crossed_itself: bool = True  # whether that ran this very tensor's node, and not just those behind it
    retained: bool = False  # whether it kept the graph
    by_create_graph: bool = False  # and did so for the sake of a derivative
    has_saved: bool = False  # whether the graph is known to have values for a pass to free
    changed: Place | None = None  # what has since changed a value that the graph saved or was made from
    changed_in: When = None
    outdated: Sequence[str] = ()  # the leaves behind it that have been updated since
    used: Place | None = None
    needed: Place | None
    needed_in: When = None
    # What detaching would leave without a gradient that is of use; None where that is not known.
    starved: Sequence[str] | None = None
    starves: bool = False  # whether there is any such leaf, with a name or without
    starves_all: bool = False
    is_term: bool = False  # whether detaching would leave a term of the loss that trains nothing
    rerun: Rerun | None = None

    @property
    def subject(self) -> str:
        return quoted(self.names) or "a tensor"

    @property
    def lost(self) -> str:
        return quoted(self.starved or ()) or "the tensors behind it"

    @property
    def pronoun(self) -> str:
        return agree(self.names, "it", "them")

    @property
    def how_to_detach(self) -> str:
        """To be added to advice that says "detach", since a container has no such method."""
        return _FOR_CONTAINERS if self.nested else ""

    @property
    def retaining(self) -> str:
        return "create_graph=True" if self.by_create_graph else "retain_graph=True"

    @property
    def repeating_cell(self) -> Rerun | None:
        """Set where what repeats is a cell's run, and not a loop."""
        return self.rerun if self.rerun and not self.rerun.has_loop else None

    def vocabulary(self, words: Vocabulary) -> Vocabulary:
        return words.for_cell() if self.repeating_cell else words

    def story(
        self,
        words: Vocabulary,
        message: str,
        origin: Sequence[Event | None],
        notes: Sequence[str],
        fixes: Sequence[Fix],
    ) -> Finding:
        is_stored_elsewhere = self.location not in (None, self.built)
        return self.finding(
            message,
            self.names,
            self.location or self.needed,
            label="stored here with its graph" if is_stored_elsewhere else "",
            events=[*origin, *self._later_events(words)],
            notes=[*notes, *self._where_to_find_it()],
            fixes=fixes,
        )

    def symptom_note(self) -> str:
        if self.symptom == "freed":
            return SERVES_ONCE
        if self.symptom == "overwritten":
            note = "the old graph needs values that have been changed since it was built"
            return f"{self.retaining} only changes the error: {note}" if self.retained else note
        if self.symptom == "outdated":
            return "no error need be raised: the value stays as it was before the weights were updated"
        if self.retained and self.has_saved:
            return f"{self.retaining} hides the error that PyTorch would raise, and leaves its cause"
        return "nothing raises, because these operations save no values for backward to release"

    def _later_events(self, words: Vocabulary) -> list[Event | None]:
        marked = {place.line for place in (self.location, self.built, self.needed) if place}
        events = [event("stored", place, None, "likewise") for place in self.others if place.line not in marked]
        events.append(self._crossing(words))
        events.append(words.dated("overwritten", self.changed, self.changed_in, "its inputs changed"))
        used = self.used if self.used and self.used.line not in marked else None
        for role, place, label in (("used", used, "used"), ("needed", self.needed, "needed again")):
            if self.repeating_cell:
                events.append(event(role, place, self.needed_in, f"{label} by this run"))
            else:
                events.append(words.dated(role, place, self.needed_in, label))
        return events

    def _crossing(self, words: Vocabulary) -> Event | None:
        if self.retained:
            role, label, preposition = "retained", f"kept by {self.retaining}", "in"
        elif self.symptom == "silent":
            role, label, preposition = "crossed", "first backpropagated", "by"
        else:
            role, label, preposition = "freed", "freed", "by"
        if self.rerun:  # each run of a cell counts its iterations from 1
            return event(role, self.crossed, self.crossed_in, f"{label} {preposition} an earlier run of this cell")
        if not self.crossed_itself:
            label = f"its graph {label}"
        return words.dated(role, self.crossed, self.crossed_in, label)

    def _where_to_find_it(self) -> list[str]:
        if self.kept_in is not None:
            return [f"between iterations it is kept in `{self.kept_in}`"]
        if self.outer_name is None:
            return []
        if self.in_library:
            return [f"the cause is in an installed library; your own code can reach the tensor as `{self.outer_name}`"]
        return [f"from outside, `{self.inner_name}` is `{self.outer_name}`"]

"""The parts that all findings about a freed or outdated graph share: their events, notes and severity."""

from __future__ import annotations

from dataclasses import replace

from gradsan._findings import Event, Finding, Fix, Place
from gradsan._static.graph import Binding
from gradsan._static.record import Fault
from gradsan._static.rules import wording
from gradsan._static.rules.old_graph import OldGraph

LOOP_REPEATS = "the loop runs more than once"
_SYMPTOM_NOTES = {
    "freed": "backward releases the values that a graph saved, so the graph serves once",
    "changed": "the graph is retained, but an update has since changed the weights that it saved",
    "outdated": "no error need be raised: the value just stays as it was before the weights were updated",
}
# A report should fit one screen, so it marks no more than this many of the places that keep the graph.
_MOST_PLACES = 4


def events_of(fault: Fault, old: OldGraph, shown: Binding | None = None) -> tuple[Event, ...]:
    """The life of the old graph, for a finding that points to the binding `shown`, or else to its first one."""
    needed, earlier, write = fault.needed, fault.earlier, fault.write
    location = wording.place(shown) if shown else old.location
    events = [Event("built", _where_built(old, location), None, "graph built")]
    events += [Event("stored", other, None, "also kept with its graph") for other in old.places[1:_MOST_PLACES]]
    if fault.symptom == "freed" and earlier:
        events.append(wording.pass_event("freed", "freed", earlier, needed))
    elif write:
        iteration, words = wording.when(write, needed)
        events.append(Event("overwritten", wording.apart(write, needed), iteration, f"its weights updated{words}"))
    cause = earlier if fault.symptom == "freed" else write
    events.append(wording.pass_event("needed", "needed again", needed, cause or needed))
    return tuple(events)


def _where_built(old: OldGraph, location: Place) -> Place:
    """If the graph is built on the line of the finding's location, one mark serves for both."""
    built = wording.place(old.node)
    if old.bindings and old.bindings[0].frame is not old.node.frame:
        built = wording.seen_from(old.node, old.bindings[0])
    same_line = (built.file, built.cell, built.line) == (location.file, location.cell, location.line)
    return location if same_line else built


def base_finding(kind: str, message: str, label: str, fault: Fault, old: OldGraph, claim: str) -> Finding:
    """The finding without its repair. `claim` is what it assumes."""
    moments = [moment for moment in (fault.earlier, fault.write, fault.needed) if moment]
    certain = wording.is_certain(nodes=old.nodes, moments=moments) and fault.condition is None
    raises = fault.symptom != "outdated"
    if fault.condition is not None:
        setting = wording.subject(wording.text(fault.condition), "a setting")
        claim += f", and that {setting} comes out the way that leads here"
    events = events_of(fault, old)
    if events[0].place == old.location:
        events = (replace(events[0], label=label), *events[1:])
    return Finding(
        kind,
        "error" if certain and raises else "warning",
        message,
        old.name,
        old.location,
        label,
        old.names,
        events,
        (_SYMPTOM_NOTES[fault.symptom], wording.assumption(claim, nodes=old.nodes, moments=moments)),
    )


def with_fix(finding: Finding, fix: Fix, *alternatives: Fix, note: str = "") -> Finding:
    """Add the repairs, and a note that goes before the assumption."""
    notes = list(finding.notes)
    if note:
        notes.insert(1, note)
    return replace(finding, fix=fix, alternatives=alternatives, notes=tuple(notes))

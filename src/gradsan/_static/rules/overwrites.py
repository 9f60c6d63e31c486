"""A value that backward needs has been changed in place: by an operation, or by an update."""

from __future__ import annotations

import ast

from gradsan._engine.diagnosis import Diagnosis
from gradsan._kinds.inferences import Premise
from gradsan._kinds.inplace_overwrite import Overwrite
from gradsan._kinds.stepped_weights import SteppedWeights
from gradsan._source.stores import Store
from gradsan._static.graph import BackwardCall, InPlaceWrite, Weight, reachable_weights
from gradsan._static.record import ExecutionRecord, Fault
from gradsan._static.rules import assumptions, naming, places, subjects
from gradsan._static.syntax import first_argument


def overwritten(fault: Fault) -> Diagnosis:
    write, needed = fault.write, fault.needed
    assert write
    name = _written_name(write)
    facts = Overwrite(
        name=name,
        shape=None,
        saved=places.place(fault.node),
        written=places.place(write),
        needed=places.apart(needed, write),
        needed_in=places.when(needed, write),
        store=_assignment(write) if name else None,
        by_option=_is_by_layer(write) or any(word.arg == "inplace" for word in getattr(write.at, "keywords", ())),
        may_lack_other_form=True,
    )
    assumed = assumptions.assumed(Premise.SAVED_ITSELF, moments=(write, needed))
    return Diagnosis(facts, subjects.of_fault(fault), assumptions.severity(assumed), assumed)


def _is_by_layer(write: InPlaceWrite) -> bool:
    """The target of a write by a layer, such as `ReLU(inplace=True)`, is the call that made the layer."""
    return isinstance(write.target, ast.Call)


def _written_name(write: InPlaceWrite) -> str | None:
    target = write.target
    while isinstance(target, ast.Subscript):
        target = target.value
    if _is_by_layer(write) and isinstance(write.at, ast.Call):
        target = first_argument(write.at)
    return naming.text(target) if isinstance(target, ast.Name | ast.Attribute) else None


def _assignment(write: InPlaceWrite) -> Store | None:
    """The statement, if the write is an augmented assignment."""
    if isinstance(write.at, ast.AugAssign):
        return Store(write.at, write.at.target, write.at.value)
    return None


def stepped(record: ExecutionRecord, fault: Fault) -> Diagnosis:
    write, needed = fault.write, fault.needed
    assert write
    saved = [storage for node in fault.affected for storage in node.saved]
    changed = [storage.weight for storage in saved if storage.weight and write in storage.writes]
    stepped_too = [
        weight for optimizer in record.optimizers if write in optimizer.steps for weight in optimizer.weights
    ]
    location = places.apart(write, needed)
    built = places.seen_from(fault.node, needed)
    roots_before = [root for root in needed.roots if root.time < write.time]
    losses_before = [places.seen_from(root, needed) for root in roots_before]
    if roots_before and not places.on_same_line(location, places.seen_from(write, fault.node)):
        # The update lies inside a later call, so the caller's line could not be moved behind it.
        built = places.seen_from(fault.node, roots_before[0])
        losses_before = [places.seen_from(root, fault.node) for root in roots_before]
    facts = SteppedWeights(
        weights=naming.weight_names(record, changed, among=stepped_too),
        optimizer=None,
        loss=_loss_name(needed, write),
        built=built,
        step=location,
        last_step=location,
        needed=places.apart(needed, write),
        needed_in=places.when(needed, write),
        raises=None,
        trains_them=_pass_trains(record, needed, changed),
        loss_is_built=any(not places.on_same_line(loss, built) for loss in losses_before),
    )
    assumed = assumptions.assumed(Premise.UPDATE_CHANGES_THEM, nodes=[fault.node], moments=(write, needed))
    return Diagnosis(facts, subjects.of_fault(fault), assumptions.severity(assumed), assumed)


def _pass_trains(record: ExecutionRecord, backward: BackwardCall, weights: list[Weight]) -> bool:
    """Whether the pass is there for these weights: the next update changes them, or it reaches no others."""
    next_update = next((update for update in record.updates if update.time > backward.time), None)
    if next_update and any(next_update in weight.storage.writes for weight in weights):
        return True
    return set(reachable_weights(backward.roots)).issubset(weights)


def _loss_name(needed: BackwardCall, write: InPlaceWrite) -> str | None:
    names = naming.distinct(map(naming.name_of, needed.roots))
    if names:
        return names[0]
    return naming.text(needed.subject) if needed.frame is write.frame else None

"""A value that backward needs has been changed in place: by an operation, or by an update."""

from __future__ import annotations

import ast

from gradsan._findings import Event, Finding, Fix
from gradsan._static.graph import BackwardCall, InPlaceWrite, Weight, reachable_weights
from gradsan._static.record import ExecutionRecord, Fault
from gradsan._static.rules import wording
from gradsan._static.syntax import first_argument
from gradsan._words import quoted


def overwritten(fault: Fault) -> Finding:
    write = fault.write
    assert write
    moments = (write, fault.needed)
    name = _written_name(write)
    location = wording.place(write)
    saved = wording.place(fault.node)
    claim = "the saved value is the tensor itself, and not a copy made by a cast"
    action = _out_of_place(write, name, wording.line(saved, location))
    return Finding(
        "inplace-overwrite",
        "error" if wording.is_certain(moments=moments) else "warning",
        f"{wording.subject(name)} is changed in place, but backward still needs its earlier value",
        name,
        location,
        "changed in place",
        (name,) if name else (),
        (
            Event("built", saved, None, "saved for backward"),
            Event("overwritten", location, None, "changed in place"),
            wording.pass_event("needed", "needed", fault.needed, write),
        ),
        (
            "an operation saves a tensor itself, not a copy, and backward refuses one that has changed",
            wording.assumption(claim, moments=moments),
        ),
        Fix("out-of-place", "the forward values stay the same, at the cost of one more tensor", action),
    )


def _is_by_layer(write: InPlaceWrite) -> bool:
    """The target of a write by a layer, such as `ReLU(inplace=True)`, is the call that made the layer."""
    return isinstance(write.target, ast.Call)


def _written_name(write: InPlaceWrite) -> str | None:
    target = write.target
    while isinstance(target, ast.Subscript):
        target = target.value
    if _is_by_layer(write) and isinstance(write.at, ast.Call):
        target = first_argument(write.at)
    return wording.text(target) if isinstance(target, ast.Name | ast.Attribute) else None


def _out_of_place(write: InPlaceWrite, name: str | None, saving_line: str) -> str:
    """How to do without the write."""
    if _is_by_layer(write) or any(word.arg == "inplace" for word in getattr(write.at, "keywords", ())):
        return "to leave the saved value as it is, drop `inplace=True` from the operation that is applied here"
    if isinstance(write.at, ast.AugAssign) and not isinstance(write.target, ast.Subscript):
        spelled = wording.text(ast.BinOp(write.at.target, write.at.op, write.at.value))
        form = f"`{name} = {spelled}`" if name and spelled else "it as a plain assignment"
        return f"to make a new tensor and leave the saved one as it is, write {form}"
    return f"to leave the saved value as it is, give {saving_line} a `.clone()` of it, or write to a copy"


def stepped(record: ExecutionRecord, fault: Fault) -> Finding:
    write, needed = fault.write, fault.needed
    assert write
    saved = [storage for node in fault.affected for storage in node.saved]
    changed = [storage.weight for storage in saved if storage.weight and write in storage.writes]
    stepped_too = [
        weight for optimizer in record.optimizers if write in optimizer.steps for weight in optimizer.weights
    ]
    certain = wording.is_certain(nodes=[fault.node], moments=(write, needed))

    names = wording.weight_names(record, changed, among=stepped_too)
    weights = f"the weights of {quoted(names)}" if names else "weights"
    loss = _loss_text(needed, write)
    location = wording.apart(write, needed)
    built = wording.seen_from(fault.node, needed)
    built_line = wording.line(built, location)
    recompute = Fix(
        "recompute",
        "the order of the updates stays as it is, and the loss sees the new weights",
        f"to use the updated weights, run the forward pass on {built_line}, and compute {loss}, after this update",
    )
    reorder = Fix(
        "reorder",
        "both gradients are then taken at the weights that the forward pass used",
        f"to use the weights as they were, move this update after the backward of {loss}",
    )
    fix, alternative = (reorder, recompute) if _pass_trains(record, needed, changed) else (recompute, reorder)
    return Finding(
        "stepped-weights",
        "error" if certain else "warning",
        f"{weights} are updated while the backward of {loss} still needs them",
        names[0] if names else None,
        location,
        "updated in place",
        tuple(names),
        (
            Event("built", built, None, "graph built with the old weights"),
            Event("overwritten", location, None, "updated in place"),
            wording.pass_event("needed", "old weights needed", needed, write),
        ),
        (
            "backward then raises an error or, after a fused optimizer's step, silently gives a wrong gradient",
            wording.assumption("the update changes these weights", nodes=[fault.node], moments=(write, needed)),
        ),
        fix,
        (alternative,),
    )


def _pass_trains(record: ExecutionRecord, backward: BackwardCall, weights: list[Weight]) -> bool:
    """Whether the pass is there for these weights: the next update changes them, or it reaches no others."""
    next_update = next((update for update in record.updates if update.time > backward.time), None)
    if next_update and any(next_update in weight.storage.writes for weight in weights):
        return True
    return set(reachable_weights(backward.roots)).issubset(weights)


def _loss_text(needed: BackwardCall, write: InPlaceWrite) -> str:
    names = wording.distinct(map(wording.name_of, needed.roots))
    if names:
        return wording.subject(names[0])
    written = wording.text(needed.subject) if needed.frame is write.frame else None
    return wording.subject(written, "a pending loss")

"""A value that backward needs has been changed in place: by an operation, or by an update."""

from __future__ import annotations

import ast

from gradsan._findings import Event, Finding, Fix
from gradsan._static.graph import weights_behind
from gradsan._static.rules import wording as say
from gradsan._static.tape import Fault, Tape
from gradsan._words import quoted


def overwritten(fault: Fault) -> Finding:
    write, node = fault.write, fault.node
    assert write
    target, by_layer = write.target, isinstance(write.target, ast.Call)
    while isinstance(target, ast.Subscript):
        target = target.value
    if by_layer and isinstance(write.at, ast.Call):
        target = write.at.args[0] if write.at.args else None
    name = say.text(target) if isinstance(target, ast.Name | ast.Attribute) else None
    location, saved = say.place(write), say.place(node)
    who = say.subject(name)
    assumes, certain = say.assumption(
        "the saved value is the tensor itself, and not a copy made by a cast", moments=(write, fault.needed)
    )
    if by_layer or "inplace" in [word.arg for word in getattr(write.at, "keywords", ())]:
        action = "to leave the saved value as it is, drop `inplace=True` from the operation that is applied here"
    elif isinstance(write.at, ast.AugAssign) and not isinstance(write.target, ast.Subscript):
        spelled = say.text(ast.BinOp(write.at.target, write.at.op, write.at.value))
        form = f"`{name} = {spelled}`" if name and spelled else "it as a plain assignment"
        action = f"to make a new tensor and leave the saved one as it is, write {form}"
    else:
        user = say.line(saved, location)
        action = f"to leave the saved value as it is, give {user} a `.clone()` of it, or write to a copy"
    return Finding(
        "inplace-overwrite",
        "error" if certain else "warning",
        f"{who} is changed in place, but backward still needs its earlier value",
        name,
        location,
        "changed in place",
        (name,) if name else (),
        (
            Event("built", saved, None, "saved for backward"),
            Event("overwritten", location, None, "changed in place"),
            say.pass_event("needed", "needed", fault.needed, write),
        ),
        ("an operation saves a tensor itself, not a copy, and backward refuses one that has changed", assumes),
        Fix("out-of-place", "the forward values stay the same, at the cost of one more tensor", action),
    )


def stepped(tape: Tape, fault: Fault) -> Finding:
    write, needed = fault.write, fault.needed
    assert write and fault.storage and fault.storage.weight
    weights = [s.weight for node in fault.spoiled for s in node.saved if s.weight and write in s.writes]
    stepping = [w for made in tape.optimizers if write in made.steps for w in made.weights]
    names = say.weight_names(tape, weights, stepping)
    location, waiting = say.apart(write, needed), say.seen_from(fault.node, needed)
    loss = say.subject(say.text(needed.subject) if needed.frame is write.frame else None, "a pending loss")
    if root := next(filter(None, map(say.name_of, needed.roots)), None):
        loss = f"`{root}`"
    assumes, certain = say.assumption("the update changes these weights", nodes=[fault.node], moments=(write, needed))
    used = say.line(waiting, location)
    recompute = Fix(
        "recompute",
        "the order of the updates stays as it is, and the loss sees the new weights",
        f"to use the updated weights, run the forward pass on {used}, and compute {loss}, after this update",
    )
    reorder = Fix(
        "reorder",
        "both gradients are then taken at the weights that the forward pass used",
        f"to use the weights as they were, move this update after the backward of {loss}",
    )
    later = [update for update in tape.updates if update.time > needed.time][:1]
    same = any(update in weight.storage.writes for weight in weights for update in later)
    others = set(weights_behind(needed.roots)) - set(weights)
    first, second = (reorder, recompute) if same or not others else (recompute, reorder)
    return Finding(
        "stepped-weights",
        "error" if certain else "warning",
        f"the weights of {quoted(names)} are updated while the backward of {loss} still needs them"
        if names
        else f"weights are updated while the backward of {loss} still needs them",
        names[0] if names else None,
        location,
        "updated in place",
        tuple(names),
        (
            Event("built", waiting, None, "graph built with the old weights"),
            Event("overwritten", location, None, "updated in place"),
            say.pass_event("needed", "old weights needed", needed, write),
        ),
        ("backward then raises an error or, after a fused optimizer's step, silently gives a wrong gradient", assumes),
        first,
        (second,),
    )

"""Tensors that are taken for leaves and are not, and copies of weights that are not copies."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._findings import Event, Finding, Fix
from gradsan._static.flow.values import contents
from gradsan._static.graph import Binding, Node, behind
from gradsan._static.moments import Moment
from gradsan._static.rules import wording as say
from gradsan._static.tape import Alias, NonLeaf, Tape


def rebinding(tape: Tape, binding: Binding) -> Binding | None:
    """The first time that this statement gave an optimised leaf's name to something computed from that leaf."""
    for other in tape.bindings:
        leaf = other.replaced if other.target is binding.target else None
        if leaf and (leaf.wanted or leaf.optimizers) and leaf.node in behind(other.nodes, cuts=True):
            return other
    return None


def rebound(binding: Binding, events: tuple[Event, ...], symptom: Moment) -> Finding:
    name, leaf = say.binding_name(binding), binding.replaced
    assert leaf
    who = say.subject(name)
    fact = "the optimizer goes on updating the old tensor" if leaf.optimizers else "only a leaf gets a `.grad`"
    in_place = "subtract in place and then clear the gradient" if not leaf.optimizers else "use the in-place operation"
    fresh = Fix(
        "make-leaf",
        "choose this if another name still needs the old values",
        "to start from a new leaf each time, call `.detach().requires_grad_()` on the result",
    )
    return Finding(
        "rebound-leaf",
        "error",
        f"{who} is replaced by the result of its own update, and is then no longer the tensor being optimised",
        name,
        say.place(binding),
        "the name now refers to a computed tensor",
        (name,) if name else (),
        (Event("created", say.place(leaf.node), None, "made as a leaf"), *(e for e in events if e.role != "built")),
        (
            f"an assignment makes a new tensor, and {fact}",
            say.assumption("the loop runs more than once", moments=[symptom])[0],
        ),
        Fix(
            "update-in-place",
            "the leaf stays the same tensor",
            f"to change {who} itself, {in_place}, under `torch.no_grad()`",
        ),
        () if leaf.optimizers else (fresh,),
    )


def rebound_behind(tape: Tape, node: Node, symptom: Moment, label: str) -> Finding | None:
    """The finding, if the node took the name of a leaf in an iteration before the symptom's."""
    for binding in node.bindings:
        if binding.time < symptom.time and binding.turns != symptom.turns and (first := rebinding(tape, binding)):
            return rebound(first, (Event("needed", say.place(symptom), None, label),), symptom)
    return None


def non_leaves(tape: Tape) -> Iterator[Finding]:
    seen = set()
    for use in tape.non_leaves:
        if use.node.at not in seen:
            seen.add(use.node.at)
            yield rebound_behind(tape, use.node, use.moment, "this is None from then on") or _non_leaf(tape, use)


def _non_leaf(tape: Tape, use: NonLeaf) -> Finding:
    node, used = use.node, say.place(use.moment)
    name = say.text(use.expression) if use.use != "optimizer" else None
    name = say.name_of(node) or name
    who = say.subject(name)
    location = say.place(node.bindings[0] if node.bindings else node)
    is_cast = node.op == "cast"
    made = "the result of a cast" if is_cast else "a computed tensor"
    message, label = {
        "grad": (f"`.grad` is read from {who}, which is {made} and never gets one", "this is None"),
        "optimizer": (f"the optimizer is given {who}, which is {made} and not a leaf", "raises an error"),
        "parameter": (f"{who} is {made} of a parameter, so the module does not register or train it", ""),
    }[use.use]
    last = "give the device and type when the tensor is made" if is_cast else "call `.detach().requires_grad_()` last"
    if use.use == "parameter":
        last = "cast the tensor first, and wrap it in `nn.Parameter` last"
    fix = Fix(
        "make-leaf",
        "backward fills `.grad` only for leaves, and only they can be optimised",
        f"to make {who} a leaf, {last}",
    )
    in_forward = bool(node.turns) or any(source.op in ("layer", "unseen") for source in behind([node]))
    if use.use == "grad" and in_forward and not is_cast:
        action = f"to keep the gradient of {who}, call `.retain_grad()` on it before the backward"
        fix = Fix("retain-grad", "backward computes this gradient, and then discards it", action)
    claim = "the cast changes the device or the type" if is_cast else "gradients are on where it is computed"
    assumes, certain = say.assumption(claim, nodes=[node])
    return Finding(
        "non-leaf-grad",
        "error" if use.use == "optimizer" and certain and not is_cast else "warning",
        message,
        name,
        location,
        "not a leaf",
        (name,) if name else (),
        (Event("built", location, None, "not a leaf"), *([Event("needed", used, None, label)] if label else [])),
        ("a leaf is a tensor that was made to require grad, and not computed from another that does", assumes),
        fix,
    )


def aliases(tape: Tape) -> Iterator[Finding]:
    for alias in {alias.taken.at: alias for alias in reversed(tape.aliases)}.values():
        yield _alias(tape, alias)


def _alias(tape: Tape, alias: Alias) -> Finding:
    taken = alias.taken
    name = None
    for moment, target, value in tape.named:
        held = (getattr(item, "alias", None) or (getattr(item, "snapshot", None) or [0])[0] for item in contents(value))
        if moment.time > taken.time and any(origin is taken for origin in held):
            name = say.text(target)
            break
    who, location = say.subject(name, "this snapshot"), say.place(taken)
    is_state = isinstance(taken.at, ast.Call) and getattr(taken.at.func, "attr", "") == "state_dict"
    how = "wrap it in `copy.deepcopy(...)`" if is_state else "add `.clone()`"
    use = "the difference is always zero" if alias.use == "compared" else f"the latest weights are {alias.use}"
    return Finding(
        "aliased-snapshot",
        "warning",
        f"{who} shares its memory with the weights, so it changes with every update",
        name,
        location,
        "not a copy",
        (name,) if name else (),
        (
            Event("stored", location, None, "not a copy"),
            Event("overwritten", say.place(alias.write), None, "changed along with the weights"),
            Event("needed", say.place(alias.used), None, use),
        ),
        (
            f"`{'state_dict()' if is_state else 'detach()'}` leaves the graph behind, and copies no values",
            say.assumption(f"{who} is meant to keep the values that it had")[0],
        ),
        Fix(
            "copy",
            "a copy has memory of its own, which updates leave alone",
            f"to keep the values of that moment, {how}",
        ),
    )

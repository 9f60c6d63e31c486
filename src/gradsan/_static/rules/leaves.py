"""Tensors that are taken for leaves and are not."""

from __future__ import annotations

from collections.abc import Iterator

from gradsan._findings import Event, Finding, Fix
from gradsan._static.graph import Binding, Node, reachable
from gradsan._static.moments import Moment
from gradsan._static.record import ExecutionRecord, NonLeaf
from gradsan._static.rules import wording


def rebinding(record: ExecutionRecord, binding: Binding) -> Binding | None:
    """The first time that this statement gave an optimised leaf's name to something computed from that leaf."""
    for other in record.bindings:
        leaf = other.replaced if other.target is binding.target else None
        if leaf and (leaf.grad_accessed or leaf.optimizers) and leaf.node in reachable(other.nodes, cuts=True):
            return other
    return None


def rebound(binding: Binding, events: tuple[Event, ...], symptom: Moment) -> Finding:
    """The finding for a binding that took a leaf's name. `events` tell how that shows."""
    leaf = binding.replaced
    assert leaf
    name = wording.binding_name(binding)
    who = wording.subject(name)
    alternatives: tuple[Fix, ...] = ()
    if leaf.optimizers:
        fact = "the optimizer goes on updating the old tensor"
        in_place = "use the in-place operation"
    else:
        fact = "only a leaf gets a `.grad`"
        in_place = "subtract in place and then clear the gradient"
        action = "to start from a new leaf each time, call `.detach().requires_grad_()` on the result"
        alternatives = (Fix("make-leaf", "choose this if another name still needs the old values", action),)
    created = Event("created", wording.place(leaf.node), None, "made as a leaf")
    return Finding(
        "rebound-leaf",
        "error",
        f"{who} is replaced by the result of its own update, and is then no longer the tensor being optimised",
        name,
        wording.place(binding),
        "the name now refers to a computed tensor",
        (name,) if name else (),
        (created, *(event for event in events if event.role != "built")),
        (
            f"an assignment makes a new tensor, and {fact}",
            wording.assumption("the loop runs more than once", moments=[symptom]),
        ),
        Fix(
            "update-in-place",
            "the leaf stays the same tensor",
            f"to change {who} itself, {in_place}, under `torch.no_grad()`",
        ),
        alternatives,
    )


def rebound_earlier(record: ExecutionRecord, node: Node, symptom: Moment, label: str) -> Finding | None:
    """The finding, if the node took the name of a leaf in an iteration before the symptom's."""
    for binding in node.bindings:
        if binding.time >= symptom.time or binding.iterations == symptom.iterations:
            continue
        first = rebinding(record, binding)
        if first:
            return rebound(first, (Event("needed", wording.place(symptom), None, label),), symptom)
    return None


def non_leaves(record: ExecutionRecord) -> Iterator[Finding]:
    seen = set()
    for use in record.non_leaves:
        if use.node.at not in seen:
            seen.add(use.node.at)
            yield rebound_earlier(record, use.node, use.moment, "this is None from then on") or _non_leaf(use)


def _non_leaf(misuse: NonLeaf) -> Finding:
    node = misuse.node
    is_cast = node.op == "cast"
    raises = misuse.use == "optimizer" and not is_cast and wording.is_certain(nodes=[node])

    name = wording.name_of(node) or wording.text(misuse.expression)
    who = wording.subject(name)
    location = wording.place(node.bindings[0] if node.bindings else node)
    made = "the result of a cast" if is_cast else "a computed tensor"
    events = [Event("built", location, None, "not a leaf")]
    if misuse.use == "grad":
        message = f"`.grad` is read from {who}, which is {made} and never gets one"
        events.append(Event("needed", wording.place(misuse.moment), None, "this is None"))
    elif misuse.use == "optimizer":
        message = f"the optimizer is given {who}, which is {made} and not a leaf"
        events.append(Event("needed", wording.place(misuse.moment), None, "raises an error"))
    else:
        message = f"{who} is {made} of a parameter, so the module does not register or train it"
    claim = "the cast changes the device or the type" if is_cast else "gradients are on where it is computed"
    return Finding(
        "non-leaf-grad",
        "error" if raises else "warning",
        message,
        name,
        location,
        "not a leaf",
        (name,) if name else (),
        tuple(events),
        (
            "a leaf is a tensor that was made to require grad, and not computed from another that does",
            wording.assumption(claim, nodes=[node]),
        ),
        _non_leaf_fix(misuse, who),
    )


def _non_leaf_fix(misuse: NonLeaf, who: str) -> Fix:
    node = misuse.node
    is_cast = node.op == "cast"
    in_forward_pass = bool(node.iterations) or any(source.op in ("layer", "unseen") for source in reachable([node]))
    if misuse.use == "grad" and in_forward_pass and not is_cast:
        action = f"to keep the gradient of {who}, call `.retain_grad()` on it before the backward"
        return Fix("retain-grad", "backward computes this gradient, and then discards it", action)
    if misuse.use == "parameter":
        how = "cast the tensor first, and wrap it in `nn.Parameter` last"
    elif is_cast:
        how = "give the device and type when the tensor is made"
    else:
        how = "call `.detach().requires_grad_()` last"
    why = "backward fills `.grad` only for leaves, and only they can be optimised"
    return Fix("make-leaf", why, f"to make {who} a leaf, {how}")

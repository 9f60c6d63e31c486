"""Gradients that do not arrive, because the graph is cut on the way to them."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradsan._findings import Event, Finding, Fix
from gradsan._static.graph import CUT, LEAF, NO, YES, BackwardCall, Node, Weight, reachable, reachable_weights
from gradsan._static.moments import Moment
from gradsan._static.record import ExecutionRecord
from gradsan._static.rules import leaves, wording

# For each sort of cut: what it is called, and how to do without it.
_CUTS = {
    "item": ("turning it into a Python number", "keep the value as a tensor, and combine tensors with `torch.stack`"),
    "numpy": ("going through NumPy", "do this step with torch's own functions"),
    "tensor": ("copying it into a new tensor", "use the tensor as it is, or combine tensors with `torch.stack`"),
    "Parameter": ("wrapping it in a new Parameter", "use the computed tensor as it is"),
    "Variable": ("wrapping it in a new Variable", "use the computed tensor as it is"),
    "grad": ("taking a derivative without `create_graph=True`", "give `create_graph=True` here"),
    "state_dict": ("reading `state_dict()`", "use `named_parameters()`"),
    "sample": ("drawing with `sample()`", "draw with `rsample()`, or add a term with `log_prob` to the loss"),
    "detach": ("`detach()`", "leave out the `detach()`"),
    "data": ("reading `.data`", "use the tensor itself"),
    "data assignment": (
        "assigning to `.data`",
        "pass the tensor to a function such as `F.linear` or `functional_call`",
    ),
    "no_grad": (
        "running with gradients off",
        "run this with gradients on; to freeze weights, use `requires_grad_(False)`",
    ),
}
_CUTS |= {"tolist": _CUTS["item"], "frozen": _CUTS["no_grad"]}
_DISCRETE = ("an operation with whole-number results", "use a smooth stand-in, such as `softmax` for `argmax`")
# These say what their author wants, so they are faults only where they leave nothing to train.
_DELIBERATE = ("detach", "data", "frozen")
_ACCIDENTAL = ("item", "tolist", "numpy", "tensor", "Parameter", "Variable", "grad", "state_dict")
_LINEAR = ("add", "sub", "neg", "scale", "part")
# These take a tensor's values out of torch. A `detach()` just before one of them is only there because it must be.
_EXPORTS = ("numpy", "tolist", "item")


def cuts(record: ExecutionRecord) -> Iterator[Finding]:
    reached = set(reachable_weights([root for backward in record.passes for root in backward.roots] + record.escaped))
    reported: set[ast.AST] = set()
    searched: set[Node] = set()
    for backward in record.passes:
        if backward.caught or backward.at in reported:
            continue
        finding = _loss_without_graph(record, backward) or _absent_target(record, backward)
        if not finding and backward.accumulates:
            finding = _untrained_weights(record, backward, reached, searched) or _term_without_graph(record, backward)
        if finding:
            reported.add(backward.at)
            yield finding


class CutPoint(NamedTuple):
    """A node at which values lose their graph, and the operation that a finding blames for it."""

    node: Node
    sort: str


def _first_cuts(roots: list[Node], seen: set[Node]) -> list[CutPoint]:
    """Where values that had a graph lost it on their way to the roots, with deliberate cuts last."""
    found = []
    stack = [(root, "") for root in roots]
    while stack:
        node, sort = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.kind is LEAF and node.weight and node.weight.origin:
            stack.append((node.weight.origin, sort))
        elif node.kind is CUT:
            serves_an_export = node.op in _DELIBERATE and sort in _EXPORTS
            if not serves_an_export:
                sort = node.op
            if any(source.requires_grad == YES for source in node.inputs):
                found.append(CutPoint(node, sort))
            stack += [(source, sort) for source in node.inputs if source.requires_grad == NO]
        elif node.op or node.choice:
            stack += [(source, sort) for source in node.inputs]
    return sorted(found, key=lambda cut: (cut.sort in _DELIBERATE, cut.node.time))


def _loss_without_graph(record: ExecutionRecord, backward: BackwardCall) -> Finding | None:
    """The loss has no graph at all, or is itself a leaf that was made from a value which had one."""
    if not backward.roots or not all(
        root.requires_grad == NO or (root.weight and root.weight.origin) for root in backward.roots
    ):
        return None
    for node in reachable(backward.roots, cuts=True):
        if node.kind is CUT:
            finding = leaves.rebound_earlier(record, node, backward, "the loss has no graph")
            if finding:
                return finding
    found = _first_cuts(backward.roots, set())
    if not found:
        return None
    cut = found[0]
    raises = backward.roots[0].requires_grad == NO
    result = "so backward raises an error" if raises else "so backward trains nothing"
    harm = f"the loss has no graph, {result}"
    return _cut_finding(record, backward, cut, harm, reachable_weights(cut.node.inputs), raises=raises)


def _absent_target(record: ExecutionRecord, backward: BackwardCall) -> Finding | None:
    """autograd.grad is asked for a tensor that the output was not computed from."""
    if not (backward.targets and backward.strict and record.complete):
        return None
    reached = set(reachable(backward.roots))
    if not reached or any(node.callee for node in reached):  # Unseen code may have used the target.
        return None
    for target in backward.targets:
        if target in reached or target.requires_grad != YES:
            continue
        if target.weight:
            for cut in _first_cuts(backward.roots, set()):
                if target in reachable(cut.node.inputs):
                    harm = (
                        f"{wording.weights_text(record, [target.weight])} is not part of it, so `grad` raises an error"
                    )
                    return _cut_finding(record, backward, cut, harm, [target.weight], raises=True)
        if target.op == "index" and target.inputs[0] in reached:
            return _slice_finding(backward, target)
    return None


def _slice_finding(backward: BackwardCall, target: Node) -> Finding:
    name = wording.name_of(target) or wording.text(target.at)
    return Finding(
        "cut-graph",
        "error",
        f"{wording.subject(name)} is a slice that the output was not computed from, so `grad` raises an error",
        name,
        wording.place(target),
        "a new tensor, outside the graph",
        (name,) if name else (),
        (wording.pass_event("needed", "gradient needed", backward, backward),),
        (wording.assumption("the output is computed only as the source shows", moments=[backward]),),
        Fix(
            "reconnect",
            "the output was computed from the whole tensor",
            "to get this derivative, differentiate for the whole tensor, and slice the gradient",
        ),
    )


def _untrained_weights(
    record: ExecutionRecord, backward: BackwardCall, reached: set[Weight], searched: set[Node]
) -> Finding | None:
    """An optimizer that takes steps has weights whose values reach the loss, and to which no gradient ever returns."""
    if not record.complete:
        return None
    for cut in _first_cuts(backward.roots, searched):
        unreached = [weight for weight in reachable_weights(cut.node.inputs) if weight not in reached]
        for optimizer in record.optimizers:
            lost = [
                weight for weight in unreached if weight in optimizer.weights and not _set_by_hand(weight, cut.node)
            ]
            if not lost or not any(step.time > backward.time for step in optimizer.steps):
                continue
            trains_nothing = optimizer.complete and reached.isdisjoint(optimizer.weights + optimizer.possible)
            all_seen = record.whole_program and not any(weight.unseen for weight in lost)
            if (trains_nothing and cut.sort != "frozen") or (all_seen and _looks_accidental(cut)):
                harm = f"no gradient reaches {wording.weights_text(record, lost)}, which the optimizer should train"
                return _cut_finding(record, backward, cut, harm, lost)
    return None


def _looks_accidental(cut: CutPoint) -> bool:
    return cut.sort in _ACCIDENTAL or cut.sort in ("data assignment", "sample") or _enters_no_grad(cut.node)


def _set_by_hand(weight: Weight, node: Node) -> bool:
    """Whether the program may give the weight its gradient itself. Being a target of autograd.grad is no sign of
    that.
    """
    return weight.grad_accessed and node.op != "grad"


def _enters_no_grad(node: Node) -> bool:
    """A graph is built, and then handed to frozen layers under no_grad. A block with its own weights is deliberate."""
    return node.op == "no_grad" and not any(source.weight for source in node.inputs)


def _term_without_graph(record: ExecutionRecord, backward: BackwardCall) -> Finding | None:
    """One of the terms that are added to make the loss is a constant to backward."""
    stack = [root for root in backward.roots if root.requires_grad == YES]
    seen = set()
    while stack:
        node = stack.pop()
        if node in seen or node.op not in _LINEAR:
            continue
        seen.add(node)
        stack += [source for source in node.inputs if source.requires_grad == YES]
        if node.op != "add":
            continue
        constant_terms = [source for source in node.inputs if source.requires_grad == NO]
        for term in constant_terms:
            for cut in _first_cuts([term], set()):
                in_same_iteration = cut.node.iterations[: len(backward.iterations)] == backward.iterations
                if cut.sort in _ACCIDENTAL and in_same_iteration:
                    harm = "a term of the loss has no graph, so it trains nothing"
                    return _cut_finding(record, backward, cut, harm, reachable_weights(cut.node.inputs))
    return None


def _cut_finding(
    record: ExecutionRecord,
    backward: BackwardCall,
    cut: CutPoint,
    harm: str,
    weights: list[Weight],
    *,
    raises: bool = False,
) -> Finding:
    node, sort = cut
    grad_switch = node.cause if sort in ("no_grad", "frozen") else None
    certain = wording.is_certain(nodes=node.inputs, moments=[backward])

    how, instead = _CUTS.get(sort, _DISCRETE)
    if grad_switch and _outlasts_its_function(grad_switch, node):
        how = "leaving gradients turned off"
        instead = "use `with torch.no_grad():`, which turns them on again"
    location = wording.place(grad_switch or node)
    label = "gradients are turned off here" if grad_switch else "the graph is cut here"
    events = [Event("cut", location, None, label)]
    if grad_switch:
        events.append(Event("built", wording.place(node), None, "so this builds no graph"))
    events.append(wording.pass_event("needed", "gradient needed", backward, backward))
    names = wording.distinct([wording.result_name(record, node), *wording.weight_names(record, weights)])
    claim = f"{wording.weights_text(record, weights)} should learn from this loss"
    return Finding(
        "cut-graph",
        "error" if raises and certain else "warning",
        f"{how} cuts the graph: {harm}",
        names[0] if names else None,
        location,
        label,
        names,
        tuple(events),
        (
            "making the result require grad is no repair: it starts a new graph, which leads nowhere",
            wording.assumption(claim, nodes=node.inputs, moments=[backward]),
        ),
        Fix(
            "reconnect" if sort in _CUTS else "manual",
            "a gradient can only go back along operations that autograd has recorded",
            f"to keep the way back, {instead}",
        ),
    )


def _outlasts_its_function(grad_switch: Moment, node: Node) -> bool:
    """Whether gradients were turned off in another function than the one that makes the node, and that has returned."""
    return isinstance(grad_switch.at, ast.Call) and grad_switch.frame.finished and grad_switch.frame is not node.frame

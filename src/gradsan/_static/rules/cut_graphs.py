"""Gradients that do not arrive, because the graph is cut on the way to them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._findings import Event, Finding, Fix
from gradsan._static.graph import CUT, LEAF, NO, YES, Node, Pass, Weight, behind, weights_behind
from gradsan._static.moments import Moment
from gradsan._static.rules import leaves
from gradsan._static.rules import wording as say
from gradsan._static.tape import Tape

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


def cuts(tape: Tape) -> Iterator[Finding]:
    reached = set(weights_behind([root for done in tape.passes for root in done.roots] + tape.escaped))
    reported: set[ast.AST] = set()
    searched: set[Node] = set()
    for done in tape.passes:
        if done.caught or done.at in reported:
            continue
        finding = _dead_loss(tape, done) or _absent_target(tape, done)
        if not finding and done.accumulates:
            finding = _starved(tape, done, reached, searched) or _dead_term(tape, done)
        if finding:
            reported.add(done.at)
            yield finding


def _first_cuts(roots: list[Node], seen: set[Node]) -> list[tuple[Node, str]]:
    """Where values that had a graph lost it on their way to the roots, each with the most telling sort of cut."""
    found, stack = [], [(root, "") for root in roots]
    while stack:
        node, sort = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.kind is LEAF and node.weight and node.weight.origin:
            stack.append((node.weight.origin, sort))
        elif node.kind is CUT:
            sort = sort if node.op in _DELIBERATE and sort in ("numpy", "tolist", "item") else node.op
            if any(source.live == YES for source in node.inputs):
                found.append((node, sort))
            stack += [(source, sort) for source in node.inputs if source.live == NO]
        elif node.op or node.choice:
            stack += [(source, sort) for source in node.inputs]
    return sorted(found, key=lambda pair: (pair[1] in _DELIBERATE, pair[0].time))


def _dead_loss(tape: Tape, done: Pass) -> Finding | None:
    """The loss has no graph at all, or is itself a leaf that was made from a value which had one."""
    if not done.roots or not all(root.live == NO or (root.weight and root.weight.origin) for root in done.roots):
        return None
    found = _first_cuts(done.roots, set())
    for node in behind(done.roots, cuts=True):
        if node.kind is CUT and (finding := leaves.rebound_behind(tape, node, done, "the loss has no graph")):
            return finding
    if not found:
        return None
    node, sort = found[0]
    raises = done.roots[0].live == NO
    result = "so backward raises an error" if raises else "so backward trains nothing"
    return _cut(tape, done, node, sort, f"the loss has no graph, {result}", weights_behind(node.inputs), raises)


def _absent_target(tape: Tape, done: Pass) -> Finding | None:
    """autograd.grad is asked for a tensor that the output was not computed from."""
    reached = set(behind(done.roots)) if done.strict and tape.complete else set()
    for target in done.targets or () if reached and not any(node.callee for node in reached) else ():
        if target in reached or target.live != YES:
            continue
        for node, sort in _first_cuts(done.roots, set()) if target.weight else ():
            if target.weight and target in behind(node.inputs):
                harm = f"{say.weights_text(tape, [target.weight])} is not part of it, so `grad` raises an error"
                return _cut(tape, done, node, sort, harm, [target.weight], raises=True)
        if target.op == "index" and target.inputs[0] in reached:
            name, location = say.name_of(target) or say.text(target.at), say.place(target)
            return Finding(
                "cut-graph",
                "error",
                f"{say.subject(name)} is a slice that the output was not computed from, so `grad` raises an error",
                name,
                location,
                "a new tensor, outside the graph",
                (name,) if name else (),
                (say.pass_event("needed", "gradient needed", done, done),),
                (say.assumption("the output is computed only as the source shows", moments=[done])[0],),
                Fix(
                    "reconnect",
                    "the output was computed from the whole tensor",
                    "to get this derivative, differentiate for the whole tensor, and slice the gradient",
                ),
            )
    return None


def _starved(tape: Tape, done: Pass, reached: set[Weight], searched: set[Node]) -> Finding | None:
    """An optimizer that takes steps has weights whose values reach the loss, and to which no gradient ever returns."""
    if not tape.complete:
        return None
    for node, sort in _first_cuts(done.roots, searched):
        lost = [weight for weight in weights_behind(node.inputs) if weight not in reached]
        for optimizer in tape.optimizers:
            mine = [weight for weight in lost if weight in optimizer.weights and not _set_by_hand(weight, node)]
            if not mine or not any(step.time > done.time for step in optimizer.steps):
                continue
            nothing = optimizer.complete and reached.isdisjoint(optimizer.weights + optimizer.possible)
            by_accident = sort in _ACCIDENTAL or sort in ("data assignment", "sample") or _enters_no_grad(node)
            if (nothing and sort != "frozen") or (by_accident and tape.whole and not any(w.unseen for w in mine)):
                who = say.weights_text(tape, mine)
                return _cut(
                    tape, done, node, sort, f"no gradient reaches {who}, which the optimizer should train", mine
                )
    return None


def _set_by_hand(weight: Weight, node: Node) -> bool:
    return weight.wanted and node.op != "grad"


def _enters_no_grad(node: Node) -> bool:
    """A graph is built, and then handed to frozen layers under no_grad. A block with its own weights is deliberate."""
    return node.op == "no_grad" and not any(source.weight for source in node.inputs)


def _dead_term(tape: Tape, done: Pass) -> Finding | None:
    """One of the terms that are added to make the loss is a constant to backward."""
    stack, seen = [root for root in done.roots if root.live == YES], set()
    while stack:
        node = stack.pop()
        if node in seen or node.op not in _LINEAR:
            continue
        seen.add(node)
        stack += [source for source in node.inputs if source.live == YES]
        for term in (source for source in node.inputs if source.live == NO and node.op == "add"):
            for origin, sort in _first_cuts([term], set()):
                if sort in _ACCIDENTAL and origin.turns[: len(done.turns)] == done.turns:
                    harm = "a term of the loss has no graph, so it trains nothing"
                    return _cut(tape, done, origin, sort, harm, weights_behind(origin.inputs))
    return None


def _cut(
    tape: Tape, done: Pass, node: Node, sort: str, harm: str, weights: list[Weight], raises: bool = False
) -> Finding:
    how, instead = _CUTS.get(sort, _DISCRETE)
    cause: Moment = node.cause if node.cause and sort in ("no_grad", "frozen") else node
    location, label = say.place(cause), "the graph is cut here" if cause is node else "gradients are turned off here"
    lasting = (
        cause is not node and isinstance(cause.at, ast.Call) and cause.frame.finished and cause.frame is not node.frame
    )
    if lasting:
        how, instead = "leaving gradients turned off", "use `with torch.no_grad():`, which turns them on again"
    names = say.weight_names(tape, weights)
    name = say.result_name(tape, node) or next(iter(names), None)
    events = [Event("cut", location, None, label), say.pass_event("needed", "gradient needed", done, done)]
    if cause is not node:
        events.insert(1, Event("built", say.place(node), None, "so this builds no graph"))
    assumes, certain = say.assumption(
        f"{say.weights_text(tape, weights)} should learn from this loss", nodes=node.inputs, moments=[done]
    )
    return Finding(
        "cut-graph",
        "error" if raises and certain else "warning",
        f"{how} cuts the graph: {harm}",
        name,
        location,
        label,
        tuple(dict.fromkeys(filter(None, [name, *names]))),
        tuple(events),
        ("making the result require grad is no repair: it starts a new graph, which leads nowhere", assumes),
        Fix(
            "reconnect" if sort in _CUTS else "manual",
            "a gradient can only go back along operations that autograd has recorded",
            f"to keep the way back, {instead}",
        ),
    )

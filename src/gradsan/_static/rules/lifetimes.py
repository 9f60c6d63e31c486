"""A pass needs a graph that is no longer whole. What caused it follows from when that graph was built.

before the loop, or once in a cache     stale-graph
in an earlier iteration                 carried-state, or rebound-leaf if it took a leaf's name
in this iteration                       shared-forward, stepped-weights or inplace-overwrite
"""

from __future__ import annotations

from dataclasses import replace

from gradsan._findings import Finding, Fix
from gradsan._static.graph import Binding, Node
from gradsan._static.moments import Iteration, LoopExecution
from gradsan._static.record import ExecutionRecord, Fault
from gradsan._static.rules import leaves, lifetime_wording, old_graph, overwrites, shared_forward, wording
from gradsan._static.rules.old_graph import OldGraph

# These operations add up or scale the terms of a loss. A choice between two graphs has no name.
_LOSS_ARITHMETIC = ("add", "div", "scale", "")
# No loss has more terms than this, and shared terms would otherwise be visited again and again.
_MOST_TERMS = 200


def explain(record: ExecutionRecord, fault: Fault) -> Finding:
    finding = _explained(record, fault)
    if fault.needed.caught:
        return replace(finding, severity="advice", notes=("the program catches this error", *finding.notes))
    return finding


def _explained(record: ExecutionRecord, fault: Fault) -> Finding:
    changed_a_weight = fault.write is not None and fault.storage is not None and fault.storage.weight is not None
    if fault.symptom == "changed" and not changed_a_weight:
        return overwrites.overwritten(fault)
    begun_since = [iteration for iteration in fault.needed.iterations if iteration not in fault.node.iterations]
    for iteration in begun_since:
        if fault.node.iteration_of(iteration.loop):
            return _from_earlier_iteration(record, fault, iteration)
    loop = next((iteration.loop for iteration in begun_since if not iteration.loop.exact), None)
    if loop and _is_training(record, fault, loop):
        return _stale(record, fault, _before_loop(fault, loop), loop, cached=False)
    if fault.symptom == "changed":
        return overwrites.stepped(record, fault)
    return shared_forward.explain(record, fault)


def _is_training(record: ExecutionRecord, fault: Fault, loop: LoopExecution) -> bool:
    """Whether the loop takes steps, and does not just ask several things of one forward pass."""
    if any(update.iteration_of(loop) for update in record.updates):
        return True
    if any(binding.replaced and binding.iteration_of(loop) for binding in record.bindings):
        return True
    iteration = fault.needed.iteration_of(loop)
    if any(node.iteration_of(loop) not in (None, iteration) for node in fault.walk.edges):
        return True  # Each iteration goes on from the last.
    runs_a_model = any(node.op in ("layer", "unseen") and node.iteration_of(loop) for node in fault.walk.edges)
    updates_later = any(update.time > fault.needed.time for update in record.updates)
    return runs_a_model and not fault.node.iterations and not updates_later


def _before_loop(fault: Fault, loop: LoopExecution) -> OldGraph:
    running = {frame for frame, _ in wording.callers(fault.needed)}

    def pick(node: Node) -> Binding | None:
        bindings = old_graph.lasting_bindings(node, fault.needed, lambda binding: not binding.iteration_of(loop))
        own = bindings[0] if bindings else None
        # A row is better named by the tensor that it was taken from, if that name is at hand.
        base = pick(node.inputs[0]) if node.op == "index" else None
        if base and (base.frame in running or (own and base.frame is own.frame)):
            return base
        return own

    return OldGraph(fault, lambda node: not node.iteration_of(loop), pick)


def _from_earlier_iteration(record: ExecutionRecord, fault: Fault, iteration: Iteration) -> Finding:
    def pick(node: Node) -> Binding | None:
        bindings = old_graph.lasting_bindings(node, fault.needed, lambda binding: iteration not in binding.iterations)
        in_objects = [binding for binding in bindings if binding.how != "name"]
        return next(reversed(in_objects or bindings), None)

    old = OldGraph(fault, lambda node: iteration not in node.iterations, pick)
    for binding in old.bindings:
        first = leaves.rebinding(record, binding)
        if first:
            return leaves.rebound(first, lifetime_wording.events_of(fault, old, first), fault.needed)
    if _is_cached(record, old, iteration):
        return _stale(record, fault, old, iteration.loop, cached=True)
    return _carried(record, fault, old, iteration.loop)


def _is_cached(record: ExecutionRecord, old: OldGraph, iteration: Iteration) -> bool:
    """Whether the graph was stored once and for all, and is not replaced in each iteration."""
    if any(binding.how == "cache" for binding in old.bindings):
        return True
    sites = {binding.at for binding in old.bindings}
    renewed = any(binding.at in sites and iteration in binding.iterations for binding in record.bindings)
    conditional = any(binding.guard.chain for binding in old.bindings)
    return bool(sites) and not renewed and not conditional


def _stale(record: ExecutionRecord, fault: Fault, old: OldGraph, loop: LoopExecution, *, cached: bool) -> Finding:
    targets = {
        node
        for backward in record.passes
        if backward.iteration_of(loop) and backward.targets
        for node in backward.targets
    }
    is_differentiated_for = not targets.isdisjoint(old.nodes)
    starved = old.trained_only_through_it(loop) + [weight for weight in old.weights if weight.node in targets]
    updates_are_known = not record.unseen_update and any(update.iteration_of(loop) for update in record.updates)

    who = old.subject
    them = old.verb("it", "them")
    how = "computed once and cached" if cached else "computed once"
    message = f"{who} {old.verb('is', 'are')} {how}, but every iteration backpropagates through {them}"
    label = "graph built once, and then reused" if cached else "graph built once, before the loop"
    finding = lifetime_wording.base_finding("stale-graph", message, label, fault, old, lifetime_wording.LOOP_REPEATS)
    if is_differentiated_for:
        why = f"gradients are taken with respect to {who}, not its source"
        action = f"to make {who} a leaf, call `.detach().requires_grad_()` on the finished value"
        return lifetime_wording.with_fix(finding, Fix("make-leaf", why, action))
    where = "anew each time" if cached else "inside the loop"
    recompute = f"to build a new graph in each iteration, compute {who} {where}"
    weights = wording.weights_text(record, starved or old.weights)
    if starved:
        fix = Fix("recompute", f"the gradient of {weights} has to pass through {who}", recompute)
        return lifetime_wording.with_fix(
            finding, fix, note=f"detaching is no repair here: it would cut the way back to {weights}"
        )
    if updates_are_known:
        why = f"nothing in the loop trains only through {who}"
    else:
        why = f"choose this if {weights} should stay fixed"
    detach = f"to use {who} as fixed data, compute {them} under `torch.no_grad()`, or call `.detach()`"
    other = Fix("recompute", f"choose this if {weights} should learn through {who}", recompute)
    return lifetime_wording.with_fix(finding, Fix("detach", why, detach), other)


def _carried(record: ExecutionRecord, fault: Fault, old: OldGraph, loop: LoopExecution) -> Finding:
    appended = bool(old.bindings) and old.bindings[0].how == "append"
    starved = old.trained_only_through_it(loop)

    who = old.subject
    message = f"{who} {old.verb('carries its', 'carry their')} graph from one iteration into the next"
    label = "kept with its graph for the next iteration"
    finding = lifetime_wording.base_finding("carried-state", message, label, fault, old, lifetime_wording.LOOP_REPEATS)
    note = "`retain_graph=True` is no repair: each backward would go back through all earlier iterations"
    reset = f"to start each iteration afresh, reset {who} after the backward"
    if _collects_spent_losses(fault, old):
        why = "what earlier iterations left there has already had its backward"
        return lifetime_wording.with_fix(finding, Fix("reset", why, reset), note=note)
    if starved and not old.elsewhere:
        why = f"detaching would cut the only way back to {wording.weights_text(record, starved)}"
        return lifetime_wording.with_fix(finding, Fix("reset", why, reset), note=note)
    if appended:
        action = f"to keep only the values, call `.detach()` on each tensor that goes into {who}"
    else:
        action = (
            f"to keep the values without their graph, detach {who} between iterations, with `.detach()` on each tensor"
        )
    detach = Fix("detach", "the values carry over, and gradients stop at the start of the iteration", action)
    afresh = Fix("reset", "choose this if successive iterations do not continue one sequence", reset)
    return lifetime_wording.with_fix(finding, detach, afresh, note=note)


def _collects_spent_losses(fault: Fault, old: OldGraph) -> bool:
    """Whether what is carried is a sum or a list of earlier losses, and not a state that the model reads."""
    if not old.bindings:
        return False
    if all(node.op == "add" for node in old.nodes) and _is_loss(fault, old.nodes):
        return True
    had_its_backward = any(backward.time < fault.needed.time for node in old.nodes for backward in node.passes)
    return old.bindings[0].how == "append" and had_its_backward and old.elsewhere.issubset(old.weights)


def _is_loss(fault: Fault, nodes: list[Node]) -> bool:
    """Whether one of the nodes is a term of what is differentiated."""
    queue = list(fault.walk.roots)
    for node in queue:
        if node in nodes:
            return True
        if node.op in _LOSS_ARITHMETIC and len(queue) < _MOST_TERMS:
            queue += node.inputs
    return False

"""A pass needs a graph that is no longer whole. What caused it follows from when that graph was built.

A graph from before this iteration has a `Lifetime`. One of this iteration is shared by two passes, or what it saved
has been overwritten.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradsan._engine.diagnosis import Diagnosis
from gradsan._kinds.carried_state import CarriedState
from gradsan._kinds.inferences import Assumptions, Premise
from gradsan._kinds.rebound_leaf import ReboundLeaf
from gradsan._kinds.shared_forward import SharedForward
from gradsan._kinds.stale_graph import StaleGraph
from gradsan._model.lifetimes import Lifetime
from gradsan._static.graph import OP, Binding, Node, reachable, reachable_weights
from gradsan._static.moments import Iteration, LoopExecution
from gradsan._static.record import ExecutionRecord, Fault
from gradsan._static.rules import leaves, naming, old_graph, overwrites, places, shared_forward, subjects
from gradsan._static.rules.old_graph import OldGraph

# These operations add up or scale the terms of a loss. A choice between two graphs has no name.
_LOSS_ARITHMETIC = ("add", "div", "scale", "")
# No loss has more terms than this, and shared terms would otherwise be visited again and again.
_MOST_TERMS = 200


def failing_passes(record: ExecutionRecord) -> Iterator[Diagnosis]:
    faults = _first_per_call([fault for fault in record.faults if not _may_be_frozen(fault)])
    explained = [(fault, _explained(record, fault)) for fault in faults]
    for fault, diagnosis in explained:
        if any(_is_inner_loop_of(fault, *other) for other in explained):
            continue
        if fault.needed.caught:
            assert isinstance(diagnosis.inference, Assumptions)
            diagnosis.severity = "advice"
            diagnosis.inference = replace(diagnosis.inference, is_caught=True)
        yield diagnosis


def _is_inner_loop_of(fault: Fault, other: Fault, diagnosis: Diagnosis) -> bool:
    """Whether the fault is only that an inner loop repeats a pass which strays into the graph of the `other`."""
    strays = isinstance(diagnosis.facts, SharedForward) and diagnosis.facts.stray == "first"
    if not strays or other is fault or other.earlier is None:
        return False
    is_that_pass = subjects.call_of(other.earlier) == subjects.call_of(fault.needed)
    return is_that_pass and set(fault.affected) <= set(other.affected)


def _may_be_frozen(fault: Fault) -> bool:
    """Whether the graph exists only if weights require grad that no optimizer has, and that unseen code was given."""
    if fault.node.iterations and fault.node.iterations == fault.needed.iterations:
        return False
    weights = reachable_weights(fault.affected)
    return bool(weights) and all(weight.escaped and not weight.optimizers for weight in weights)


def _first_per_call(faults: list[Fault]) -> list[Fault]:
    """A call of backward that has failed once says nothing more."""
    first = {subjects.call_of(fault.needed): fault for fault in reversed(faults)}
    return list(reversed(first.values()))


def _explained(record: ExecutionRecord, fault: Fault) -> Diagnosis:
    changed_a_weight = fault.write is not None and fault.storage is not None and fault.storage.weight is not None
    if fault.symptom == "changed" and not changed_a_weight:
        return overwrites.overwritten(fault)
    begun_since = [iteration for iteration in fault.needed.iterations if iteration not in fault.node.iterations]
    for iteration in begun_since:
        if fault.node.iteration_of(iteration.loop):
            return _from_earlier_iteration(record, fault, iteration)
    loop = next((iteration.loop for iteration in begun_since if not iteration.loop.exact), None)
    if loop and _is_training(record, fault, loop):
        return _stale(record, _before_loop(record, fault, loop), loop, cached=False)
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


def _before_loop(record: ExecutionRecord, fault: Fault, loop: LoopExecution) -> OldGraph:
    running = {frame for frame, _ in places.callers(fault.needed)}

    def pick(node: Node) -> Binding | None:
        bindings = old_graph.lasting_bindings(node, fault.needed, lambda binding: not binding.iteration_of(loop))
        own = bindings[0] if bindings else None
        # A row is better named by the tensor that it was taken from, if that name is at hand.
        base = pick(node.inputs[0]) if node.op == "index" else None
        if base and (base.frame in running or (own and base.frame is own.frame)):
            return base
        return own

    return OldGraph(record, fault, lambda node: not node.iteration_of(loop), pick)


def _from_earlier_iteration(record: ExecutionRecord, fault: Fault, iteration: Iteration) -> Diagnosis:
    def pick(node: Node) -> Binding | None:
        bindings = old_graph.lasting_bindings(node, fault.needed, lambda binding: iteration not in binding.iterations)
        in_objects = [binding for binding in bindings if binding.how != "name"]
        return next(reversed(in_objects or bindings), None)

    old = OldGraph(record, fault, lambda node: iteration not in node.iterations, pick)
    lifetime = _lifetime(record, fault, old, iteration)
    if lifetime is Lifetime.REPLACES_LEAF:
        return _rebound(record, fault, old)
    if lifetime is Lifetime.BUILT_ONCE:
        return _stale(record, old, iteration.loop, cached=True)
    return _carried(record, fault, old, iteration.loop)


def _lifetime(record: ExecutionRecord, fault: Fault, old: OldGraph, iteration: Iteration) -> Lifetime:
    """Of a graph that was built in an iteration before this one."""
    if _rebinding(record, old):
        return Lifetime.REPLACES_LEAF
    return Lifetime.BUILT_ONCE if _is_cached(record, fault, old, iteration) else Lifetime.RENEWED


def _rebinding(record: ExecutionRecord, old: OldGraph) -> Binding | None:
    rebindings = (leaves.rebinding(record, binding) for binding in old.bindings)
    return next(filter(None, rebindings), None)


def _is_cached(record: ExecutionRecord, fault: Fault, old: OldGraph, iteration: Iteration) -> bool:
    """Whether the graph was stored once and for all, and is not replaced in each iteration."""
    if any(binding.how == "cache" for binding in old.bindings):
        return True
    sites = {binding.at for binding in old.bindings}
    stored = {binding.target: binding.nodes for binding in old.bindings}
    again = [binding for binding in record.bindings if binding.at in sites and iteration in binding.iterations]
    # A function may hand back the very cache that it was given, which is then stored again.
    is_same = [binding.nodes == stored[binding.target] for binding in again if binding.target in stored]
    renewed = bool(again) and not (is_same and all(is_same))
    # A store under a condition of its own may run again in an iteration that was not followed.
    conditional = any(binding.guard.since(fault.needed.guard) for binding in old.bindings)
    return bool(sites) and not renewed and not conditional


def _rebound(record: ExecutionRecord, fault: Fault, old: OldGraph) -> Diagnosis:
    binding = _rebinding(record, old)
    assert binding
    location = places.place(binding)
    life = old.life()
    life.update(names=naming.distinct([naming.binding_name(binding)]), location=location, built=location)
    facts = ReboundLeaf(original=leaves.original(binding), **life)
    return leaves.rebound(facts, binding, fault.needed)


def _stale(record: ExecutionRecord, old: OldGraph, loop: LoopExecution, *, cached: bool) -> Diagnosis:
    targets = {
        node
        for backward in record.passes
        if backward.iteration_of(loop) and backward.targets
        for node in backward.targets
    }
    is_target = not targets.isdisjoint(old.nodes)
    trained = old.trained_only_through_it(loop)
    differentiated_for = [weight for weight in old.weights if weight.node in targets]
    # If the gradient is taken for the old tensor itself, then that is what the loop is about.
    starved = [] if is_target else trained + differentiated_for
    life = old.life()
    if not cached:
        life["built_in"] = None  # The iteration of an outer loop would not say that it lies before this one.
    facts = StaleGraph(
        cached=cached,
        in_constructor=not _can_move_into(loop, old),
        loop_line=loop.frame.source.place(loop.at).line if old.node.iterations else None,
        is_target=is_target,
        ends_line=len(old.bindings) == 1 and places.ends_line(old.node, old.bindings[0]),
        starved=naming.weight_names(record, starved),
        starves=bool(starved),
        for_derivative=not trained,
        updates_are_known=not record.unseen_update and any(update.iteration_of(loop) for update in record.updates),
        is_updated=bool(old.updated_in(loop)),
        may_train=naming.weight_names(record, old.weights),
        **life,
    )
    diagnosis = old.diagnosis(facts, Premise.LOOP_REPEATS)
    if any(misuse.node in old.nodes for misuse in record.non_leaves):
        diagnosis.symptom_of = ("non-leaf-grad",)  # As a leaf, the tensor would have no graph.
    return diagnosis


def _can_move_into(loop: LoopExecution, old: OldGraph) -> bool:
    """Whether one assignment, in the function that holds the loop, builds all of the old graph."""
    if len(old.bindings) != 1:
        return False
    binding = old.bindings[0]
    if binding.frame is not loop.frame or not places.ends_line(old.node, binding):
        return False
    built = (node for node in reachable(old.nodes) if node.kind is OP)
    return all(places.on_same_line(places.seen_from(node, binding), old.location) for node in built)


def _carried(record: ExecutionRecord, fault: Fault, old: OldGraph, loop: LoopExecution) -> Diagnosis:
    starved = old.trained_only_through_it(loop)
    holds_several = any(len(binding.nodes) > 1 for binding in old.bindings)
    facts = CarriedState(
        in_list=bool(old.bindings) and old.bindings[0].how == "append",
        nested=holds_several or old.node.op in ("unseen", "part"),  # What unseen code returns may be a tuple.
        is_term=_collects_spent_losses(fault, old),
        starved=naming.weight_names(record, starved) if starved else None,
        starves=bool(starved),
        starves_all=bool(starved) and not old.elsewhere,
        **old.life(),
    )
    return old.diagnosis(facts, Premise.LOOP_REPEATS)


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

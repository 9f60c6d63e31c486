"""The two errors that a cut graph raises."""

from __future__ import annotations

import ast

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._findings import Place
from gradsan._kinds.cut_graph import LossCutOff, LossNeverRecorded, UnusedInput
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Leaf, Op
from gradsan._model.inspector import TensorId
from gradsan._model.timeline import ancestors
from gradsan._rules import cuts, rebinding
from gradsan._source.files import Source


def loss_without_graph(evidence: Evidence, view: BackwardView) -> list[Diagnosis]:
    timeline, names = evidence.timeline, evidence.names
    evidence.inspector.search()
    candidates = [op for op in ancestors(view.loss_ops) if op.cut]
    if not candidates:  # a Python number leaves no trace of where it came from
        since = view.previous.moment if view.previous else 0
        candidates = [op for op in timeline.ops if op.cut == "escape" and op.moment >= since]
    for op in candidates:
        if (rebound := rebinding.without_gradients(evidence, view, op)) is not None:
            return [rebound]
    cut = cuts.gravest(op for op in candidates if cuts.upstream_leaves(timeline, op))
    if cut is None:
        return _never_recorded(evidence, view)
    leaves = cuts.upstream_leaves(timeline, cut)
    left_off = cut.cut == "no-grad" and not evidence.inspector.is_grad_enabled() and not _is_block(evidence.source, cut)
    facts = LossCutOff(
        names=names.leaves([leaf for leaf in leaves if leaf.optimizers] or leaves),
        needed=names.place(view.site),
        iteration=view.run.iteration,
        cut=cuts.facts(evidence, cut, left_off),
    )
    return [Diagnosis(facts)]


def _never_recorded(evidence: Evidence, view: BackwardView) -> list[Diagnosis]:
    names = evidence.names
    recording_is_off = not evidence.inspector.is_grad_enabled()
    saw_forward = view.previous is None or evidence.timeline.seen_from <= view.previous.end
    if recording_is_off:
        location = _lasting_switch(evidence.source)
    elif view.loss_ops and saw_forward:
        location = names.place(view.loss_ops[0].site)
    else:
        return []
    loss = names.assigned(view.loss_ops[0].site).name if view.loss_ops else None
    loss = loss or _receiver(evidence, view)
    facts = LossNeverRecorded(
        names=[loss] if loss else [],
        needed=names.place(view.site),
        iteration=view.run.iteration,
        recording_is_off=recording_is_off,
        location=location,
    )
    return [Diagnosis(facts)]


def unused_input(evidence: Evidence, view: BackwardView) -> list[Diagnosis]:
    inspector, timeline = evidence.inspector, evidence.timeline
    if not view.unused_inputs:
        return []
    computed = [tensor for tensor in view.unused_inputs if not inspector.describe(tensor).is_leaf]
    computed_names = _names_of_computed(evidence, computed)
    leaves = [inspector.account(tensor) for tensor in view.unused_inputs if tensor not in computed]
    makers = [op for op in map(inspector.maker, view.unused_inputs) if op is not None and op.live]
    in_output = ancestors(view.loss_ops)
    found = cuts.downstream(timeline, set(leaves), makers)
    flowing = [op for op in found if op in in_output]
    cut = cuts.gravest(flowing or [op for op in found if cuts.escape_after(timeline, op)])
    maker = next(iter([*makers, *(leaf.made for leaf in leaves if leaf.made)]), None)
    facts = UnusedInput(
        names=evidence.names.leaves(leaves) + computed_names,
        needed=evidence.names.place(view.site),
        iteration=view.run.iteration,
        cut=cuts.facts(evidence, cut) if cut else None,
        made=evidence.names.place(maker.site) if maker else None,
        is_copy=maker is not None and _is_made_from(maker, set(view.leaves.values()), in_output),
    )
    return [Diagnosis(facts)]


def _is_made_from(maker: Op, leaves: set[Leaf], ops: set[Op]) -> bool:
    return not leaves.isdisjoint(maker.leaves) or not ops.isdisjoint(maker.inputs)


def _names_of_computed(evidence: Evidence, tensors: list[TensorId]) -> list[str]:
    """By the statements that store them; else by the expressions that made them; else by whatever holds them."""
    names, heap = evidence.names, evidence.inspector.search()
    made = [(tensor, op) for tensor in tensors if (op := evidence.inspector.maker(tensor)) and op.live]
    stored = [names.stored(heap.paths(tensor), op.site) for tensor, op in made]
    if by_store := [named.name for named in stored if named.name and named.store]:
        return by_store
    if by_expression := [name for _, op in made if (name := names.assigned(op.site, exact=True).name)]:
        return by_expression
    return [str(path) for tensor in tensors for path in heap.paths(tensor)[:1]]


def _is_block(source: Source, cut: Op) -> bool:
    """Whether gradients were turned off by a `with` or a decorator, which turn them back on."""
    if cut.switch is None or not cut.switch.spots:
        return False
    statement = source.statement(cut.switch.spots[0])
    return not (isinstance(statement, ast.Expr) and "set_grad_enabled" in ast.unparse(statement))


def _receiver(evidence: Evidence, view: BackwardView) -> str | None:
    """`loss`, from `loss.backward()`."""
    match evidence.names.own_node(view.site):
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="backward"), args=[]):
            return name
    return None


def _lasting_switch(source: Source) -> Place | None:
    """The first statement in the user's files that turns gradients off for good."""
    for file in source.user_files():
        for node in source.nodes(file):
            if isinstance(node, ast.Expr) and ast.unparse(node).endswith("set_grad_enabled(False)"):
                return source.place_of(node, file)
    return None

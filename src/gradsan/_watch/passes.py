"""What a watched backward pass adds to the record, before it runs and after."""

from __future__ import annotations

from gradsan._torch import private
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.record import QUICK_SEARCH

# A loop has shown all its usual operations and tensors after so many iterations, so later ones are spared the work.
_NAMING_ITERATIONS = 3
_CROSSING_ITERATIONS = 4
# Recursion makes sites without end.
_MOST_CROSSED = 50_000
# Of the passes whose gradients have added up in one `.grad`, so many of the latest are remembered.
_MOST_PENDING = 8


def before(view: BackwardView) -> None:
    run, graph, record = view.run, view.graph, view.recorder
    _ = graph.stamps  # they are read now, before this pass adds its own
    run.leaves = tuple(view.reached.values())
    if run.call.first is run:
        record.search(QUICK_SEARCH, gentle=True)
    if run.iteration <= _NAMING_ITERATIONS and any(not leaf.sightings for leaf in run.leaves):
        record.search(QUICK_SEARCH)
    if run.iteration <= _CROSSING_ITERATIONS and len(record.tape.crossed) < _MOST_CROSSED:
        ops = (record.tape.origins.find(graph.seq[node]) for node in view.ran - view.leaves.keys())
        record.tape.crossed.update(op.site for op in ops if op is not None)
    record.tape.locate(graph.leaves.values(), view.leaves.values())
    if run.fills_grad:
        _notice_cleared_gradients(view)
    else:
        for leaf in run.leaves:
            leaf.target = True
    for target in view.targets:
        if target is not None and target not in graph.leaves:
            graph.mark_target(target)
    view.freed_before = _freed_unwatched(view)


def _notice_cleared_gradients(view: BackwardView) -> None:
    for node, leaf in view.reached.items():
        if leaf.pending or leaf.applied:
            grad = view.graph.leaves[node].grad
            if grad is None or tensors.is_zero(grad):
                leaf.pending = []
                leaf.applied = None
            elif leaf.grad_mark != (id(grad), private.version(grad)):
                leaf.applied = None  # the program has done something of its own with the gradient


def _freed_unwatched(view: BackwardView) -> set[int]:
    """The nodes that earlier passes have freed without leaving a stamp."""
    graph, passes = view.graph, view.recorder.passes
    if len(passes) < 2 or graph.oldest >= passes[-2].seq:
        return set()
    last_start = passes[-2].seq
    return graph.freed([node for node in graph.inner if graph.seq[node] < last_start and node not in graph.stamps])


def after(view: BackwardView) -> None:
    run = view.run
    view.recorder.tape.pass_ended()
    if run.fills_grad:
        for node, leaf in view.reached.items():
            leaf.reached = run.moment
            leaf.pending = [*leaf.pending[1 - _MOST_PENDING :], run]
            if leaf.applied and (grad := view.graph.leaves[node].grad) is not None:
                leaf.grad_mark = id(grad), private.version(grad)
    if view.results or run.end > run.seq:
        _tape_as_operation(view)


def _tape_as_operation(view: BackwardView) -> None:
    """A pass that has returned gradients, or built nodes, is also an operation that made them."""
    run, tape = view.run, view.recorder.tape
    op = tape.new_op("autograd.grad" if view.results else "backward", run.call.site, tuple(view.loss_ops))
    op.seq = run.seq
    op.source = run
    op.live = run.creates
    op.cuts_history = True
    op.cut = None if run.creates else "first-order"
    if run.end > run.seq and not run.nested and tape.origins.find(run.end - 1) is None:
        tape.origins.add(op)
    for result in tensors.tensors_in(view.results):
        tape.name_result(result, op)

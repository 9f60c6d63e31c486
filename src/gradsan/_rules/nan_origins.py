"""Find the operation at which values first stop being finite, in the forward pass or in backward."""

from __future__ import annotations

import math
from itertools import takewhile
from typing import Any

from gradsan._engine.engine import Evidence
from gradsan._kinds.nan_gradient import SpoiledGradient, SpoiledLoss
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardPass, Op, Reason, Trouble
from gradsan._model.graph import Flow, Graph
from gradsan._model.inspector import Inspector
from gradsan._model.magnitudes import is_bad, is_nan, largest
from gradsan._model.operations.nodes import AVERAGING_NODES, SINGULAR_NODES

# The loss is among the first few single numbers with a graph that the running frames hold.
_MOST_SCALARS = 16


def spoiled_nodes(inspector: Inspector, graph: Graph) -> set[int]:
    """Those that have saved a NaN; if none has, an infinity."""
    sizes = [(node, inspector.magnitude(tensor)) for node in graph.inner for tensor in inspector.saved(graph, node)]
    return {node for node, size in sizes if is_nan(size)} or {node for node, size in sizes if is_bad(size)}


def in_forward(evidence: Evidence, view: BackwardView, spoiled: list[int], saving_nan: set[int]) -> SpoiledLoss:
    """`spoiled` are the nodes whose gradient is not finite, and `saving_nan` come from `spoiled_nodes`."""
    if view.loss_ops:
        first = _first_on_tape(evidence, view.loss_ops)
        trouble = first.trouble if first else None
    else:
        first, trouble = _first_in_graph(view, saving_nan)
    is_found = first is not None and bool(view.loss_ops)
    return SpoiledLoss(
        operation=first.name.strip("_") if first else None,
        is_nan=view.loss_size is None or math.isnan(view.loss_size),
        trouble=None if trouble is None or trouble.inherited else trouble,
        rerun=None if is_found else evidence.timeline.last_iterations(1),
        **_places(evidence, view, spoiled, first),
    )


def in_last_loss(evidence: Evidence) -> SpoiledLoss | None:
    """At the end: a loss that no backward has had, since the program has stopped on seeing that it is not finite."""
    timeline = evidence.timeline
    if not timeline.passes:
        return None
    last = timeline.passes[-1]
    recent = takewhile(lambda op: op.moment >= last.moment, reversed(timeline.ops))
    loss = next((op for op in recent if op.live and op.scalar and op.site in timeline.crossed), None)
    if loss is None:
        return _in_unwatched_last_loss(evidence, last)
    if loss.trouble is None:
        return None
    first = _first_on_tape(evidence, [loss])
    trouble = first.trouble if first and first.trouble and not first.trouble.inherited else None
    return _last_loss(evidence, first, loss.trouble.nan, trouble, None)


def _in_unwatched_last_loss(evidence: Evidence, last: BackwardPass) -> SpoiledLoss | None:
    """Its nodes take the lines of those in the same positions in a watched iteration."""
    inspector, timeline = evidence.inspector, evidence.timeline
    if last.call.model is None or (timeline.ops and timeline.seen_from <= last.end):
        return None
    start, stop = last.call.model
    scalars = [
        one for one in filter(inspector.has_graph, inspector.search().tensors) if not inspector.describe(one).dim
    ]
    for tensor in scalars[:_MOST_SCALARS]:
        size = inspector.magnitude(tensor)
        graph = inspector.graph_of([tensor]) if is_bad(size) else None
        if graph is not None and 0 <= graph.seq[graph.roots[0]] - last.end < stop - start:
            nodes = graph.by_age(spoiled_nodes(inspector, graph)) or graph.roots
            first = timeline.origins.find(start + graph.seq[nodes[0]] - last.end)
            rerun = range(timeline.iteration, timeline.iteration + 2)
            return _last_loss(evidence, first, is_nan(size), None, rerun)
    return None


def _last_loss(
    evidence: Evidence, first: Op | None, nan: bool, trouble: Trouble | None, rerun: range | None
) -> SpoiledLoss:
    named = evidence.names.assigned(first.site if first else None)
    return SpoiledLoss(
        operation=first.name.strip("_") if first else None,
        result=named.name if named.store else None,
        location=evidence.names.place(first.site if first else None),
        spoiled=[],
        needed=None,
        iteration=evidence.timeline.passes[-1].iteration + 1,
        is_nan=nan,
        trouble=trouble,
        rerun=rerun,
    )


def _first_on_tape(evidence: Evidence, loss_ops: list[Op]) -> Op | None:
    """Follow values that are not finite from the loss back to the operation that made the first."""
    inspector = evidence.inspector
    found: set[Op] = set()
    stack, seen = list(loss_ops), set(loss_ops)
    while stack:
        op = stack.pop()
        if op.trouble is not None:
            found.add(op)
            goes_on = op.trouble.inherited or op.trouble.from_infinity
        elif op.checked:
            goes_on = False
        else:
            result = inspector.tensor_of(op)
            size = None if result is None else inspector.magnitude(result)
            if is_nan(size):
                found.add(op)
            goes_on = size is None or is_bad(size)
        if goes_on:
            stack += [source for source in op.inputs if source not in seen]
            seen.update(op.inputs)
    ordered = [op for op in evidence.timeline.ops if op in found]
    makers = [op for op in ordered if op.trouble and not op.trouble.inherited]
    return next(iter(makers or ordered), None)


def _first_in_graph(view: BackwardView, saving_nan: set[int]) -> tuple[Op | None, Trouble | None]:
    """The forward pass was not watched, but the graph keeps its shapes and many of its values."""
    graph = view.graph
    for node in graph.by_age(graph.inner):
        if graph.operation(node) in AVERAGING_NODES:
            empty = [shape for child in graph.children[node] for shape in graph.shapes(child) if 0 in shape]
            if empty and (origin := view.origin(node)):
                return origin, Trouble(nan=True, reason=Reason.EMPTY, shape=empty[0])
        if node in saving_nan and (origin := view.origin(node)):
            return origin, None
    return None, None


def in_backward(evidence: Evidence, view: BackwardView, spoiled: list[int], flow: Flow) -> SpoiledGradient:
    graph = view.graph
    on_the_way = graph.above(spoiled)
    for node, entering in flow.entering.items():
        leaving = largest(flow.onward(graph, node, on_the_way))
        if is_bad(entering) or not is_bad(leaving):
            continue
        operation, origin = graph.operation(node), view.origin(node)
        return SpoiledGradient(
            operation=operation if graph.is_custom(node) else operation.lower(),
            is_nan=math.isnan(leaving),
            is_masked=origin is not None and any(op.trouble for op in (origin, *origin.inputs)),
            trouble=origin.trouble if origin else None,
            singularity=SINGULAR_NODES.get(operation),
            **_places(evidence, view, spoiled, origin),
        )
    is_compiled = evidence.inspector.compiles_backward()
    return SpoiledGradient(operation=None, is_compiled=is_compiled, **_places(evidence, view, spoiled, None))


def _places(evidence: Evidence, view: BackwardView, spoiled: list[int], op: Op | None) -> dict[str, Any]:
    """The names and places that the facts of both directions have."""
    names, site = evidence.names, op.site if op else None
    named = names.assigned(site)
    return {
        "result": named.name if named.store else None,
        "location": names.place(site),
        "spoiled": names.leaves(view.leaves_among(spoiled)),
        "needed": names.place(view.site),
        "iteration": view.run.iteration,
    }

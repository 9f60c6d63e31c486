"""Find the operation at which values first stop being finite, in the forward pass or in backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._kinds.inferences import UnwatchedBuilding
from gradsan._kinds.nan_gradient import SpoiledGradient, SpoiledLoss
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Leaf, Op
from gradsan._model.graph import Flow, Graph
from gradsan._model.inspector import Inspector
from gradsan._model.magnitudes import is_bad, is_nan, largest
from gradsan._model.operations.nodes import COMPILED_NODE, function_name
from gradsan._model.sites import Site
from gradsan._rules.nan_in_graph import Origin, Source, operation_name


@dataclass(frozen=True)
class Occasion:
    """The pass in which values are not finite, or the one that the program has stopped short of."""

    site: Site | None  # None for the latter
    iteration: int  # as its call counts
    run_iteration: int
    spoiled: Sequence[Leaf] = ()  # the leaves whose gradient is not finite
    has_raised: bool = False

    @classmethod
    def of(cls, view: BackwardView, spoiled: Sequence[int] = (), has_raised: bool = False) -> Occasion:
        return cls(view.site, view.run.iteration, view.timeline.iteration, view.leaves_among(spoiled), has_raised)

    @property
    def rerun(self) -> range:
        return range(self.run_iteration, self.run_iteration + 1)


def size_of(inspector: Inspector, op: Op) -> float | None:
    """The magnitude of the operation's result, where that is not finite or is still alive."""
    if op.trouble is not None:
        return math.nan if op.trouble.nan else math.inf
    result = None if op.checked else inspector.tensor_of(op)
    return None if result is None else inspector.magnitude(result)


def from_tape(evidence: Evidence, occasion: Occasion, loss_ops: list[Op], loss_size: float | None) -> Diagnosis:
    first = _first_on_tape(evidence, loss_ops)
    trouble = first.trouble if first else None
    facts = SpoiledLoss(
        operation=first.name.strip("_") if first else None,
        is_nan=loss_size is None or math.isnan(loss_size),
        trouble=None if trouble is None or trouble.inherited else trouble,
        rerun=None if first else occasion.rerun,
        **_places(evidence, occasion, first),
    )
    return Diagnosis(facts)


def from_graph(
    evidence: Evidence, occasion: Occasion, graph: Graph, source: Source | None, origin: Origin, loss_size: float | None
) -> Diagnosis:
    """The forward pass was not watched, but the graph has kept its shapes and many of its values."""
    op = None if source is None else origin(source.node)
    facts = SpoiledLoss(
        operation=None if source is None else operation_name(graph, source.node, op, source.trouble),
        is_nan=loss_size is None or math.isnan(loss_size),
        trouble=None if source is None else source.trouble,
        is_given=source is not None and source.is_given,
        is_compiled=source is not None and graph.operation(source.node) == COMPILED_NODE,
        rerun=occasion.rerun,
        **_places(evidence, occasion, op),
    )
    if source is None or op is None or facts.steps() or facts.is_compiled:
        return Diagnosis(facts)
    is_seen = op.seq <= graph.seq[source.node] < op.end
    return Diagnosis(facts, inference=None if is_seen else UnwatchedBuilding(occasion.iteration, True, occasion.rerun))


def _first_on_tape(evidence: Evidence, loss_ops: list[Op]) -> Op | None:
    """Follow values that are not finite from the loss back to the operation that made the first."""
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
            size = size_of(evidence.inspector, op)
            if is_nan(size):
                found.add(op)
            goes_on = size is None or is_bad(size)
        if goes_on:
            stack += [source for source in op.inputs if source not in seen]
            seen.update(op.inputs)
    ordered = [op for op in evidence.timeline.ops if op in found]
    makers = [op for op in ordered if op.trouble and not op.trouble.inherited]
    return next(iter(makers or ordered), None)


def in_backward(
    evidence: Evidence, occasion: Occasion, view: BackwardView, on_the_way: set[int], flow: Flow
) -> SpoiledGradient:
    """`on_the_way` are the nodes through which a gradient passes to where it is not finite."""
    graph = view.graph
    for node, entering in flow.entering.items():
        leaving = largest(flow.onward(graph, node, on_the_way))
        if is_bad(entering) or not is_bad(leaving):
            continue
        operation, origin = graph.operation(node), view.origin(node)
        return SpoiledGradient(
            operation=operation if graph.is_custom(node) else function_name(operation),
            is_nan=math.isnan(leaving),
            is_masked=origin is not None and any(op.trouble for op in (origin, *origin.inputs)),
            trouble=origin.trouble if origin else None,
            singularity=evidence.inspector.singularity(graph, node),
            **_places(evidence, occasion, origin),
        )
    is_compiled = evidence.inspector.compiles_backward()
    return SpoiledGradient(operation=None, is_compiled=is_compiled, **_places(evidence, occasion, None))


def _places(evidence: Evidence, occasion: Occasion, op: Op | None) -> dict[str, Any]:
    """The names and places that the facts of both directions have."""
    names, site = evidence.names, op.site if op else None
    named = names.assigned(site)
    return {
        "result": named.name if named.store else None,
        "location": names.place(site),
        "spoiled": names.leaves(list(occasion.spoiled)),
        "needed": names.place(occasion.site),
        "iteration": occasion.iteration,
        "has_raised": occasion.has_raised,
    }

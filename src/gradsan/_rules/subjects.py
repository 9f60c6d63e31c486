"""What a diagnosis is about. One can hide another only if they have a subject in common."""

from __future__ import annotations

from gradsan._engine.engine import Evidence
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Leaf
from gradsan._model.graph import Graph

# A larger graph repeats itself, so the sites of the nodes nearest to its roots are enough.
_MOST_NODES = 5000


def of_pass(view: BackwardView) -> set[object]:
    """Everything that the pass involves, including the calls of backward that have been through its graph before."""
    graph = view.graph
    calls = {run.call for stamp in graph.stamps.values() for run in (stamp.first, stamp.last)}
    sites = set(map(view.site_of, graph.inner[:_MOST_NODES])) - {None}
    return {view.run.call, *calls, *sites, *view.leaves.values()}


def of_graph(evidence: Evidence, graph: Graph) -> set[object]:
    """The sites that built the graph. Where none was watched, its leaves have to stand for it."""
    origins = (evidence.timeline.origins.find(graph.seq[node]) for node in graph.inner[:_MOST_NODES])
    sites: set[object] = {op.site for op in origins if op is not None}
    return sites or set(evidence.inspector.leaves_of(graph).values())


def of_leaves(leaves: list[Leaf]) -> set[object]:
    """With the sites that made them, since a program may make its model anew for each round."""
    return {*leaves, *(leaf.made.site for leaf in leaves if leaf.made and leaf.parameter)}

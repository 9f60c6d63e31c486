"""What a finding is about. One finding can hide another only if they have a subject in common.

A subject is a leaf, a call of backward, the site of an operation, or the place of a statement that stores a graph.
"""

from __future__ import annotations

from gradsan._watch.backward_view import BackwardView
from gradsan._watch.graph import Graph
from gradsan._watch.tape import Tape

# A larger graph repeats itself, so the sites of the nodes nearest to its roots are enough.
_MOST_NODES = 5000


def of_pass(view: BackwardView) -> set[object]:
    """Everything that the pass involves, including the calls of backward that have been through its graph before."""
    graph = view.graph
    calls = {run.call for stamp in graph.stamps.values() for run in (stamp.first, stamp.last)}
    origins = map(view.origin, graph.inner[:_MOST_NODES])
    sites = {op.site for op in origins if op is not None}
    return {view.run.call, *calls, *sites, *view.leaves.values()}


def of_graph(tape: Tape, graph: Graph) -> set[object]:
    """The sites that built the graph. Where none was watched, its leaves have to stand for it."""
    origins = (tape.origins.find(graph.seq[node]) for node in graph.inner[:_MOST_NODES])
    sites: set[object] = {op.site for op in origins if op is not None}
    return sites or set(tape.leaves_of(graph.leaves.values()))

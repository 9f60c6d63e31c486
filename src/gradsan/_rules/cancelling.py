"""Gradients that are not zero reach a node along several ways, and their sum is zero."""

from __future__ import annotations

from typing import NamedTuple

from gradsan._model.graph import Flow, Graph


class _Edge(NamedTuple):
    parent: int
    position: int  # among its children


def fork(graph: Graph, flow: Flow, zero: list[int]) -> int | None:
    """The operation at which two such ways part. `zero` are leaves whose gradient is zero."""
    leaves = set(zero)
    for node in graph.by_age(graph.above(zero)):
        is_zero = node in leaves or flow.entering.get(node) == 0
        if is_zero and len(inflows := _inflows(graph, flow, node)) > 1:
            return _parting(graph, inflows[0], inflows[-1])
    return None


def _inflows(graph: Graph, flow: Flow, node: int) -> list[_Edge]:
    """The edges along which a gradient that is not zero comes to the node."""
    edges = []
    for parent in graph.by_age(set(graph.parents[node])):
        shares = zip(graph.children[parent], flow.leaving.get(parent, ()), strict=False)
        edges += [_Edge(parent, position) for position, (child, size) in enumerate(shares) if child == node and size]
    return edges


def _parting(graph: Graph, first: _Edge, second: _Edge) -> int | None:
    """The oldest node with one argument that leads to the first edge only, and one that leads to the second only."""
    above_first, above_second = graph.above([first.parent]), graph.above([second.parent])
    for node in graph.by_age(above_first & above_second):
        edges = {_Edge(node, position): child for position, child in enumerate(graph.children[node])}
        to_first = {edge for edge, child in edges.items() if edge == first or child in above_first}
        to_second = {edge for edge, child in edges.items() if edge == second or child in above_second}
        if to_first - to_second and to_second - to_first:
            return node
    return None

"""The one walk over PyTorch's nodes, on graphs that are small enough to number by hand."""

import torch

from gradsan._model.edges import parents_of, reachable
from gradsan._torch.walk import walk


def diamond():
    x = torch.ones(2, requires_grad=True)
    shared = x.sin()
    return x, shared, shared * shared + shared * torch.ones(2)


def test_each_node_is_numbered_once_and_each_edge_is_kept():
    x, shared, total = diamond()
    graph = walk([total.grad_fn])
    assert graph.children == [(1, 2), (3, 3), (3,), (4,), ()]
    assert graph.inner == [0, 1, 2, 3]
    assert list(graph.leaves) == [4] and graph.leaves[4] is x
    assert graph.nodes[3] is shared.grad_fn
    assert graph.numbers == {node: number for number, node in enumerate(graph.nodes)}


def test_roots_may_repeat_or_be_missing():
    _, shared, total = diamond()
    assert walk([total.grad_fn, None, shared.grad_fn, total.grad_fn]).roots == [0, 1, 0]
    assert walk([None]).nodes == []


def test_edges_are_followed_both_ways():
    children = walk([diamond()[2].grad_fn]).children
    assert reachable([2], children) == {2, 3, 4}
    assert reachable([3], parents_of(children)) == {0, 1, 2, 3}
    assert reachable([0], children, stop={3}) == {0, 1, 2}

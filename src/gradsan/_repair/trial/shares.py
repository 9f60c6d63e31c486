"""The account of each leaf in a frozen run: what each pass added to its gradient, and which updates applied that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from gradsan._repair.trial.measuring import measure
from gradsan._repair.trial.record import LeafHistory, Share, Term
from gradsan._torch import private
from gradsan._watch.graph import LiveGraph

Leaves = Sequence[tuple[Tensor, LeafHistory]]
_TERM = "gradsan.term"  # our key in a node's `metadata`


@contextlib.contextmanager
def recorded(leaves: Leaves, index: int) -> Iterator[None]:
    """Enter what the pass with this index, which runs inside the block, adds to the leaves' gradients."""
    with private.unobserved():
        _note_clearing(leaves)
        earlier = [None if leaf.grad is None else leaf.grad.detach().clone() for leaf, _ in leaves]
    yield
    with private.unobserved():
        for (leaf, history), before in zip(leaves, earlier, strict=True):
            if leaf.grad is None:
                continue
            after = leaf.grad.detach()
            added = measure(after if before is None else after - before, index + 1)
            if added is not None and added.norm != 0:
                history.shares.append(Share(index, added))


def apply(leaves: Leaves, update: int) -> None:
    """The update with this index applies all that the leaves' gradients hold."""
    _note_clearing(leaves)
    for _, history in leaves:
        for share in _standing(history):
            share.updates += (update,)


def _note_clearing(leaves: Leaves) -> None:
    for leaf, history in leaves:
        standing = _standing(history)
        if not standing:
            continue
        gradient = measure(leaf.grad, 0)
        if gradient is None or gradient.norm == 0:
            for share in standing:
                share.cleared = True


def _standing(history: LeafHistory) -> list[Share]:
    return [share for share in history.shares if not share.cleared]


def terms(graph: LiveGraph, index: int) -> frozenset[Term]:
    """The summands of the loss of the pass with this index, whatever their weights. A later pass knows them again."""
    stack = [root for root in graph.roots if graph.shapes(root) in ([()], [(1,)])]
    seen = set(graph.leaves)
    found = set()
    while stack:
        node = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        children = graph.children[node]
        operation = graph.operation(node)
        if operation in ("Add", "Sub") or (operation in ("Mul", "Div", "Neg") and len(children) == 1):
            stack += children
        else:
            found.add(graph.raw[node].metadata.setdefault(_TERM, (index, node)))
    return frozenset(found)

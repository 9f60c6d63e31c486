"""Keep a deep graph that we have looked at from overflowing the stack when it dies.

PyTorch destroys a graph in a loop, but only those of its nodes that Python has never seen. In recent releases
a node keeps its Python object for good, and a chain of such nodes is destroyed by recursion: reading
`grad_fn` or `next_functions` along some tens of thousands of them ends in a segmentation fault later on.

So some of the nodes that we see get a stop: a second reference to the node's own children, which is given up
in a loop. The node holds those children anyway, so nothing lives longer. Stops are placed at random, since any
fixed pattern would miss a whole chain in some graph.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Collection
from typing import Any

_KEY = "gradsan.stop"
_SPACING = 64  # nodes from one stop to the next, on average
_SHALLOW = 1000  # a whole graph of fewer nodes needs none
_random = random.Random(0)  # not the program's stream


class _Cascade(threading.local):
    waiting: list[object] | None = None


class Stop:
    _children: object = None  # for one whose `__init__` a signal handler has cut short
    _cascade = _Cascade()  # not a global, which is gone when the last graphs die at exit

    def __init__(self, children: object) -> None:
        self._children = children

    def __del__(self) -> None:
        cascade, batch = self._cascade, [self._children]
        self._children = None
        if cascade.waiting is not None:
            cascade.waiting += batch
            return
        cascade.waiting = batch
        try:
            while batch:
                batch.pop()
        finally:
            cascade.waiting = None


def seen(node: Any) -> Any:
    """Due for each `grad_fn` that is read outside a walk. Returns the node."""
    if node is not None and _random.random() * _SPACING < 1:
        _place_stop(node)
    return node


def walked(nodes: Collection[Any], is_whole: bool = True) -> None:
    """Due after a walk, with all the nodes that it met. Few may be a part of a deep graph, unless it `is_whole`."""
    if not is_whole:
        for node in nodes:
            seen(node)
    elif len(nodes) > _SHALLOW:
        for node in _random.choices(list(nodes), k=len(nodes) // _SPACING):
            _place_stop(node)


def _place_stop(node: Any) -> None:
    if _KEY not in node.metadata:
        node.metadata[_KEY] = Stop(node.next_functions)

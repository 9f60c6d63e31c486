"""What a loss is made of, and which leaves it is meant to train."""

from __future__ import annotations

from gradsan._model.events import Leaf, OptimizerRecord
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.graph import VIEWS, Graph

_JOINING = frozenset({"Add", "Sub", "Rsub", "Stack", "Cat"})
_SCALING = frozenset({"Neg", "Sum", "Mean", "Mul", "Div", "ToCopy", "Clone"}) | VIEWS


def terms(graph: Graph) -> set[int]:
    """The nodes that enter the loss through nothing but sums and constant factors."""
    found = set(graph.roots)
    stack = list(found)
    while stack:
        node = stack.pop()
        operation, children = graph.operation(node), graph.children[node]
        if operation in _JOINING or (operation in _SCALING and len(children) == 1):
            stack += [child for child in children if child not in found]
            found.update(children)
    return found


def optimizers_of(leaves: list[Leaf]) -> set[OptimizerRecord]:
    return {optimizer for leaf in leaves for optimizer in leaf.optimizers if optimizer.ref() is not None}


def wanted(view: BackwardView, fresh: set[int]) -> set[int]:
    """The leaves whose gradient from this pass is of use. `fresh` are the nodes of its own iteration.

    A gradient that `zero_grad` discards, or that strays into another optimizer's parameters, is not.
    """
    call = view.run.call
    began = call.first.seq if call.first else 0
    served = set(call.trains)
    if not served:
        everyone = optimizers_of(list(view.leaves.values()))
        served = optimizers_of([leaf for node, leaf in view.leaves.items() if node in fresh])
        served |= {optimizer for optimizer in everyone if optimizer.last is None or optimizer.last.seq >= began}
        served = served or everyone

    def is_wanted(leaf: Leaf) -> bool:
        by_hand = leaf.update is not None and leaf.update.optimizer is None and leaf.update.seq >= began
        return (
            leaf.target
            or by_hand
            or (leaf.grad_read >= 0 and not leaf.optimizers)
            or not served.isdisjoint(leaf.optimizers)
        )

    return {node for node, leaf in view.leaves.items() if is_wanted(leaf)} | (
        {node for node in view.targets if node in view.leaves}
    )

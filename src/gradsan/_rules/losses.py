"""What a loss is made of, and which leaves it is meant to train."""

from __future__ import annotations

from gradsan._watch.evidence import Leaf, Trainer
from gradsan._watch.graph import VIEWS, Graph
from gradsan._watch.look import Look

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


def trainers_of(leaves: list[Leaf]) -> set[Trainer]:
    return {trainer for leaf in leaves for trainer in leaf.trainers if trainer.ref() is not None}


def wanted(look: Look, fresh: set[int]) -> set[int]:
    """The leaves whose gradient from this pass is of use. `fresh` are the nodes of its own iteration.

    A gradient that `zero_grad` discards, or that strays into another optimizer's parameters, is not.
    """
    loop = look.run.loop
    began = loop.first.seq if loop.first else 0
    served = set(loop.trains)
    if not served:
        everyone = trainers_of(list(look.leaves.values()))
        served = trainers_of([leaf for node, leaf in look.leaves.items() if node in fresh])
        served |= {trainer for trainer in everyone if trainer.last is None or trainer.last.seq >= began}
        served = served or everyone

    def is_wanted(leaf: Leaf) -> bool:
        by_hand = leaf.update is not None and leaf.update.trainer is None and leaf.update.seq >= began
        return (
            leaf.target
            or by_hand
            or (leaf.grad_read >= 0 and not leaf.trainers)
            or not served.isdisjoint(leaf.trainers)
        )

    return {node for node, leaf in look.leaves.items() if is_wanted(leaf)} | (
        {node for node in look.targets if node in look.leaves}
    )

"""What a loss is made of, and which leaves it is meant to train."""

from __future__ import annotations

from gradsan._model import parameters
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Leaf, OptimizerRecord
from gradsan._model.graph import Graph
from gradsan._model.operations.nodes import JOINING_NODES, SCALING_NODES
from gradsan._source.naming import Naming

# The loss's name is looked for so many operations back, as in `(loss / n).mean().backward()`, among so many at each.
_NAMING_DEPTH = 4
_NAMING_WIDTH = 8


def name_of(names: Naming, view: BackwardView) -> str | None:
    """What the loss was assigned to; or the variable that it was made from, in the call itself."""
    ops, mentioned = view.loss_ops, None
    for _ in range(_NAMING_DEPTH):
        for op in ops:
            named = names.assigned(op.site, hint=view.site)
            if named.store and (mentioned is None or named.name in mentioned):
                return named.name
        mentioned = names.differentiated(view.site)
        ops = [source for op in ops for source in op.inputs if source.live][:_NAMING_WIDTH]
    return None


def terms(graph: Graph) -> set[int]:
    """The nodes that enter the loss through nothing but sums and constant factors."""
    found = set(graph.roots)
    stack = list(found)
    while stack:
        node = stack.pop()
        operation, children = graph.operation(node), graph.children[node]
        if operation in JOINING_NODES or (operation in SCALING_NODES and len(children) == 1):
            stack += [child for child in children if child not in found]
            found.update(children)
    return found


def wanted(view: BackwardView, fresh: set[int]) -> set[int]:
    """The leaves whose gradient from this pass is of use. `fresh` are the nodes of its own iteration.

    A gradient that `zero_grad` discards, or that strays into another optimizer's parameters, is not.
    """
    call = view.run.call
    began = call.first.seq if call.first else 0
    served = call.trains or _probably_served(view, fresh, began)

    def is_wanted(leaf: Leaf) -> bool:
        by_hand = leaf.update is not None and leaf.update.optimizer is None and leaf.update.seq >= began
        is_read = parameters.gradient_is_read(leaf) and not leaf.optimizers
        return leaf.target or by_hand or is_read or not served.isdisjoint(leaf.optimizers)

    return {node for node, leaf in view.leaves.items() if is_wanted(leaf) or node in view.targets}


def _probably_served(view: BackwardView, fresh: set[int], began: int) -> set[OptimizerRecord]:
    """Before any update has applied the call's gradients. An optimizer that last stepped before its loop is done."""
    everyone = parameters.optimizers_of(view.leaves.values())
    active = {optimizer for optimizer in everyone if optimizer.last is None or optimizer.last.seq >= began}
    return (parameters.optimizers_of(view.leaves_among(fresh)) | active) or everyone

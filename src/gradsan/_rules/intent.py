"""Whether a parameter that no optimizer holds is meant to train, or is a fixed part such as a teacher."""

from __future__ import annotations

from gradsan._kinds.untrained_parameter import Intent
from gradsan._model import parameters
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Leaf
from gradsan._model.operations.nodes import COMPARING_NODES
from gradsan._model.operations.values import LOADING, RANDOM_FILLS

# A target is compared in a few terms of the loss. A part that meets the trained one more often is a part of the model.
_MOST_MEETINGS = 32


def meant_to_train(view: BackwardView, nodes: list[int]) -> dict[Intent, list[int]]:
    """Those of the leaves' nodes for which something shows it, by what does."""
    if _have_master_copies(view, nodes):
        return {Intent.MASTER_COPIES: nodes}
    found: dict[Intent, list[int]] = {}
    trains_a_model = any(parameters.is_trained(leaf) and _is_in_a_module(leaf) for leaf in view.reached.values())
    for node in nodes:
        if (intent := _intent(view, view.leaves[node], trains_a_model)) is not None:
            found.setdefault(intent, []).append(node)
    for intent in (Intent.FRESH, Intent.TRAINING_MODE, Intent.PLAIN_LIST, Intent.UNREGISTERED):
        if intent in found and _only_make_a_target(view, found[intent]):
            del found[intent]
    return found


def _have_master_copies(view: BackwardView, nodes: list[int]) -> bool:
    """Whether the program reads these gradients, and an optimizer trains like tensors that backward never reaches."""
    leaves = view.leaves_among(nodes)
    if not all(parameters.gradient_is_read(leaf) and not parameters.has_moved(leaf) for leaf in leaves):
        return False
    sizes = sorted(leaf.values for leaf in leaves)
    for optimizer in list(view.timeline.optimizers.values()):
        copies = [leaf for leaf in optimizer.leaves if leaf.has_applied_flow and not parameters.has_had_gradient(leaf)]
        if copies and sorted(leaf.values for leaf in copies) == sizes:
            return True
    return False


def _intent(view: BackwardView, leaf: Leaf, trains_a_model: bool) -> Intent | None:
    if not (leaf.parameter or _is_attribute_of_module(leaf)) or not leaf.has_flowed or parameters.has_moved(leaf):
        return None
    optimizers = list(view.timeline.optimizers.values())
    if optimizers and all(optimizer.frozen and not optimizer.leaves for optimizer in optimizers):
        return Intent.ONLY_FROZEN_ARE_HELD
    if not trains_a_model:
        return None  # where only an input is optimised, the whole model is a fixed part
    # A gate whose gradient is read measures importance. It starts at a constant, as no layer that is to learn does.
    if parameters.gradient_is_read(leaf) and not is_random(leaf):
        return None
    if leaf.was_frozen:
        return Intent.UNFROZEN
    if leaf.in_eval or _is_loaded(leaf):
        return None
    if leaf.made is None:  # before the watch began, or between two windows
        return Intent.TRAINING_MODE if _is_in_a_module(leaf) else None
    if not leaf.parameter:
        return Intent.UNREGISTERED
    return Intent.PLAIN_LIST if is_in_plain_list(leaf) else Intent.FRESH


def is_in_plain_list(leaf: Leaf) -> bool:
    return any(holders.is_hidden_from_module(key) for holders, key in leaf.sightings[:1])


def _is_attribute_of_module(leaf: Leaf) -> bool:
    return any(key in holders.plain_tensors for holders, key in leaf.sightings[:1])


def _is_in_a_module(leaf: Leaf) -> bool:
    return any(path.has("member") for path in parameters.first_names(leaf))


def _is_loaded(leaf: Leaf) -> bool:
    """Whether its values were seen to be loaded or copied, and not initialised."""
    return (leaf.filled_by or (leaf.made.name if leaf.made else None)) in LOADING


def is_random(leaf: Leaf) -> bool:
    return (leaf.filled_by or (leaf.made.name if leaf.made else "")).strip("_") in RANDOM_FILLS


def _only_make_a_target(view: BackwardView, nodes: list[int]) -> bool:
    """Whether what the leaves compute meets the trained part only where a loss compares the two."""
    graph = view.graph
    trained = graph.above(node for node, leaf in view.leaves.items() if parameters.is_trained(leaf))
    apart = graph.above(nodes, stop=trained)
    meetings = {parent for node in apart for parent in graph.parents[node] if parent in trained}

    def compares(node: int) -> bool:
        operation = graph.operation(node)
        with_log_probabilities = any(graph.operation(child) == "LogSoftmax" for child in graph.children[node])
        return operation in COMPARING_NODES or (operation == "Mul" and with_log_probabilities)

    if len(meetings) > _MOST_MEETINGS:
        return False
    # A loss of several steps, such as `kl_div`, meets the target more than once.
    first_meetings = [node for node in meetings if graph.below([node]).isdisjoint(meetings - {node})]
    return all(map(compares, first_meetings))

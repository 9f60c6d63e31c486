"""What is known of PyTorch's operations, by name, for `run` and `check` alike.

    values    what a function makes of its argument's values, memory and graph
    queries   the functions that only ask a tensor about itself
    saving    what a function keeps for backward
    losses    the parts that functions play on the way to a loss
    ranges    which functions can make a value that is not finite
    layers    the modules of `torch.nn`
    nodes     autograd's nodes

A function goes by its own name, such as `log_softmax`. The tables that the rules of `run` read are offered here too.
"""

from gradsan._model.operations.layers import RECURRENT_PREFIXES
from gradsan._model.operations.losses import ADDING, CLASS_LOSSES, CONSTANT_MAKING, SCALING, WEIGHTING
from gradsan._model.operations.nodes import (
    ALWAYS_FLAT_NODES,
    AVERAGING_NODES,
    JOINING_NODES,
    PARTLY_FLAT_NODES,
    PRODUCT_NODES,
    SCALING_NODES,
    SINGULAR_NODES,
    SLICE_ASSIGNMENT_NODE,
    SOFTMAX_NODES,
    STEEP_NODES,
    VANISHING_NODES,
    VIEW_NODES,
    Flatness,
    Singularity,
    forward_function,
)
from gradsan._model.operations.ranges import DIVISIONS, FILLS, NEED_POSITIVE, NEED_UNIT_RANGE, SOFTMAXES, SPREADS
from gradsan._model.operations.values import CASTS, HIDDEN_WRITERS, TO_NUMPY, VALUE_KEEPING

__all__ = [
    "ADDING",
    "ALWAYS_FLAT_NODES",
    "AVERAGING_NODES",
    "CASTS",
    "CLASS_LOSSES",
    "CONSTANT_MAKING",
    "DIVISIONS",
    "FILLS",
    "HIDDEN_WRITERS",
    "JOINING_NODES",
    "NEED_POSITIVE",
    "NEED_UNIT_RANGE",
    "PARTLY_FLAT_NODES",
    "PRODUCT_NODES",
    "RECURRENT_PREFIXES",
    "SCALING",
    "SCALING_NODES",
    "SINGULAR_NODES",
    "SLICE_ASSIGNMENT_NODE",
    "SOFTMAXES",
    "SOFTMAX_NODES",
    "SPREADS",
    "STEEP_NODES",
    "TO_NUMPY",
    "VALUE_KEEPING",
    "VANISHING_NODES",
    "VIEW_NODES",
    "WEIGHTING",
    "Flatness",
    "Singularity",
    "forward_function",
]

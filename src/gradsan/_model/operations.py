"""What is known of PyTorch's operations, by name.

A function goes by its own name, such as `log_softmax`. A node goes by its class less `Backward0`, such as `LogSoftmax`.
"""

from __future__ import annotations

from enum import Enum, auto


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Functions

ADDING = _names("add add_ sub sub_ __rsub__ __radd__ __iadd__")
# On the way from a term to the loss, these only change its weight or its type.
SCALING = _names("mul mul_ div div_ neg __rmul__ mean sum stack float to")
# The result has the values of the argument, and may be the argument itself.
CASTS = _names("to cuda cpu float double half bfloat16 type type_as clone")
# The result has the values of the argument, be it a copy or not.
VALUE_KEEPING = _names("clone detach data cpu to")
TO_NUMPY = _names("numpy __array__")
# A derivative that passes through one of these is meant as a constant, as a direction of attack is.
CONSTANT_MAKING = _names("sign detach data")
# A derivative that is given to one of these serves as a weight or as an input, and not as a term of the loss.
WEIGHTING = _names("mul div linear conv2d")
RECURRENT_PREFIXES = ("lstm", "gru", "rnn")
# These change an argument in place, and have no option not to.
HIDDEN_WRITERS = _names("batch_norm embedding broadcast")
# These put infinities in on purpose, as masks.
FILLS = _names("full full_like new_full masked_fill fill setitem where tensor")
SOFTMAXES = _names("softmax log_softmax logsumexp")
NEED_POSITIVE = _names("log log2 log10 sqrt rsqrt")
NEED_UNIT_RANGE = _names("acos asin atanh arccos arcsin arctanh")
DIVISIONS = _names("div truediv true_divide divide rdiv rtruediv reciprocal")
SPREADS = _names("std var std_mean var_mean")
# These average over the targets that count.
CLASS_LOSSES = _names("cross_entropy nll_loss")

# Nodes

# The result is a window on the argument, and so follows its changes.
VIEW_NODES = _names(
    """Alias AsStrided Diagonal Expand Permute ReshapeAlias Select Slice Split SplitWithSizes Squeeze T Transpose Unbind
    Unfold Unsqueeze View"""
)
JOINING_NODES = _names("Add Sub Rsub Stack Cat")
# With a single child, these only change a term's weight, shape or type.
SCALING_NODES = _names("Neg Sum Mean Mul Div ToCopy Clone") | VIEW_NODES
AVERAGING_NODES = _names("Mean MseLoss NllLoss")
PRODUCT_NODES = _names("Mm Addmm Bmm Convolution")
SOFTMAX_NODES = _names("Softmax LogSoftmax")
# A loss that ends in one of these is exactly zero if it compares a tensor with itself, or is multiplied by zero.
VANISHING_NODES = _names("Mul MseLoss Sub")
# The node of an assignment to a slice. It saves values, and does not show them.
SLICE_ASSIGNMENT_NODE = "CopySlices"


class Singularity(Enum):
    """Where a derivative is infinite although the result is finite."""

    ZERO = auto()
    ORIGIN = auto()
    ENDS_OF_RANGE = auto()
    EQUAL_VALUES = auto()
    EQUAL_EIGENVALUES = auto()
    ZERO_DIVISOR = auto()


SINGULAR_NODES = {
    **dict.fromkeys(_names("Sqrt Rsqrt Pow Log Log2 Log10 Reciprocal Xlogy"), Singularity.ZERO),
    **dict.fromkeys(_names("Norm LinalgVectorNorm Hypot Atan2 Angle Cdist"), Singularity.ORIGIN),
    **dict.fromkeys(_names("Acos Asin Atanh Acosh Erfinv Logit"), Singularity.ENDS_OF_RANGE),
    **dict.fromkeys(_names("Std StdMean"), Singularity.EQUAL_VALUES),
    **dict.fromkeys(_names("LinalgSvd LinalgEigh LinalgEig"), Singularity.EQUAL_EIGENVALUES),
    "Div": Singularity.ZERO_DIVISOR,
}
# The derivative overflows for arguments of ordinary size.
STEEP_NODES = _names("Exp Expm1 Log1p Cosh Sinh Tan Prod Logsumexp KlDiv CtcLoss")


class Flatness(Enum):
    """Why an operation can pass no gradient on."""

    STEPS = auto()  # it is constant between its steps
    STRAIGHT = auto()  # it is the derivative of a function that is straight on either side of a bend
    ONE_LOGIT = auto()  # it normalises a single value
    SATURATED = auto()
    CLAMPED = auto()
    OFF = auto()  # it is zero for negative arguments
    ZERO_FACTORS = auto()  # each factor of a product is zero
    ZERO_LOSS = auto()
    UNKNOWN = auto()


# These pass no gradient on, whatever they are given.
ALWAYS_FLAT_NODES = {
    **dict.fromkeys(_names("Round Floor Ceil Trunc Sign Sgn Bernoulli"), Flatness.STEPS),
    **dict.fromkeys(_names("ThresholdBackward LeakyReluBackward HardtanhBackward"), Flatness.STRAIGHT),
}
PARTLY_FLAT_NODES = {
    **dict.fromkeys(_names("Sigmoid Tanh Softmax Exp Hardsigmoid"), Flatness.SATURATED),
    **dict.fromkeys(_names("Clamp ClampMin ClampMax Hardtanh"), Flatness.CLAMPED),
    **dict.fromkeys(_names("Relu Threshold"), Flatness.OFF),
}


def forward_function(node: str) -> str:
    """What the program called to get this node. For a derivative's node, that is the operation it stems from."""
    if node == "ThresholdBackward":
        return "relu"
    return node.removesuffix("Backward").lower()

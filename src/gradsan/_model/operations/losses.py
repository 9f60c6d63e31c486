"""The parts that functions play on the way from a term or a derivative to the loss."""

from gradsan._model.operations.spelling import name_set
from gradsan._model.operations.values import DETACHING

ADDING = name_set("add add_ sub sub_ __rsub__ __radd__ __iadd__")
# On the way from a term to the loss, these only change its weight or its type.
SCALING = name_set("mul mul_ div div_ neg __rmul__ mean sum stack float to")
# A derivative that passes through one of these is meant as a constant, as a direction of attack is.
CONSTANT_MAKING = DETACHING | {"sign"}
# A derivative that is given to one of these serves as a weight or as an input, and not as a term of the loss.
WEIGHTING = name_set("mul div linear conv2d")
# These average over the targets that count.
CLASS_LOSSES = name_set("cross_entropy nll_loss")
# These set one tensor against another.
COMPARISONS = name_set(
    "sub __sub__ subtract sub_ mse_loss l1_loss smooth_l1_loss dist allclose equal isclose lerp_ add_"
)

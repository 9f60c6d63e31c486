"""What torch's Python code calls the tensors over which it raises."""

from __future__ import annotations

from typing import Any

from gradsan._model.errors import Detail, Error, error_in

# The variable with the tensor that is refused.
_REFUSED: dict[Error | None, str] = {
    Error.PARAMETER_ASSIGNED: "value",
    Error.TO_NUMPY: "self",
    Error.DEEP_COPIED: "self",
    Error.SERIALIZED: "tensor",
    Error.HOOK_UNTRACKED: "self",
    Error.NOT_FLOATING: "data",
    Error.NOT_SCALAR: "out",
    Error.NOT_REAL: "out",
    Error.SEED_SHAPE: "out",
    Error.SPARSE_GRADIENT: "p",
    Error.DENSE_GRADIENT: "p",
    Error.HALF_GRADIENTS: "param",
}
# The one with the gradient that the program has offered for it.
GRADIENT_VARIABLE = "grad"


def refused_variable(text: str) -> str:
    return _REFUSED.get(error_in(text)) or Detail.CONSTANT_ARGUMENT.of(text)


def is_once_differentiable(backward: Any) -> bool:
    while (code := getattr(backward, "__code__", None)) is not None:
        if code.co_qualname.startswith("once_differentiable."):
            return True
        backward = getattr(backward, "__wrapped__", None)
    return False

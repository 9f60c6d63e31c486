"""What torch's Python code calls the tensors over which it raises."""

from __future__ import annotations

from typing import Any

from gradsan._model.errors import Error

# The variable with the tensor that is refused, and the one with the gradient that was offered for it.
_VARIABLES: dict[Error | None, tuple[str, str]] = {}


def variables_of(error: Error | None) -> tuple[str, str]:
    return _VARIABLES.get(error, ("", ""))


def is_once_differentiable(backward: Any) -> bool:
    while (code := getattr(backward, "__code__", None)) is not None:
        if code.co_qualname.startswith("once_differentiable."):
            return True
        backward = getattr(backward, "__wrapped__", None)
    return False

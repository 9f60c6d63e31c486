"""What each torch function means to the watcher, judged once from its name."""

from __future__ import annotations

from dataclasses import dataclass

from gradsan._model.events import Cut
from gradsan._model.operations.losses import COMPARISONS
from gradsan._model.operations.queries import PASSIVE, SILENT, TENSOR_PROPERTIES
from gradsan._model.operations.ranges import HARMLESS
from gradsan._model.operations.values import CUTS, FROM_NUMBERS, IN_PLACE_OPERATORS, LIKE_ANOTHER

_MOST_ROLES = 10_000  # torch has fewer functions; a program that makes new ones all the time must not fill the memory
_VALUED = {**dict.fromkeys(LIKE_ANOTHER, slice(1)), "new_tensor": slice(1, None)}


@dataclass(frozen=True, slots=True)
class Role:
    name: str
    passive: bool
    silent: bool  # passive, and sure never to warn
    writes: bool
    cut: Cut | None
    valued: slice | None  # the tensors whose values it uses, if others give only a shape, a type or a device
    compares: bool
    risky: bool
    from_numbers: bool
    ordinary: bool  # it computes a new tensor from the values of its arguments


class _Roles(dict[object, Role]):
    def __missing__(self, function: object) -> Role:
        if len(self) > _MOST_ROLES:
            self.clear()
        role = self[function] = _judge(function)
        return role


ROLES = _Roles()  # by function


def _judge(function: object) -> Role:
    name = str(getattr(function, "__name__", "")).split(".")[0]
    passive = name in PASSIVE or name.startswith(("is_", "_record_function"))
    if name in ("__get__", "__set__", "__delete__"):
        attribute = str(getattr(getattr(function, "__self__", None), "__name__", ""))
        passive = attribute not in TENSOR_PROPERTIES if name == "__get__" else attribute != "data"
        name = attribute if name == "__get__" else f"set {attribute}"
    underscored = name.endswith("_") and not name.endswith("__") and name not in ("requires_grad_", "detach_")
    writes = underscored or name in IN_PLACE_OPERATORS or name == "set data"
    shape_only = name.endswith("_like") or (name.startswith("new") and name != "new_tensor") or name == "grad"
    return Role(
        name=name,
        passive=passive,
        silent=name in SILENT and passive,
        writes=writes,
        cut=CUTS.get(name),
        valued=slice(0) if shape_only else _VALUED.get(name),
        compares=name in COMPARISONS,
        risky=name.strip("_") not in HARMLESS and name != "set data",
        from_numbers=name in FROM_NUMBERS,
        ordinary=not (passive or writes or shape_only or name in CUTS or name == "_set_grad_enabled"),
    )

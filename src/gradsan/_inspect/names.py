"""The caller's own names for tensors and modules."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any

from torch import Tensor

from gradsan._watch.census import Census, Path, variables
from gradsan._watch.sites import Sites, is_library

_BUDGET = 50_000  # objects
_ECHOES = ("_", "Out")  # where prompts keep earlier results


class Names:
    """It holds the live tensors, so it must not outlive the call that asks."""

    def __init__(self) -> None:
        frames = Sites(None).frames(sys._getframe())
        own = [frame for frame in frames[1:] if not is_library(frame.f_code.co_filename)]
        self._census = Census([*frames[:1], *own], _BUDGET, [*map(_passed_over, [*frames[:1], *own])])

    @property
    def tensors(self) -> list[Tensor]:
        return self._census.tensors

    def of(self, thing: object) -> str | None:
        paths = self._census.holders.paths(id(thing))
        return str(min(paths, key=_rank)) if paths else None


def _passed_over(frame: FrameType) -> dict[str, Any]:
    """The census spares a function that may use `locals()`. Here the program has asked for names."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or variables(frame):
        return {}
    snapshot = frame.f_locals
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    found = {name: value for name, value in snapshot.items() if name in own and name.isidentifier()}
    # Before Python 3.13 the frame keeps this copy. Empty it, unless the program or a debugger holds it too.
    if type(snapshot) is dict and frame.f_trace is None and sys.getrefcount(snapshot) <= 3:
        for name in own:
            snapshot.pop(name, None)
    return found


def _rank(path: Path) -> tuple[bool, bool, int]:
    root = path.steps[0].text
    return root in _ECHOES or root.lstrip("_").isdigit() or root == "_oh", not path.has("member"), len(path.steps)

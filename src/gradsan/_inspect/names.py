"""The caller's own names for tensors and modules."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any

from torch import Tensor

from gradsan._model.paths import best
from gradsan._ownership.code import is_library
from gradsan._watch.heap_search import HeapSearch, variables
from gradsan._watch.sites import Sites

# The search for names looks at this many objects, which keeps it quick enough for a prompt.
_BUDGET = 50_000
# The frame, the variable that reads the copy of its locals, and the argument of `getrefcount` each refer to that copy.
_OWN_REFERENCES = 3


class Names:
    """It holds the live tensors, so it must not outlive the call that asks."""

    def __init__(self) -> None:
        frames = Sites(None).frames(sys._getframe())
        own = [frame for frame in frames[1:] if not is_library(frame.f_code.co_filename)]
        searched = [*frames[:1], *own]
        self._heap = HeapSearch(searched, _BUDGET, [_passed_over(frame) for frame in searched])

    @property
    def tensors(self) -> list[Tensor]:
        return self._heap.tensors

    def of(self, thing: object) -> str | None:
        paths = self._heap.holders.paths(id(thing))
        return str(best(paths)) if paths else None


def _passed_over(frame: FrameType) -> dict[str, Any]:
    """The locals of a function that may use `locals()`, which the search skips unless names are asked for."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or variables(frame):
        return {}
    snapshot = frame.f_locals
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    found = {name: value for name, value in snapshot.items() if name in own and name.isidentifier()}
    # Before Python 3.13 the frame keeps this copy. Empty it, unless the program or a debugger holds it too.
    if type(snapshot) is dict and frame.f_trace is None and sys.getrefcount(snapshot) <= _OWN_REFERENCES:
        for name in own:
            snapshot.pop(name, None)
    return found

"""Find the lines that fill a data set: they make thousands of tensors out of plain numbers, while no graph is built.

Such a tensor comes from no other, so it is no link in any chain that a rule follows. The first ones of a line are on
the tape, and the rest are as if they had been loaded from a file.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import FrameType
from typing import Any

from gradsan._model.operations.values import COPYING_FUNCTIONS
from gradsan._ownership.code import is_hidden
from gradsan._torch.private import sequence_nr
from gradsan._watch import tensors
from gradsan._watch.roles import Role

_TAPED = 2000  # calls of each line; a model's own lines make fewer parameters
_PLAIN_KEYWORDS = frozenset({"dtype", "device", "generator"})


class DataLines:
    def __init__(self) -> None:
        self._calls: dict[tuple[int, int], int] = {}  # by the id of the code, and the offset in it
        self._nodes = -1  # how many had been built when the counting began

    def is_routine(self, role: Role, args: tuple[Any, ...], kwargs: Mapping[str, Any], frame: FrameType) -> bool:
        """Count a call of a function that makes a tensor out of numbers, and say whether it may stay off the tape."""
        if kwargs and not _PLAIN_KEYWORDS.issuperset(kwargs):
            return False
        if role.name in COPYING_FUNCTIONS and tensors.tensors_in(args):
            return False
        nodes = sequence_nr()
        if nodes != self._nodes:
            self._nodes = nodes
            self._calls.clear()
        key = id(frame.f_code), frame.f_lasti
        calls = self._calls.get(key, 0)
        if calls == _TAPED:
            return True
        if not is_hidden(frame.f_code):  # torch's own lines make the parameters of all layers
            self._calls[key] = calls + 1
        return False

"""Find the program's lists that grow in every iteration, and take the old items out of some, to see if they matter."""

from __future__ import annotations

import gc
from collections import deque
from dataclasses import dataclass
from typing import Any

from gradsan._repair.trial.record import Reference, Run


@dataclass
class _Growing:
    items: list[Any] | deque[Any]
    length: int
    growth: int = 0  # by how many items it grew in the first iteration that was measured


class GrowingLists:
    def __init__(self, run: Run, reference: Reference) -> None:
        self._run = run
        self._reference = reference
        self._lists: list[_Growing] | None = None
        gc.freeze()  # This hides from the search all that exists before the program starts.

    def measure(self) -> None:
        """Call this once in each iteration."""
        if self._lists is None:
            self._lists = [_Growing(one, len(one)) for one in gc.get_objects() if _is_the_programs_list(one)]
            return
        self._lists = [one for one in self._lists if len(one.items) > one.length]
        for one in self._lists:
            one.growth = one.growth or len(one.items) - one.length
            if one.growth in self._reference.trimmed:
                for _ in range(one.length):
                    del one.items[0]
            one.length = len(one.items)
        self._run.growths = [one.growth for one in self._lists]


def _is_the_programs_list(value: Any) -> bool:
    if type(value) not in (list, deque) or not value:
        return False
    return not str(type(value[-1]).__module__).startswith("gradsan.")

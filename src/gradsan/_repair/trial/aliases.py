"""Other names for a function, such as the `open` that numpy and bz2 put aside when they were imported."""

from __future__ import annotations

import functools
import gc
import sys
from typing import Any, NamedTuple


class Alias(NamedTuple):
    table: dict[Any, Any]  # a module's globals, or any other dictionary
    key: object


def aliases_of(functions: tuple[object, ...]) -> list[Alias]:
    """The search goes through the whole heap, so it is repeated only after more modules have been imported."""
    return _search(functions, len(sys.modules))


@functools.lru_cache(maxsize=1)
def _search(functions: tuple[object, ...], modules: int) -> list[Alias]:
    wanted = set(map(id, functions))
    found = []
    for table in gc.get_referrers(*functions):
        # Python caches the attributes of a class, so its dictionary must not be changed directly.
        if isinstance(table, dict) and "__module__" not in table:
            found += [Alias(table, key) for key, value in table.items() if id(value) in wanted]
    return found

"""Pair each value that a checkpoint would have saved with the one that backward gets in its place."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

Note = TypeVar("Note")


def follow(hooks: Any, saved: Callable[[Tensor], Note | None], used: Callable[[Note, Tensor], object]) -> None:
    """`hooks` are those of a checkpoint that is not reentrant. What `saved` returns is later given to `used`."""
    pack, unpack = hooks.pack_hook, hooks.unpack_hook
    notes: weakref.WeakKeyDictionary[object, Note] = weakref.WeakKeyDictionary()

    @functools.wraps(pack)  # torch 2.16 tells its own hooks from the program's by an attribute
    def pack_hook(tensor: Tensor) -> object:
        holder = pack(tensor)
        if (note := saved(tensor)) is not None:
            notes[holder] = note
        return holder

    def unpack_hook(holder: object) -> Any:
        tensor = unpack(holder)
        if (note := notes.pop(holder, None)) is not None:
            used(note, tensor)
        return tensor

    hooks.pack_hook, hooks.unpack_hook = pack_hook, unpack_hook

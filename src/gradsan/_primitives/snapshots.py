"""Remembering a nest as it is now, including the arrays and other objects in it that hold no tensor.

Those objects are pickled, in memory. Unlike `copy.deepcopy`, that shows whether one has changed since, and lets a
model or an open file deep inside one stay itself.
"""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from gradsan._primitives import nests

_PROTOCOL = 4  # From 5 on, arrays are described by buffer objects, which would be taken for things to share.


def _can_be_copied(thing: object) -> bool:
    if isinstance(thing, Tensor) or nests.is_closed(thing):
        return False
    if type(thing) is object:  # A sentinel has nothing but its identity.
        return False
    if hasattr(type(thing), "__del__"):  # It owns a resource, which the end of a copy would release.
        return False
    try:
        recipe = thing.__reduce_ex__(_PROTOCOL)
    except Exception:  # Classes refuse with errors of all kinds.
        return False
    return not isinstance(recipe, str)  # A name stands for a global object.


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.shared: list[Any] = []
        self.visited: set[int] = set()

    def persistent_id(self, thing: object) -> int | None:
        if nests.is_atom(thing) or type(thing) in nests.PLAIN_CONTAINERS:
            return None
        self.visited.add(id(thing))
        if _can_be_copied(thing):
            return None
        self.shared.append(thing)
        return len(self.shared) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared

    def persistent_load(self, index: int) -> Any:
        return self._shared[index]


class Frozen:
    """The contents of an object at one moment. Parts that cannot be copied are `shared` with the original."""

    def __init__(self, thing: object) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        self.is_complete = True
        try:
            pickler.dump(thing)
        except Exception:  # It is nested too deep, say, or its class breaks the rules of pickling.
            self.is_complete = False
        self._data = file.getvalue()
        self.shared = pickler.shared
        self.part_ids = pickler.visited

    def equals(self, other: Frozen) -> bool:
        if not self.is_complete or not other.is_complete:
            return False
        return self._data == other._data and all(map(_same_part, self.shared, other.shared))

    def thawed(self) -> Any:
        return _Unpickler(self._data, self.shared).load()


def _same_part(first: object, second: object) -> bool:
    """Pickling may make new tensors and bound methods each time, as it does for the state of a torch.Generator."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and torch.equal(first, second)
    return isinstance(first, types.MethodType) and first == second


class Snapshot:
    """A nest as it was, whatever is done to the original afterwards. Each tensor is passed through `store`."""

    def __init__(self, nest: Any, store: Callable[[Tensor], Tensor]) -> None:
        self._nest = nests.mapped(nest, store)
        self._objects = []
        self._unchanged: dict[int, Frozen] = {}
        for thing in nests.objects(self._nest):
            frozen = Frozen(thing)
            if frozen.is_complete:
                self._objects.append(thing)
                self._unchanged[id(thing)] = frozen
        # Copies are made together, so that what two objects have in common, their copies have in common too.
        self._together = Frozen(self._objects) if self._objects else None

    def tensors(self) -> list[Tensor]:
        return nests.tensors(self._nest)

    def note_changes(self) -> None:
        """Stop handing out the objects that have changed by now, even if they should change back."""
        for thing in self._objects:
            frozen = self._unchanged.get(id(thing))
            if frozen is not None and not frozen.equals(Frozen(thing)):
                del self._unchanged[id(thing)]

    def constants(self) -> set[int]:
        """The ids of the unchanged objects that could be dict keys, and of their parts. Their identity may matter."""
        self.note_changes()
        found = set()
        for thing in self._objects:
            if type(thing).__hash__ is not None and id(thing) in self._unchanged:
                found |= self._unchanged[id(thing)].part_ids
        return found

    def restored(self) -> Any:
        """The nest, with the program's own objects where they are still as they were, and copies elsewhere.

        Its tensors and plain containers are the stored ones, and must not be written to.
        """
        self.note_changes()
        return self.copied(except_ids=self._unchanged.keys())

    def copied(self, except_ids: Collection[int] = ()) -> Any:
        """Like `restored`, with a copy of every object whose id is not given."""
        wanted = [index for index, thing in enumerate(self._objects) if id(thing) not in except_ids]
        if self._together is None or not wanted:
            return self._nest
        try:
            copies = self._together.thawed()
        except Exception as error:
            self.note_changes()
            if len(self._unchanged) == len(self._objects):
                return self._nest
            raise TypeError(
                "gradsan.tbptt needs the chunk or the state as it was, but an object in it cannot be unpickled, so no "
                "copy can be made: hold that data in tensors, arrays or lists"
            ) from error
        substitutes = {id(self._objects[index]): copies[index] for index in wanted}
        return nests.mapped(self._nest, lambda tensor: tensor, substitutes)

    def require_repeatable(self) -> None:
        """Refuse a nest that holds a generator or the like, which has been used up and could not be copied."""
        if self._together is None:
            return
        for thing in self._together.shared:
            if isinstance(thing, Iterator) and not isinstance(thing, io.IOBase):
                raise TypeError(
                    f"gradsan.tbptt must run earlier steps again, but their chunk or state holds a "
                    f"{type(thing).__name__}, which can be read only once: put its values in a list or a tensor"
                )

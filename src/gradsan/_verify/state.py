"""What a function can read besides its arguments: variables, attributes and random generators.

A snapshot holds references and no copies. It can say what has changed since, and put it back for a while.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsan._kinds.recompute_mismatch import Change, Generator
from gradsan._ownership.code import is_library
from gradsan._torch import private, random_state
from gradsan._torch.random_state import Stream

_MOST_OBJECTS = 20_000
_LONGEST_CONTAINER = 1000  # A longer one is data.
_LONGEST_VALUE = 30  # characters
_ABSENT = object()
# What every module has, such as its hooks, is torch's business. Only its mode and its tables are the program's.
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training", *private.MODULE_TABLES}
_PLAIN = (bool, int, float, str, type(None))


class _Slot(NamedTuple):
    """One variable, attribute or container."""

    path: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    is_container: bool = False  # Its value is then a list of its items.


class RandomStates:
    """The states of some random generators at one moment."""

    def __init__(self, streams: list[tuple[Generator, Stream]]) -> None:
        self.streams = streams
        self._states = [stream.get() for _, stream in streams]

    def moved(self) -> list[Generator]:
        pairs = zip(self.streams, self._states, strict=True)
        return [generator for (generator, stream), state in pairs if stream.has_left(state)]

    def rewind(self) -> None:
        for (_, stream), state in zip(self.streams, self._states, strict=True):
            stream.rewind(state)


class Snapshot:
    def __init__(self, roots: Iterable[tuple[str, object]]) -> None:
        """Each root comes with the name from which the paths through it start."""
        self.paths: dict[int, str] = {}  # of every tensor that was met, by its id
        self._slots: list[tuple[_Slot, Any]] = []
        self._streams = _global_streams()
        self._seen: dict[int, object] = {}
        self._queue = deque(roots)
        while self._queue and len(self._seen) < _MOST_OBJECTS:
            path, value = self._queue.popleft()
            if not isinstance(value, _PLAIN) and id(value) not in self._seen:
                self._visit(path, value)
        self._seen.clear()
        self._queue.clear()
        self.generators = self.generators_now()

    def changes(self) -> list[Change]:
        found = []
        for slot, then in self._slots:
            now = slot.read()
            if not _is_same(slot, then, now) and slot.path:
                is_plain = not slot.is_container and isinstance(then, _PLAIN) and isinstance(now, _PLAIN)
                found.append(Change(slot.path, *((_brief(then), _brief(now)) if is_plain else ())))
        return found

    def generators_now(self) -> RandomStates:
        return RandomStates(self._streams)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, all is as it was. Afterwards, all is as it is now, whatever was done inside."""
        present = [(slot, slot.read()) for slot, _ in self._slots]
        generators = self.generators_now()
        try:
            _put_back(self._slots)
            self.generators.rewind()
            yield
        finally:
            _put_back(present)
            generators.rewind()

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value)
        self._seen[id(value)] = value
        if issubclass(kind, Tensor):
            self.paths[id(value)] = path
        elif (stream := _stream_of(value)) is not None:
            self._streams.append((Generator("own", path), stream))
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind is MethodType:
            self._queue += [(own_name(value.__self__), value.__self__), (path, value.__func__)]
        elif kind in (staticmethod, classmethod):
            self._queue.append((path, value.__func__))
        elif kind is functools.partial:
            self._queue += [(path, value.func), *value.keywords.items(), *((own_name(one), one) for one in value.args)]
        elif issubclass(kind, (dict, list, deque, tuple)):
            self._visit_container(path, value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif _holds_settings(value):
            self._visit_object(path, value)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add(_Slot(name, functools.partial(_contents, cell), functools.partial(_fill, cell)))
        if is_library(code.co_filename):
            return
        self._queue += [("", default) for default in function.__defaults__ or ()]
        for name in _globals_in(code):
            if name in function.__globals__:
                self._add(_entry(name, function.__globals__, name))

    def _visit_container(self, path: str, container: Any) -> None:
        if len(container) > _LONGEST_CONTAINER:
            return
        if type(container) in (list, deque):
            refill = functools.partial(_refill, container)
            self._slots.append((_Slot(path, lambda: list(container), refill, True), list(container)))
        if isinstance(container, dict):
            for key in list(dict.keys(container)):
                self._add(_entry(f"{path}[{_brief(key)}]", container, key))
        else:
            self._queue += [(f"{path}[{index}]", item) for index, item in enumerate(container)]

    def _visit_class(self, kind: type) -> None:
        if not _is_own_class(kind):
            return
        self._queue += [("", base) for base in kind.__bases__]
        for name in list(vars(kind)):
            if name == "__call__" or not name.startswith("__"):
                read = functools.partial(vars(kind).get, name, _ABSENT)
                self._add(_Slot(f"{kind.__name__}.{name}", read, functools.partial(setattr, kind, name)))

    def _visit_object(self, path: str, value: object) -> None:
        attributes = vars(value)
        is_module = isinstance(value, torch.nn.Module)
        self._queue.append(("", type(value)))
        for name, default in vars(type(value)).items():  # It may yet get a value of its own for one of these.
            if isinstance(default, _PLAIN) and name not in attributes and not name.startswith("__"):
                read = functools.partial(attributes.get, name, default)
                self._add(_Slot(f"{path}.{name}", read, functools.partial(attributes.__setitem__, name)))
        for name in list(attributes):
            if is_module and name in private.MODULE_TABLES:
                for key in attributes[name]:
                    member = f"{path}[{key}]" if key.isdigit() else f"{path}.{key}"
                    self._add(_entry(member, attributes[name], key))
            elif not is_module or name not in _MODULE_INTERNALS:
                self._add(_entry(f"{path}.{name}", attributes, name))

    def _add(self, slot: _Slot) -> None:
        value = slot.read()
        self._slots.append((slot, value))
        self._queue.append((slot.path, value))


def own_name(value: object) -> str:
    """What to call the object whose method runs. `self` would mean nothing where the method is a library's."""
    return "self" if _is_own_class(type(value)) else type(value).__name__


def _is_own_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file is not None and not is_library(file)


def _holds_settings(value: object) -> bool:
    """Modules do, and objects of the program's own classes. A library's logger or loader is left alone."""
    kind = type(value)
    if issubclass(kind, (torch.nn.Module, Namespace, SimpleNamespace)):
        return True
    return bool(kind.__dictoffset__) and _is_own_class(kind)


def _global_streams() -> list[tuple[Generator, Stream]]:
    owners = (Generator("torch"), Generator("python"), Generator("numpy"))
    on_host = list(zip(owners, random_state.host_streams(), strict=False))
    return on_host + [(Generator("device"), stream) for stream in random_state.cuda_streams()]


def _stream_of(value: Any) -> Stream | None:
    """For a random generator that the program has made."""
    kind = type(value)
    if issubclass(kind, torch.Generator):
        return Stream(value.get_state, value.set_state, torch.equal)
    if kind is random.Random:
        return Stream(value.getstate, value.setstate, tuple.__eq__)
    numpy = sys.modules.get("numpy.random")
    if numpy is not None and kind is numpy.Generator:
        bits = value.bit_generator
        return Stream(lambda: bits.state, functools.partial(setattr, bits, "state"), random_state.same_numpy_state)
    if numpy is not None and kind is numpy.RandomState:
        return Stream(functools.partial(value.get_state, legacy=False), value.set_state, random_state.same_numpy_state)
    return None


@functools.cache
def _globals_in(code: CodeType) -> list[str]:
    names = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname.endswith("_GLOBAL")]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _globals_in(constant)
    return list(dict.fromkeys(names))


def _entry(path: str, table: dict[Any, Any], key: object) -> _Slot:
    def write(value: object) -> None:
        if value is _ABSENT:
            del table[key]
        else:
            table[key] = value

    return _Slot(path, functools.partial(dict.get, table, key, _ABSENT), write)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _fill(cell: CellType, value: object) -> None:
    if value is _ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _refill(container: Any, items: list[object]) -> None:
    container.clear()
    container.extend(items)


def _is_same(slot: _Slot, then: Any, now: Any) -> bool:
    if slot.is_container:
        return list(map(id, then)) == list(map(id, now))
    return then is now or (type(then) is type(now) and isinstance(then, _PLAIN) and then == now)


def _put_back(values: list[tuple[_Slot, Any]]) -> None:
    for slot, value in values:
        if not _is_same(slot, value, slot.read()):
            slot.write(value)


def _brief(value: object) -> str:
    """Only plain values are spelled out, since any other `repr` is the program's code."""
    if type(value) is float:
        return f"{value:.6g}"
    text = repr(value) if type(value) in _PLAIN else "..."
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."

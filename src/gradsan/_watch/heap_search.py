"""Find the names of live tensors by a bounded search from the running frames. It runs no user code."""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsan._model.paths import MOST_PATHS, Holders, Step
from gradsan._ownership import blame
from gradsan._ownership.code import is_hidden, is_library
from gradsan._torch import private
from gradsan._watch import tensors

_CACHE = type(functools.cache(id))
_CODE = (FunctionType, GeneratorType, MethodType, functools.partial, _CACHE)
_SPECIAL = (Tensor, torch.optim.Optimizer, torch.nn.Module, ModuleType, type, list, tuple, deque, dict, *_CODE)
_CONTAINERS = (list, tuple, dict)
_UNSEARCHED = ("gradsan", "logging", "_pytest", "IPython", "ipykernel")
_READS_LOCALS = frozenset({"locals", "vars", "exec", "eval"})
_CONTAINERS_PER_SEARCH = 8  # no container may use up more than this share of a search
_LONGEST_KEY = 60  # characters of a dictionary's key that are shown
_LONGEST_TUPLE_KEY = 6


class HeapSearch:
    """The tensors and optimizers that the frames can reach. It holds them, so it must be dropped soon."""

    def __init__(
        self, frames: Iterable[FrameType], budget: int, namespaces: Iterable[dict[str, Any]] = (), gentle: bool = False
    ) -> None:
        """A `gentle` search stays out of the library objects that are running the program, such as a trainer.

        Before Python 3.13, an object whose `__dict__` has been read is slower from then on.
        """
        self.holders = Holders()
        self.tensors: list[Tensor] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.in_eval: set[int] = set()  # the ids of the parameters whose module is in eval mode
        self._widest = budget // _CONTAINERS_PER_SEARCH
        self._queue: deque[object] = deque()
        self._seen: list[object] = []  # keeps the ids distinct
        spaces = {id(space): space for space in namespaces}
        self._layouts: dict[type, _Layout] = {}
        spared = set()
        for frame in frames:
            self._add_variables(found := variables(frame), frame.f_code)
            if gentle and is_library(frame.f_code.co_filename) and _is_machinery(type(found.get("self"))):
                spared.add(id(found.get("self")))
            if not is_library(frame.f_code.co_filename):
                spaces[id(frame.f_globals)] = frame.f_globals
        for space in spaces.values():
            self._add_variables(_globals(space), None)
        while self._queue and budget > 0:
            holder = self._queue.popleft()
            budget -= 1
            if id(holder) in spared:
                continue
            try:
                for step, value in self._contents(holder):
                    budget -= 1
                    self._add(None if step.kind == "root" else id(holder), step, value)
            except RuntimeError as error:  # another thread changed the container meanwhile
                if blame.is_the_programs(error):
                    raise
        self._queue.clear()
        self._seen.clear()

    def _add_variables(self, values: dict[str, Any], scope: CodeType | None) -> None:
        for name, value in values.items():
            self._add(None, Step("root", name, scope), value)

    def _add(self, parent: int | None, step: Step, value: object) -> None:
        if not _matters(value):
            return
        edges = self.holders.edges.get(id(value))
        if edges is None:
            self.holders.edges[id(value)] = [(parent, step)]
            self._queue.append(value)
            self._seen.append(value)
            if tensors.is_tensor(value):
                self.tensors.append(value)  # type: ignore[arg-type]
        elif len(edges) < MOST_PATHS:
            edges.append((parent, step))

    def _contents(self, holder: Any) -> Iterator[tuple[Step, object]]:
        kind = type(holder)
        if kind is list or kind is tuple or kind is dict:
            return self._items(holder, kind)
        if kind not in self._layouts:
            self._layouts[kind] = _layout(kind)
        layout = self._layouts[kind]
        return _attributes(holder, layout) if layout.ordinary else self._special_contents(holder, kind, layout)

    def _special_contents(self, holder: Any, kind: type, layout: _Layout) -> Iterator[tuple[Step, object]]:
        if issubclass(kind, Tensor):
            grad = holder.grad if holder.requires_grad and tensors.is_leaf(holder) else None
            if grad is not None and grad.requires_grad:
                yield Step("attribute", "grad"), grad
        elif issubclass(kind, torch.optim.Optimizer):
            self.optimizers.append(holder)
        elif issubclass(kind, torch.nn.Module):
            contents = list(_module_contents(holder, layout))
            if layout.has_dict and object.__getattribute__(holder, "__dict__").get("training") is False:
                self.in_eval.update(id(value) for _, value in contents)
            self.holders.plain_containers.update(id(value) for _, value in contents if type(value) in _CONTAINERS)
            attributes = [value for step, value in contents if step.kind == "attribute"]
            self.holders.plain_tensors.update(map(id, filter(tensors.is_tensor, attributes)))
            yield from contents
        elif issubclass(kind, _CODE):
            yield from _code_contents(holder)
        elif issubclass(kind, ModuleType):
            space = object.__getattribute__(holder, "__dict__")
            if type(file := space.get("__file__")) is str and not is_library(file):
                for name, value in _globals(space).items():
                    yield Step("attribute", name), value
                    yield Step("root", name), value  # as the module's own statements spell it
        elif issubclass(kind, type):
            yield from _class_contents(holder)
        else:
            yield from self._items(holder, kind)
            yield from _attributes(holder, layout)

    def _items(self, holder: Any, kind: type) -> Iterator[tuple[Step, object]]:
        if issubclass(kind, dict):
            for key, value in list(islice(dict.items(holder), self._widest)):
                if _matters(value):
                    yield Step("index" if type(key) is int else "key", _literal(key)), value
            return
        plain: Any = next((plain for plain in (list, tuple, deque) if issubclass(kind, plain)), None)
        if plain is None:
            return
        count, half = plain.__len__(holder), self._widest // 2
        fields = inspect.getattr_static(kind, "_fields", None) if kind is not plain else None
        position: Any = "ring" if plain is deque and deque.maxlen.__get__(holder) else "index"
        indices: Iterable[int] = range(count)
        if count > 2 * half:
            indices = chain(range(half), range(count - half, count))
        for index in indices:
            value = plain.__getitem__(holder, index)
            if not _matters(value):
                continue
            if type(fields) is tuple and index < len(fields):
                yield Step("attribute", str(fields[index])), value
            else:
                yield Step(position, str(index)), value


def _matters(value: object) -> bool:
    """Whether the value is a tensor or an array, or could hold one."""
    kind = type(value)
    if gc.is_tracked(value):
        return kind is not list or bool(value)
    return kind.__name__ == "ndarray" or tensors.is_tensor(value)


def variables(frame: FrameType) -> dict[str, Any]:
    """A function's local variables, read so that none lives longer for it."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    if _reads_own_locals(code):
        return {}  # the program may hold the very dictionary that reading would refresh
    snapshot = frame.f_locals
    found = {name: value for name, value in snapshot.items() if type(name) is str and name.isidentifier()}
    if type(snapshot) is dict and frame.f_trace is None:  # before Python 3.13 the frame keeps this copy
        for name in found:
            del snapshot[name]
    return found


def _reads_own_locals(code: CodeType) -> bool:
    """Whether the function calls `locals()` or the like; `model.eval()` is no such call."""
    if _READS_LOCALS.isdisjoint(code.co_names):
        return False
    return any(step.opname == "LOAD_GLOBAL" and step.argval in _READS_LOCALS for step in dis.get_instructions(code))


def _globals(space: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in list(space.items()) if type(name) is str and not name.startswith("__")}


def _literal(key: object) -> str:
    if type(key) is str:
        text = repr(key if len(key) <= _LONGEST_KEY else key[: _LONGEST_KEY - 3] + "...")
        return f'"{text[1:-1]}"' if '"' not in text else text
    if type(key) is tuple and len(key) <= _LONGEST_TUPLE_KEY:
        items = ", ".join(map(_literal, key))
        return f"({items},)" if len(key) == 1 else f"({items})"
    return repr(key) if type(key) in (int, float, bool, type(None)) else "..."


class _Layout(NamedTuple):
    """Where a class's instances keep things. It lasts for one search: a class holds its module's globals."""

    ordinary: bool  # whether attributes are all that they have
    has_dict: bool
    slots: tuple[tuple[str, Any], ...]
    shared: tuple[tuple[Step, object], ...]  # class attributes


def _layout(kind: type) -> _Layout:
    ordinary, classes = not issubclass(kind, _SPECIAL), [vars(parent) for parent in kind.__mro__]
    if str(classes[0].get("__module__")).startswith(_UNSEARCHED):
        return _Layout(ordinary, False, (), ())
    dictionary = type(next((space["__dict__"] for space in classes if "__dict__" in space), None))
    slots = tuple(
        (name, member)
        for space in classes
        if "__slots__" in space
        for name, member in space.items()
        if type(member) is MemberDescriptorType
    )
    shared = tuple(pair for parent in kind.__mro__ for pair in _class_contents(parent) if _matters(pair[1]))
    return _Layout(ordinary, dictionary in (GetSetDescriptorType, MemberDescriptorType), slots, shared)


def _attributes(holder: object, layout: _Layout) -> Iterator[tuple[Step, object]]:
    if layout.has_dict:
        for name, value in list(dict.items(object.__getattribute__(holder, "__dict__"))):
            if type(value) is OrderedDict and not value:
                continue  # each module has a dozen of these, for its hooks
            if type(name) is str and _matters(value):
                yield Step("attribute", name), value
    for name, member in layout.slots:
        try:
            yield Step("attribute", name), member.__get__(holder)
        except AttributeError as error:  # the slot is empty
            if blame.is_the_programs(error):
                raise
    yield from layout.shared


def _is_users(kind: type) -> bool:
    name = vars(kind).get("__module__")
    home = sys.modules.get(str(name))
    file = vars(home).get("__file__") if type(home) is ModuleType else None
    return name == "__main__" or (type(file) is str and not is_library(file))


def _is_machinery(kind: type) -> bool:
    return not issubclass(kind, _SPECIAL) and not _is_users(kind)


def _class_contents(kind: type) -> Iterator[tuple[Step, object]]:
    """Class attributes and cached methods of the user's own classes."""
    if not _is_users(kind):
        return
    for name, value in list(vars(kind).items()):
        if not name.startswith("__") and type(value) is not FunctionType:
            yield Step("attribute", name), value


def _module_contents(module: torch.nn.Module, layout: _Layout) -> Iterator[tuple[Step, object]]:
    value: Any
    for step, value in _attributes(module, layout):
        if step.text in private.MODULE_TABLES and issubclass(type(value), dict):
            for name, member in list(dict.items(value)):
                kind = "attribute" if step.text == "_modules" else "member"
                if name.isdigit():
                    yield Step("index" if step.text != "_modules" else "key", name), member
                elif name.isidentifier() and not issubclass(type(module), torch.nn.ModuleDict):
                    yield Step(kind, name), member  # type: ignore[arg-type]
                else:
                    yield Step("key", _literal(name)), member
        elif value is not None and not (issubclass(type(value), dict) and not dict.__len__(value)):
            yield step, value
    for (owner, name), value in list(private.parametrize_cache().items()):
        if owner == id(module):
            yield Step("attribute", name), value


def _code_contents(holder: Any) -> Iterator[tuple[Step, object]]:
    """What closures, suspended generators, bound methods and caches hold."""
    kind = type(holder)
    if kind is FunctionType and not is_hidden(holder.__code__):
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            yield from ((Step("root", name, holder.__code__), value) for value in gc.get_referents(cell))
        for value in holder.__defaults__ or ():
            yield Step("attribute", "__defaults__"), value
    elif kind is GeneratorType and holder.gi_suspended and not is_hidden(holder.gi_code):
        yield from ((Step("root", name, holder.gi_code), value) for name, value in variables(holder.gi_frame).items())
    elif kind is MethodType:
        yield Step("attribute", "__self__"), holder.__self__
    elif kind is functools.partial:
        yield from ((Step("attribute", name), getattr(holder, name)) for name in ("func", "args", "keywords"))
    elif kind is _CACHE:
        for value in gc.get_referents(holder):
            results = [value]
            if type(value) is dict and "__wrapped__" not in value:  # the table of a cache without a limit
                results = list(value.values())
            for result in results:
                if issubclass(type(result), (Tensor, tuple, list)):
                    yield Step("call", "..."), result

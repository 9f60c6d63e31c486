"""What a variable can hold, beside Python's own constants."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._static.flow.frames import Class
from gradsan._static.flow.guards import ALWAYS, Guard, Literal, Phi, Value
from gradsan._static.flow.limits import LONGEST_TEXT
from gradsan._static.graph import OP, OUTSIDE, VIEW, YES, Node, Storage, Weight
from gradsan._static.moments import Moment, Turn


class Tensor:
    """`node` is its history; None if it certainly has none, and never had."""

    weight: Weight | None = None
    members: tuple[Tensor, ...] = ()  # it stands for each of these, as the `p` of `for p in parameters` does
    parameter = False
    untracked = False  # it is `.data`, whose changes autograd does not see
    retains = False  # retain_grad was called
    placed = True  # it may already be on any device, with any type
    alias: Moment | None = None  # where it was taken from a weight, without a copy
    _storage: Storage | None = None

    def __init__(self, node: Node | None) -> None:
        self.node = node

    @property
    def storage(self) -> Storage:
        if self._storage is None:
            self._storage = Storage()
        return self._storage

    def sharing(self, other: Tensor) -> Tensor:
        self._storage, self.untracked = other.storage, other.untracked
        return self


class Unknown(Tensor):
    """Anything at all, which may be a tensor. It keeps its identity, so that two tests of it agree."""

    truth: Literal | None = None
    attributes: dict[object, Value] | None = None
    parent: Unknown | None = None  # it is an attribute or item of this
    role = ""  # "module" or "loss", once its use has shown that
    parameters: Tensor | None = None  # if it is a module
    given = False  # it stands where a model could: an argument, an undefined name, an attribute of self
    number = False
    periodic = False  # a remainder or a length, which takes the same value again and again
    period = 0  # the divisor of a remainder, if that is known
    drawn = False  # a random index
    index: tuple[int | None, int, bool] | None = None  # of a loop: its start, iterations before, is it the last

    def __init__(self, node: Node | None = OUTSIDE) -> None:
        self.node = node


def number() -> Unknown:
    value = Unknown(None)
    value.number = True
    return value


def given() -> Unknown:
    value = Unknown()
    value.given = True
    return value


class Seq:
    """A list, tuple, set or deque. Unless `exact`, its items are samples of what it holds."""

    fields: tuple[str, ...] = ()
    bounded = False
    limit: Value = None  # a deque's maxlen
    emptied: tuple[int, ...] = ()  # the times at which items were taken out

    def __init__(
        self, items: list[Value], kind: str, exact: bool = True, guard: Guard = ALWAYS, turns: tuple[Turn, ...] = ()
    ) -> None:
        self.items = items
        self.kind = kind
        self.exact = exact
        self.guard = guard
        self.turns = turns


class Map:
    """A dict. Its keys are constants, or values that are told apart by identity."""

    factory: Value = None
    snapshot: tuple[Moment, Value] | None = None  # it is the state_dict of this module, taken then
    modules = False  # a ModuleDict or ParameterDict

    def __init__(self, entries: dict[Value, Value], exact: bool, guard: Guard) -> None:
        self.entries = entries
        self.exact = exact
        self.guard = guard
        self.stores: dict[Value, Moment] = {}  # for keys that are not constants


class Partial:
    """A bound method, or what functools.partial gives."""

    def __init__(self, function: Value, arguments: list[Value], keywords: dict[str, Value]) -> None:
        self.function = function
        self.arguments = arguments
        self.keywords = keywords


class Instance:
    hooks: tuple[Value, ...] = ()  # forward hooks
    training: Value = True

    def __init__(self, of: Class | None, guard: Guard) -> None:
        self.of = of
        self.guard = guard
        self.attributes: dict[str, Value] = {}


class Layer:
    """One of torch.nn's own modules."""

    training: Value = True
    weight: Tensor | None = None
    hooks: tuple[Value, ...] = ()
    inplace = False
    children: Seq | None = None  # of a Sequential

    def __init__(self, name: str, made: Moment) -> None:
        self.name = name
        self.made = made


class Optimizer:
    def __init__(self, weights: list[Weight], possible: list[Weight], complete: bool, made: Moment) -> None:
        self.weights = weights
        self.possible = possible  # those that a filter may have left out
        self.complete = complete  # it holds nothing else
        self.made = made
        self.steps: list[Moment] = []


class Library:
    """Something imported from outside the project, by its dotted name."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name[:LONGEST_TEXT]  # `a = a.b`, again and again, would lengthen it without end


class Special:
    """One of the few other objects that are modelled, such as a distribution or a DataLoader."""

    def __init__(self, kind: str, *parts: Value) -> None:
        self.kind = kind
        self.parts = parts


class Call:
    """The arguments of a call. `loose`: there may be more, from a `*` or `**` of unknown content."""

    __slots__ = ("arguments", "at", "keywords", "loose")

    def __init__(self, at: ast.AST, arguments: list[Value], keywords: dict[str, Value], loose: bool = False) -> None:
        self.at = at
        self.arguments = arguments
        self.keywords = keywords
        self.loose = loose

    def get(self, position: int, keyword: str = "", default: Value = None) -> Value:
        return self.arguments[position] if position < len(self.arguments) else self.keywords.get(keyword, default)

    def values(self) -> list[Value]:
        return [*self.arguments, *self.keywords.values()] if self.keywords else self.arguments


def is_constant(value: Value) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def is_module(value: Value) -> bool:
    kind = type(value)
    return kind is Layer or (kind is Instance and value.of is not None and value.of.is_module)


def contents(value: Value, *, objects: bool = False) -> Iterator[Value]:
    """The value and all that it may hold, each once. `objects`: also what is in the attributes of instances."""
    stack, seen = [value], set()
    while stack:
        value = stack.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if kind is Phi:
            stack += (value.no, value.yes)
            continue
        yield value
        if kind is Seq:
            stack += reversed(value.items)
        elif kind is Map:
            stack += reversed(value.entries.values())
        elif kind is Special:
            stack += value.parts
        elif kind is Instance and (objects or value.of is None or (value.of.record and not value.of.is_module)):
            stack += reversed(value.attributes.values())
        elif kind is Layer and objects and value.children:
            stack.append(value.children)


def histories(value: Value, *, objects: bool = False) -> list[Node]:
    """The history of every tensor that the value may hold."""
    found = [value] if isinstance(value, Tensor) else contents(value, objects=objects)
    return [item.node for item in found if isinstance(item, Tensor) and item.node and item.node is not OUTSIDE]


def is_non_leaf(tensor: Tensor) -> bool:
    node = tensor.node
    return bool(node and node.live == YES and node.kind in (OP, VIEW) and not tensor.members and not tensor.weight)

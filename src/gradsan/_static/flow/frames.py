"""Frames of variables, and the functions and classes that the program defines in them."""

from __future__ import annotations

import ast
from collections.abc import Callable

from gradsan._source.syntax import NamedFunction
from gradsan._static.flow.guards import Guard, Value
from gradsan._static.sources import SourceFile

Definition = NamedFunction | ast.Lambda


class Frame:
    """The variables of a module or of one call. `outer` is where other names are looked up."""

    lazy = False  # It is a module that is not run, and whose names are worked out when they are asked for.
    owner: Class | None = None  # The class of the method that is running.
    function: Definition | None = None
    receiver: Value = None  # The `self` of the method that is running.
    shared: dict[str, Frame] | None = None  # The frame that holds each global or nonlocal name.
    on_yield: Callable[[Value], bool] | None = None  # A generator hands each of its values to this.
    discarded: ast.AST | None = None  # The latest expression that stood as a statement, so that its value is not used.
    finished = False

    def __init__(
        self, source: SourceFile, outer: Frame | None, guard: Guard, caller: Frame | None, call: ast.AST | None
    ) -> None:
        self.source = source
        self.outer = outer
        self.guard = guard
        self.caller = caller
        self.call = call
        self.variables: dict[str, Value] = {}
        self.imports: dict[str, ast.stmt] = {}  # A module's imports are followed only if the name is used.
        self.returns: list[tuple[Guard, Value, ast.AST]] = []


class Function:
    """A function that the program defines."""

    kind = ""  # This is the name of a decorator such as staticmethod or property, if it has one.
    grad_mode: bool | None = None  # A decorator turns gradients on or off while it runs.
    cache: dict[tuple[Value, ...], Value] | None = None  # It is under `lru_cache`, and has given these results.
    owner: Class | None = None
    defaults: dict[str, Value] | None = None

    def __init__(self, definition: Definition, outer: Frame) -> None:
        self.definition = definition
        self.outer = outer


class Class:
    """A class that the program defines. Its `members` are worked out from its `statements` when first needed."""

    def __init__(self, definition: ast.ClassDef, outer: Frame, bases: list[Value]) -> None:
        self.definition = definition
        self.outer = outer
        self.members: dict[str, Value] = {}
        self.statements: dict[str, ast.stmt] = {}
        self.is_record = False  # It is a dataclass or a NamedTuple.
        inherited = [ancestor for base in bases if type(base) is Class for ancestor in base.mro]
        # This approximates Python's method resolution order: an ancestor that occurs twice keeps its last place.
        self.mro: list[Class] = [self, *reversed(dict.fromkeys(reversed(inherited)))]
        # The bases whose source is not followed, by dotted name. That is empty for one whose origin is not known.
        self.unseen_bases: list[str] = list(
            dict.fromkeys(name for ancestor in inherited for name in ancestor.unseen_bases)
        )
        self.is_module: bool = any(ancestor.is_module for ancestor in inherited)
        self.has_unseen_members: bool = any(ancestor.has_unseen_members for ancestor in inherited)

"""Frames of variables, and the functions and classes that the program defines in them."""

from __future__ import annotations

import ast
from collections.abc import Callable

from gradsan._static.flow.guards import Guard, Value
from gradsan._static.sources import Source

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Frame:
    """The variables of a module or of one call. `outer` is where other names are looked up."""

    lazy = False  # a module whose names are worked out when asked for
    owner: Class | None = None
    function: Definition | None = None
    receiver: Value = None
    shared: dict[str, Frame] | None = None  # global and nonlocal names
    on_yield: Callable[[Value], bool] | None = None
    finished = False

    def __init__(
        self, source: Source, outer: Frame | None, guard: Guard, caller: Frame | None, call: ast.AST | None
    ) -> None:
        self.source = source
        self.outer = outer
        self.guard = guard
        self.caller = caller
        self.call = call
        self.variables: dict[str, Value] = {}
        self.imports: dict[str, ast.stmt] = {}  # of a module: followed only if the name is used
        self.returns: list[tuple[Guard, Value, ast.AST]] = []


class Function:
    kind = ""  # staticmethod, classmethod, property, cached_property or contextmanager
    grad_mode: bool | None = None
    cache: dict[tuple[Value, ...], Value] | None = None
    owner: Class | None = None
    defaults: dict[str, Value] | None = None

    def __init__(self, definition: Definition, outer: Frame) -> None:
        self.definition = definition
        self.outer = outer


class Class:
    def __init__(self, definition: ast.ClassDef, outer: Frame, bases: list[Value]) -> None:
        self.definition = definition
        self.outer = outer
        self.members: dict[str, Value] = {}
        self.statements: dict[str, ast.stmt] = {}
        self.record = False  # a dataclass or NamedTuple
        inherited = [ancestor for base in bases if type(base) is Class for ancestor in base.lineage]
        self.lineage: list[Class] = [self, *reversed(dict.fromkeys(reversed(inherited)))]
        # The bases whose source is not followed, by dotted name.
        self.foreign: list[str] = list(dict.fromkeys(name for ancestor in inherited for name in ancestor.foreign))
        self.is_module: bool = any(ancestor.is_module for ancestor in inherited)
        self.open: bool = any(ancestor.open for ancestor in inherited)  # it has members that cannot be seen

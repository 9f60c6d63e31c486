"""Could code that was not followed have dropped a stored graph before the pass that needs it?"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradsan._findings import Place
from gradsan._source.syntax import NamedFunction, last_word
from gradsan._static.graph import BackwardCall, Binding
from gradsan._static.moments import Moment
from gradsan._static.record import ExecutionRecord, Unfollowed
from gradsan._static.rules import places
from gradsan._static.sources import SourceFile

_DROPPING_METHODS = ("detach_", "clear", "pop", "popleft", "popitem", "update")
# These reach an attribute whose name the source need not show.
_REFLECTION = ("setattr", "delattr", "vars", "__dict__", "__setattr__")


class PossibleReset(NamedTuple):
    place: Place
    is_likely: bool  # The program has a statement that drops the graph, and a way for it to run that was not followed.


def possible_reset(
    record: ExecutionRecord, bindings: Sequence[Binding], built: Moment, needed: BackwardCall
) -> PossibleReset | None:
    """`bindings` store the graph, whose newest node is `built`."""
    sources = [moment.frame.source for moment in (*bindings, needed)] + [code.source for code in record.unfollowed]
    state = _State(bindings, dict.fromkeys(sources))
    for code in record.unfollowed:
        if _may_run_between(code, built, needed) and state.is_dropped_by(code.node):
            return PossibleReset(places.place(code.moment), is_likely=True)
    lent = next((moment for moment, holder in record.lent if moment.time < needed.time and state.is_in(holder)), None)
    for moment, name in record.unresolved:
        if built.time < moment.time < needed.time and state.is_dropped_by_member(name):
            return PossibleReset(places.place(moment), is_likely=lent is not None)
    return None if lent is None else PossibleReset(places.place(lent), is_likely=False)


def _may_run_between(code: Unfollowed, built: Moment, needed: BackwardCall) -> bool:
    if code.moment.time > needed.time:
        return False
    own_loops = (iteration.loop.at for iteration in (*built.iterations, *needed.iterations))
    return code.is_kept or (code.moment.time > built.time and code.node not in own_loops)


class _State:
    """The variables and attributes that hold the graph, known by their last words."""

    def __init__(self, bindings: Sequence[Binding], sources: Iterable[SourceFile]) -> None:
        self._own_targets = {binding.target for binding in bindings}
        holders = [_holder(binding.target) for binding in bindings]
        self._attributes = {holder.attr for holder in holders if isinstance(holder, ast.Attribute)}
        self._variables = {holder.id for holder in holders if isinstance(holder, ast.Name)}
        self._functions: dict[str, list[ast.AST]] = {}
        for source in sources:
            for node in ast.walk(source.tree):
                if isinstance(node, NamedFunction):
                    self._functions.setdefault(node.name, []).append(node)

    def is_in(self, attributes: Iterable[str]) -> bool:
        return not self._attributes.isdisjoint(attributes)

    def is_dropped_by_member(self, name: str) -> bool:
        """By setting an attribute of this name, or by calling a method of it."""
        return name in self._attributes or any(map(self.is_dropped_by, self._functions.get(name, ())))

    def is_dropped_by(self, code: ast.AST) -> bool:
        """By the code itself, or by a function of any name that it calls."""
        stack, seen = [code], {code}
        while stack:
            for node in ast.walk(stack.pop()):
                if self._drops(node):
                    return True
                called = self._functions.get(last_word(node.func), ()) if isinstance(node, ast.Call) else ()
                stack += [function for function in called if function not in seen]
                seen.update(called)
        return False

    def _drops(self, node: ast.AST) -> bool:
        if node in self._own_targets:
            return False
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                return self._is_holder(node)
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                return not self._variables.isdisjoint(names)
            case ast.Attribute(value=value, attr=name) if name in _DROPPING_METHODS:
                return self._is_holder(value)
        return bool(self._attributes) and last_word(node) in _REFLECTION

    def _is_holder(self, node: ast.AST) -> bool:
        holder = _holder(node)
        return last_word(holder) in (self._attributes if isinstance(holder, ast.Attribute) else self._variables)


def _holder(target: ast.AST) -> ast.AST:
    while isinstance(target, ast.Subscript):
        target = target.value
    return target

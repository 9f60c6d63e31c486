"""Read the statement that writes in place: which part of it is the tensor, and whether a new one can take its name."""

from __future__ import annotations

import ast
from dataclasses import replace

from gradsan._kinds.inplace_overwrite import Rebinding
from gradsan._model.events import Op
from gradsan._model.sites import Site
from gradsan._source.files import Source
from gradsan._source.stores import Store, stores_in
from gradsan._source.syntax import LOOPS, NamedFunction, last_word, own_nodes, text

# A function of one of these modules writes into its first argument.
_MODULES = ("torch", "F", "functional", "init")


def store_at(source: Source, site: Site) -> Store | None:
    """The statement or call that did the writing, if the source spells it out."""
    if not site.spots:
        return None
    node, statement = source.node(site.spots[0]), source.statement(site.spots[0])
    for store in stores_in(filter(None, [node, statement])):
        is_here = node in (store.node, store.target) or isinstance(store.node, ast.AugAssign)
        if is_here and store.is_in_place():
            if isinstance(store.node, ast.Call) and store.node.args and last_word(store.target) in _MODULES:
                return replace(store, target=store.node.args[0])
            return store
    return None


def holder_name(store: Store | None) -> str | None:
    holder = store.holder() if store else None
    return text(holder) if holder else None


def written_tensor(store: Store, write: Op) -> ast.expr | None:
    """The target less the subscripts that index a tensor. Those of a list or a dict are no torch operations."""
    target = store.target
    if write.name == "__setitem__" and isinstance(target, ast.Subscript):
        target = target.value
    op = write
    while isinstance(target, ast.Subscript) and op.inputs and _is_indexing(op.inputs[0], target):
        op, target = op.inputs[0], target.value
    return target


def _is_indexing(op: Op, subscript: ast.Subscript) -> bool:
    """Whether the operation is this very subscript's."""
    starts = [(spot.line, spot.column) for spot in op.site.spots[:1]]
    return op.name == "__getitem__" and starts == [(subscript.lineno, subscript.col_offset)]


def rebinding(store: Store, chain: list[ast.AST]) -> Rebinding:
    """`chain` is the syntax around the store, from the outside in."""
    holder = store.holder()
    if not isinstance(holder, ast.Name) or not chain:
        return Rebinding.WORKS
    scope = next((node for node in reversed(chain) if isinstance(node, NamedFunction)), chain[0])
    if isinstance(scope, NamedFunction):
        if not _is_local(holder.id, scope):
            return Rebinding.WORKS if _is_declared(holder.id, scope) else Rebinding.FAILS
        returns = [node for node in own_nodes(scope) if isinstance(node, ast.Return) and node.value is not None]
        if not returns and not _bindings(holder.id, scope):
            return Rebinding.MUST_BE_RETURNED
    inside = chain[chain.index(scope) :]
    return Rebinding.WORKS if _is_read_afterwards(holder.id, store, inside) else Rebinding.FAILS


def is_computed_with(store: Store, chain: list[ast.AST]) -> bool:
    """Whether the written variable goes into a result further down. To write it again, or to print it, makes none."""
    holder = store.holder()
    if not isinstance(holder, ast.Name) or not chain:
        return False
    for statement in own_nodes(chain[0]):
        if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Return | ast.Expr) or statement.value is None:
            continue
        if (statement.end_lineno or 0) < store.node.lineno or _only_writes_or_shows(statement, holder.id):
            continue
        if any(isinstance(node, ast.Name) and node.id == holder.id for node in ast.walk(statement.value)):
            return True
    return False


def _only_writes_or_shows(statement: ast.stmt, name: str) -> bool:
    top = statement.value if isinstance(statement, ast.Expr) else statement
    called = last_word(top.func) if isinstance(top, ast.Call) else ""
    if called == "print" or called.endswith("_"):
        return True
    return any(store.is_in_place() and holder_name(store) == name for store in stores_in([top]))


def _is_local(name: str, function: NamedFunction) -> bool:
    is_argument = any(isinstance(node, ast.arg) and node.arg == name for node in ast.walk(function.args))
    return not _is_declared(name, function) and (is_argument or bool(_bindings(name, function)))


def _is_declared(name: str, function: NamedFunction) -> bool:
    return any(isinstance(node, ast.Global | ast.Nonlocal) and name in node.names for node in own_nodes(function))


def _bindings(name: str, scope: ast.AST) -> list[ast.Name]:
    """Where the name is given a value that is not just its own, changed."""
    nodes = list(own_nodes(scope))
    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    names = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    return [node for node in names if isinstance(node.ctx, ast.Store) and node not in updated]


def _is_read_afterwards(name: str, store: Store, chain: list[ast.AST]) -> bool:
    """Below the store, or in a later round of a loop that does not bind the name anew. If not, it is an alias."""
    scope, node = chain[0], store.node
    if isinstance(node, ast.Call) and not any(isinstance(one, ast.Expr) and one.value is node for one in chain):
        return True  # the call's result is used
    uses = [one for one in ast.walk(scope) if isinstance(one, ast.Name) and one.id == name]
    readings = [use for use in uses if isinstance(use.ctx, ast.Load) and use is not store.holder()]
    if any((use.lineno, use.col_offset) >= (node.end_lineno, node.end_col_offset) for use in readings):
        return True
    loops = [loop for loop in chain if isinstance(loop, LOOPS) and not _bindings(name, loop)]
    return any(use in readings for loop in loops for use in ast.walk(loop))

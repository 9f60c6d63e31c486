"""Find a method that would start an object's state afresh, and that the program never calls."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from itertools import dropwhile

from gradsan._findings import Place
from gradsan._model.operations.values import CONVERSIONS, FACTORIES
from gradsan._model.sites import Site
from gradsan._source.files import Source
from gradsan._source.stores import Store, stores_in
from gradsan._source.syntax import last_word, nearest, own_nodes


@dataclass(frozen=True)
class Reset:
    name: str
    place: Place


def unused_reset(source: Source, store: Store, origin: Site) -> Reset | None:
    """`store` puts the state into an attribute, in a method that was running at `origin`."""
    holder = store.holder()
    if not isinstance(holder, ast.Attribute) or not isinstance(holder.value, ast.Name) or _runs_in_framework(origin):
        return None
    for spot in origin.spots:
        owner = nearest(reversed(source.chain(spot)), ast.ClassDef)
        if owner is None or store.node not in ast.walk(owner):
            continue
        file = spot.code.co_filename
        methods = {item.name: item for item in owner.body if isinstance(item, ast.FunctionDef)}
        resets = [method for method in methods.values() if _resets(method, holder.attr, methods, store)]
        # A reset that is called somewhere shows that the author has chosen when the state ends.
        mentioned = _mentioned(source, file)
        if resets and not any(method.name in mentioned or _is_called_by_torch(method) for method in resets):
            return Reset(resets[0].name, source.place_of(resets[0], file))
        break
    return None


def _runs_in_framework(site: Site) -> bool:
    """Whether a library has called the program's code, and so may also call a method of it by name."""
    inside = dropwhile(lambda spot: not spot.library, reversed(site.spots))
    return any(not spot.library for spot in inside)


def _is_called_by_torch(method: ast.FunctionDef) -> bool:
    return method.name == "train"  # by `eval()` too


def _resets(method: ast.FunctionDef, attribute: str, methods: dict[str, ast.FunctionDef], carrying: Store) -> bool:
    """Whether all that the method gives the attribute is a value that owes nothing to the old one."""
    if method.name.startswith("__") or method.decorator_list or carrying.node in ast.walk(method):
        return False
    stores = [store for store in stores_in(own_nodes(method)) if store.target and last_word(store.target) == attribute]
    return bool(stores) and all(
        not store.mutates and _is_fresh(store.share or store.value, methods) for store in stores
    )


def _is_fresh(value: ast.expr | None, methods: dict[str, ast.FunctionDef]) -> bool:
    if isinstance(value, ast.Tuple | ast.List):
        return all(_is_fresh(part, methods) for part in value.elts)
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        called = value.func.attr
        if called in CONVERSIONS:
            return _is_fresh(value.func.value, methods)
        if called in methods:
            others = {name: method for name, method in methods.items() if name != called}
            results = [node.value for node in own_nodes(methods[called]) if isinstance(node, ast.Return)]
            return bool(results) and all(_is_fresh(result, others) for result in results)
        return called in FACTORIES
    return isinstance(value, ast.Constant) or (isinstance(value, ast.Dict) and not value.keys)


def _mentioned(source: Source, file: str) -> set[object]:
    """The attributes and strings of the program's files, other than in constructors, which run before training."""
    found: set[object] = set()
    for nodes in map(source.nodes, {file, *source.user_files()}):
        constructors = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "__init__"]
        calls = [part for node in constructors for part in own_nodes(node) if isinstance(part, ast.Call)]
        called_once = {call.func for call in calls}
        found.update(node.attr for node in nodes if isinstance(node, ast.Attribute) and node not in called_once)
        found.update(node.value for node in nodes if isinstance(node, ast.Constant))
    return found

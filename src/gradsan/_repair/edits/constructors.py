"""Turn attributes whose graph a constructor builds once into properties, which build it on each use."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradsan._repair.edit import Edit, quote, under
from gradsan._repair.edits.context import Candidate, EditContext
from gradsan._repair.edits.graph_statements import can_repeat, sharing_graph
from gradsan._repair.syntax import in_order, is_read_later, method, nodes_in
from gradsan._source.syntax import NamedFunction, text
from gradsan._source.variables import reads, writes
from gradsan._words import quoted


class _Attribute(NamedTuple):
    name: str  # with its `self.`
    value: ast.expr


def as_properties(context: EditContext, statement: ast.stmt) -> Iterator[Candidate]:
    project = context.project
    constructor = project.scope(statement)
    owner = project.parent(constructor)
    if isinstance(constructor, ast.Module) or not isinstance(owner, ast.ClassDef):
        return
    if statement not in constructor.body or _attribute(statement) is None:
        return
    if project.in_scope_of(statement, context.backward):
        return  # This method trains, so it is no constructor.
    attributes = _attributes_to_move(context, owner, constructor, statement)
    if attributes is None:
        return

    edit = context.edit().remove(*attributes)
    moved_locals: set[ast.stmt] = set()
    for assignment, (name, value) in attributes.items():
        needed = _locals_for(edit, constructor, assignment, value)
        if needed is None or not all(map(can_repeat, [*needed, assignment])):
            return
        moved_locals.update(needed)
        body = "\n".join([*map(quote, needed), f"return {quote(value)}"])
        edit.after(constructor, "\n@property\n" + under(f"def {name.removeprefix('self.')}(self):", body))

    staying = [one for one in constructor.body if one not in attributes]
    for one in reversed(in_order(moved_locals)):
        if not is_read_later(one, staying):
            staying.remove(one)
            edit.remove(one)
    if not staying and isinstance(constructor, ast.FunctionDef) and not project.callers(constructor):
        # Nothing is left of the constructor, so the properties take its place.
        edit.replace(constructor, "\n".join(edit.followed.pop(constructor)).strip())
    # A dataclass must no longer declare these names as fields.
    names = [attribute.name for attribute in attributes.values()]
    edit.remove(*(one for one in owner.body if isinstance(one, ast.AnnAssign) and f"self.{text(one.target)}" in names))
    yield Candidate(f"compute {quoted(names)} on each use, as a property", edit)


def _attribute(statement: ast.stmt) -> _Attribute | None:
    """The attribute of `self` that the statement sets, and its value."""
    value = getattr(statement, "value", None)
    if isinstance(value, ast.Call) and method(value, "register_buffer") and len(value.args) > 1:
        return _Attribute(f"self.{getattr(value.args[0], 'value', '')}", value.args[1])
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or value is None:
        return None
    targets = list(writes(statement))
    if len(targets) == 1 and targets[0].startswith("self."):
        return _Attribute(targets[0], value)
    return None


def _attributes_to_move(
    context: EditContext, owner: ast.ClassDef, constructor: NamedFunction, statement: ast.stmt
) -> dict[ast.stmt, _Attribute] | None:
    """The attributes that share the statement's graph, or None if one of them cannot be a read-only property."""
    project = context.project
    group = sharing_graph(context, constructor.body, statement)
    for store in context.stores:
        other = project.within(constructor.body, store.node)
        if other is not None:
            group = in_order({*group, *sharing_graph(context, constructor.body, other)})
    attributes = {one: attribute for one in group if (attribute := _attribute(one)) is not None}
    names = {attribute.name for attribute in attributes.values()}
    others = [one for one in project.everything(ast.Assign) if project.around(one, ast.ClassDef) is owner]
    is_set_elsewhere = any(writes(one) & names for one in others if one not in group)
    is_set_twice = len(names) < len(attributes)
    reads_itself = any(name in reads(value) for name, value in attributes.values())
    if is_set_elsewhere or is_set_twice or reads_itself:
        return None
    return attributes


def _locals_for(edit: Edit, constructor: NamedFunction, statement: ast.stmt, value: ast.expr) -> list[ast.stmt] | None:
    """The assignments of the local variables that the value needs, or None if they cannot move into a property.

    The edit is made to keep on `self` any arguments of the constructor that they need, and to read them from there.
    """
    on_self = {
        one.value.id: text(one.targets[0])
        for one in constructor.body
        if isinstance(one, ast.Assign) and isinstance(one.value, ast.Name) and _attribute(one)
    }
    needed: list[ast.stmt] = []  # the last one first
    wanted = reads(value) - on_self.keys()
    for one in reversed(constructor.body[: constructor.body.index(statement)]):
        if writes(one) & {name for name in wanted if "." not in name}:
            if not isinstance(one, ast.Assign):
                return None
            needed.append(one)
            wanted |= reads(one) - on_self.keys()

    arguments = {one.arg for one in nodes_in(constructor.args, ast.arg)} - {"self"}
    variables = [name for part in [value, *needed] for name in nodes_in(part, ast.Name)]
    for variable in variables:
        name = variable.id
        if name in arguments and name not in on_self:
            on_self[name] = f"self.{name}"
            if on_self[name] in writes(constructor):
                return None
            keep = f"self.{name} = {name}"
            if not any(keep in codes for codes in edit.preceded.values()):
                edit.before(statement, keep)
        if name in on_self:
            edit.replace(variable, on_self[name])
    return list(reversed(needed))

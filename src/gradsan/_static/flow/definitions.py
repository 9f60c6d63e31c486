"""The values of `def`, `lambda` and `class`, and the members of the program's classes."""

from __future__ import annotations

import ast

from gradsan._source.syntax import NamedFunction
from gradsan._static.flow.frames import Class, Definition, Frame, Function
from gradsan._static.flow.guards import ABSENT, Value, arms
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Call, Instance, Library, is_special
from gradsan._static.pytorch import bases
from gradsan._static.syntax import assignment_targets

_METHOD_KINDS = ("staticmethod", "classmethod", "property", "cached_property", "contextmanager")


def define_function(interp: Interpreter, node: Definition, frame: Frame, owner: Class | None = None) -> Value:
    made = Function(node, frame)
    made.owner = owner
    if frame.outer or interp.iterations:  # Its defaults may capture the value that a variable has just now.
        made.defaults = {name: interp.eval(value) for name, value in default_expressions(node).items()}
    result: Value = made
    for decorator in reversed(getattr(node, "decorator_list", ())):
        result = _decorated(interp, result, decorator)
    return result


def _decorated(interp: Interpreter, value: Value, decorator: ast.expr) -> Value:
    applied = interp.eval(decorator)
    if type(applied) is Function:
        wrapped = interp.call(applied, Call(decorator, [value], {}))
        return wrapped if type(wrapped) is Function else value
    if type(value) is not Function:
        return value
    name = _decorator_name(interp, decorator)
    if is_special(applied, "grad-mode") and isinstance(applied.parts[0], bool):
        value.grad_mode = applied.parts[0]
    elif name in ("no_grad", "inference_mode", "enable_grad"):
        value.grad_mode = name == "enable_grad"
    elif name in _METHOD_KINDS:
        value.kind = name
    elif name in ("lru_cache", "cache"):
        value.cache = {}
    return value


def _decorator_name(interp: Interpreter, decorator: ast.expr) -> str:
    """What its library calls a decorator, whatever name it was imported under. It is empty for the program's own."""
    function = decorator.func if isinstance(decorator, ast.Call) else decorator
    return interp.library_name(function).rpartition(".")[2]


def _base(interp: Interpreter, written: ast.expr) -> Value:
    value = interp.eval(written.value if isinstance(written, ast.Subscript) else written)
    # Where a condition chooses between libraries, as between two names of Lightning, the first stands for all.
    alternatives = arms(value)
    return alternatives[0] if {type(arm) for arm in alternatives} == {Library} else value


def define_class(interp: Interpreter, node: ast.ClassDef, frame: Frame) -> Class:
    parents = [_base(interp, written) for written in node.bases]
    made = Class(node, frame, parents)
    for parent in parents:
        if type(parent) is not Class:
            name = parent.name if type(parent) is Library else ""
            made.unseen_bases.append(name)
            made.has_unseen_members |= not bases.is_transparent(name)
            made.is_module |= bases.is_module(name)
    is_dataclass = any(_decorator_name(interp, decorator) == "dataclass" for decorator in node.decorator_list)
    made.is_record = is_dataclass or any(map(bases.is_named_tuple, made.unseen_bases))
    for statement in node.body:
        if isinstance(statement, NamedFunction | ast.ClassDef):
            accessors = [getattr(decorator, "attr", "") for decorator in statement.decorator_list]
            if "setter" not in accessors and "deleter" not in accessors:
                made.statements[statement.name] = statement
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in assignment_targets(statement):
                if isinstance(target, ast.Name):
                    made.statements[target.id] = statement
    return made


def class_member(interp: Interpreter, mro: list[Class], name: str) -> Value:
    """The first definition of the name among the classes, worked out when it is first needed."""
    for owner in mro:
        if name not in owner.members and name in owner.statements:
            owner.members[name] = ABSENT  # A definition that refers to itself sees this.
            before = interp.frame, interp.guard, interp.iterations
            interp.go_to_top_level(owner.outer)
            owner.members[name] = _member_value(interp, owner, owner.statements[name])
            interp.frame, interp.guard, interp.iterations = before
        if owner.members.get(name, ABSENT) is not ABSENT:
            return owner.members[name]
    return ABSENT


def _member_value(interp: Interpreter, owner: Class, statement: ast.stmt) -> Value:
    if isinstance(statement, NamedFunction):
        return define_function(interp, statement, owner.outer, owner)
    if isinstance(statement, ast.ClassDef):
        return define_class(interp, statement, owner.outer)
    value = getattr(statement, "value", None)
    if isinstance(value, ast.Name) and value.id in owner.statements:  # This is a second name for another member.
        return class_member(interp, [owner], value.id)
    return interp.eval(value) if value else ABSENT


def has_method(interp: Interpreter, value: Instance, name: str) -> bool:
    return value.cls is not None and class_member(interp, value.cls.mro, name) is not ABSENT


def call_if_defined(interp: Interpreter, value: Instance, name: str, arguments: list[Value], at: ast.AST) -> Value:
    """Call a method such as __getitem__, if the class has it."""
    return (
        interp.call_method(value, name, Call(at, arguments, {}))
        if has_method(interp, value, name)
        else interp.opaque(at, [value])
    )


def default_expressions(node: Definition) -> dict[str, ast.expr]:
    signature = node.args
    positional = zip(reversed(signature.posonlyargs + signature.args), reversed(signature.defaults), strict=False)
    named = zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
    return {parameter.arg: default for parameter, default in (*positional, *named) if default}

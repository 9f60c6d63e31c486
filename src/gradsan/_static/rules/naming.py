"""The names by which the program knows its tensors and weights."""

from __future__ import annotations

import ast
import bisect
from collections.abc import Iterable

from gradsan._static.flow.guards import Value
from gradsan._static.flow.values import Layer, Tensor, Unknown, contents, is_module, is_module_container
from gradsan._static.graph import Binding, Node, Weight
from gradsan._static.pytorch import modules
from gradsan._static.record import ExecutionRecord

# A longer expression would not read as a name in a sentence.
_LONGEST_NAME = 48
# The statement that makes a node ends soon after it, so only this many of the next bindings are searched.
_BINDINGS_SEARCHED = 50


def text(node: ast.AST | None) -> str | None:
    """An expression as a name that the user could type, if it is short enough to be one."""
    if node is None:
        return None
    written = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ast.unparse(node)
    return written if len(written) <= _LONGEST_NAME else None


def binding_name(binding: Binding) -> str | None:
    """The name that a binding gives. An item goes by the name of its container, unless its key is a text."""
    target = binding.target
    while isinstance(target, ast.Subscript) and not isinstance(getattr(target.slice, "value", None), str):
        target = target.value
    while isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute) and binding.how == "item":
        target = target.func.value  # This is a chain of operations in place.
    return text(target)


def name_of(node: Node) -> str | None:
    """The first name that a value had."""
    names = (binding_name(binding) for binding in node.bindings)
    return next(filter(None, names), None)


def distinct(names: Iterable[str | None]) -> tuple[str, ...]:
    """The names that are known, each once and in their order."""
    return tuple(dict.fromkeys(name for name in names if name))


def _weights_in(value: Value) -> set[Weight]:
    if type(value) is Unknown and value.parameters:
        value = value.parameters
    if isinstance(value, Tensor):
        return {value.weight} if value.weight else set()
    if not (is_module(value) or is_module_container(value)):
        return set()
    owned = (item.weight if type(item) is Layer else item for item in contents(value, objects=True))
    return {item.weight for item in owned if type(item) is Tensor and item.weight}


def weight_names(record: ExecutionRecord, weights: Iterable[Weight], among: Iterable[Weight] = ()) -> list[str]:
    """Names for the weights: of the largest modules that hold no others, except any `among` these."""
    unnamed = set(weights)
    made_at = {}
    for held, target in _holders(record, unnamed, unnamed.union(among)):
        name = text(target) if held & unnamed else None
        if name:
            made_at[name] = min(weight.node.time for weight in held & unnamed)
            unnamed -= held
    for weight in unnamed:
        name = _unseen_module_name(weight)
        if name:
            made_at[name] = weight.node.time
    # The weights of an unseen module have the time of their first use, negated.
    return sorted(made_at, key=lambda name: (abs(made_at[name]), name))


def _holders(record: ExecutionRecord, wanted: set[Weight], allowed: set[Weight]) -> list[tuple[set[Weight], ast.AST]]:
    """The named values that hold any of the wanted weights, each with all its weights, and the best name first."""
    ranked = []
    for moment, target, value in record.named:
        if moment.at is target:  # A loop's variable is a poor name.
            continue
        held = _weights_in(value)
        if held & wanted:
            holds_others = not held <= allowed
            size_rank = len(held) if holds_others else -len(held)
            is_inner_name = moment.frame.owner is not None and moment.frame.owner.is_module
            ranked.append(((holds_others, size_rank, is_inner_name), held, target))
    ranked.sort(key=lambda entry: entry[0])
    return [(held, target) for _, held, target in ranked]


def _unseen_module_name(weight: Weight) -> str | None:
    """The `model` of the `model(x)` or `model.parameters()` that first needed the weight."""
    if not weight.unseen or not isinstance(weight.node.at, ast.Call):
        return None
    function = weight.node.at.func
    if isinstance(function, ast.Attribute) and function.attr in modules.METHODS:
        function = function.value
    return text(function)


def result_name(record: ExecutionRecord, node: Node) -> str | None:
    """The name that is assigned by the statement which makes the node."""
    start = bisect.bisect(record.bindings, node.time, key=lambda binding: binding.time)
    for binding in record.bindings[start : start + _BINDINGS_SEARCHED]:
        statement = binding.at
        if not isinstance(statement, ast.stmt) or binding.frame.source is not node.frame.source:
            continue
        if statement.lineno <= getattr(node.at, "lineno", 0) <= (statement.end_lineno or 0):
            return binding_name(binding)
    return name_of(node)

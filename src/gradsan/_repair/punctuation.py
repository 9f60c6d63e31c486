"""Keep parentheses and commas right when an expression or a call is changed with LibCST."""

from __future__ import annotations

from typing import Any

import libcst as cst

# These expressions bind loosely, so they need parentheses before `.method()` or as an operand.
LOOSE = (cst.BinaryOperation, cst.UnaryOperation, cst.BooleanOperation, cst.Comparison, cst.IfExp, cst.Lambda)
# These expressions need their parentheses nearly everywhere.
BRACKETED = (cst.Tuple, cst.GeneratorExp, cst.NamedExpr, cst.Yield, cst.Await)
_PRODUCTS = (cst.Multiply, cst.Divide, cst.MatrixMultiply, cst.Power)
_NO_SPACE = cst.SimpleWhitespace("")
_EQUALS = cst.AssignEqual(_NO_SPACE, _NO_SPACE)


def code_of(node: cst.CSTNode) -> str:
    return cst.Module(()).code_for_node(node)


def in_brackets(node: Any) -> Any:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def needs_brackets(part: Any, whole: Any, field: str) -> bool:
    """Whether `part` needs parentheses as this field of `whole`. Only the terms of a sum are spared them."""
    if not isinstance(part, LOOSE + BRACKETED):
        return False
    is_sum = isinstance(whole, cst.BinaryOperation) and isinstance(whole.operator, cst.Add | cst.Subtract)
    if not is_sum or not isinstance(part, cst.BinaryOperation):
        return True
    if isinstance(part.operator, cst.Add | cst.Subtract):
        return field != "left"
    return not isinstance(part.operator, _PRODUCTS)


def with_keyword(call: cst.Call, name: str, value: str | None) -> cst.Call:
    """Set a keyword argument, or with None remove it."""
    given = list(call.args)
    index = next((index for index, one in enumerate(given) if one.keyword and one.keyword.value == name), None)
    if value is None:
        if index is not None:
            _remove_argument(given, index)
    elif index is None:
        _append_argument(given, cst.Arg(cst.parse_expression(value), cst.Name(name), _EQUALS))
    else:
        given[index] = given[index].with_changes(value=cst.parse_expression(value))
    if not given:
        return call.with_changes(args=given, whitespace_before_args=_NO_SPACE)
    return call.with_changes(args=given)


def _append_argument(given: list[cst.Arg], new: cst.Arg) -> None:
    """The new argument takes over the trailing comma and line break of the last, so that the call keeps its form."""
    if not given:
        given.append(new)
        return
    if isinstance(given[0].value, cst.GeneratorExp):
        given[0] = given[0].with_changes(value=in_brackets(given[0].value))
    last = given[-1]
    # To copy the separator of the earlier arguments could repeat a comment, so with a comment a plain comma is used.
    has_comment = "#" in code_of(cst.Call(cst.Name("f"), given))
    comma = given[-2].comma if len(given) > 1 and not has_comment else cst.MaybeSentinel.DEFAULT
    given[-1] = last.with_changes(comma=comma, whitespace_after_arg=_NO_SPACE)
    given.append(new.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg))


def _remove_argument(given: list[cst.Arg], index: int) -> None:
    removed = given.pop(index)
    was_last = index == len(given)
    if given and was_last and "#" not in code_of(given[-1]):
        given[-1] = given[-1].with_changes(comma=removed.comma, whitespace_after_arg=removed.whitespace_after_arg)

"""Answer questions about the program's values, by running a copy of its code that reports them."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch

from gradsan._repair.trial.record import Answer, Question, Shape, Span, span_of
from gradsan._watch import private, tensors
from gradsan._watch.census import Census, Path

_NOTE, _PEEK = "__gradsan_note__", "__gradsan_peek__"
_WIDEST, _DEEPEST, _MOST_SHAPES, _SEARCH = 12, 4, 16, 30_000


class Survey:
    def __init__(self, questions: Sequence[Question], answers: dict[Question, Answer]) -> None:
        self._questions = questions
        self._answers = [answers.setdefault(question, Answer()) for question in questions]
        vars(builtins).update({_NOTE: self._note, _PEEK: self._peek})

    def instrument(self, file: str, tree: ast.Module) -> ast.Module:
        asked: dict[Span, list[tuple[int, Question]]] = {}
        for number, question in enumerate(self._questions):
            if question.file == file:
                asked.setdefault(question.span, []).append((number, question))
        return ast.fix_missing_locations(_Instrument(asked).visit(tree)) if asked else tree

    def _note(self, number: int, value: object) -> object:
        answer = self._answers[number]
        answer.count += 1
        if len(answer.shapes) < _MOST_SHAPES and (answer.count < 200 or answer.count % 7 == 0 or value is None):
            with private.unobserved():
                answer.shapes.add(shape_of(value))
        return value

    def _peek(self, number: int) -> None:
        frame, question, answer = sys._getframe(1), self._questions[number], self._answers[number]

        def evaluate(text: str) -> object:
            try:
                return eval(text, frame.f_globals, frame.f_locals)
            except Exception:
                return _Unbound

        if question.when != "holders":
            self._note(number, evaluate(question.text))
            return
        answer.count += 1
        if (
            answer.count <= 3
            or answer.count & (answer.count - 1) == 0
            or (not answer.holders and answer.count % 25 == 0)
        ):
            for text in _holders(Census([frame], _SEARCH), question.text, frame.f_code):
                answer.holders.setdefault(text, {Shape("unbound")} if answer.count > 3 else set())
        for text, shapes in answer.holders.items():
            if len(shapes) < _MOST_SHAPES:
                shapes.add(shape_of(evaluate(text)))


class _Unbound:
    """What an expression gives that cannot be evaluated."""


def _holders(census: Census, word: str, scope: object) -> list[str]:
    """For each tensor with a graph, the shortest way to the `word` that holds it, from a local if there is one."""
    found: dict[str, None] = {}
    for tensor in census.tensors:
        if tensors.node_of(tensor) is None:
            continue
        ways = [
            Path(path.steps[: index + 1])
            for path in census.holders.paths(id(tensor))
            for index, step in enumerate(path.steps)
            if step.text.strip("\"'") == word and path.steps[0].scope in (None, scope)
        ]
        usable = [way for way in ways if not way.has("call")]
        if usable:
            found[str(min(usable, key=lambda way: (way.steps[0].scope is None, len(str(way)))))] = None
    return list(found)


def shape_of(value: Any, depth: int = _DEEPEST) -> Shape:
    def nest(kind: str, items: Any) -> Shape:
        return Shape(kind, tuple((str(name), shape_of(item, depth - 1)) for name, item in islice(items, _WIDEST)))

    kind = type(value)
    if tensors.is_tensor(value):
        return Shape("tensor" if not value.requires_grad else "leaf" if tensors.is_leaf(value) else "graph")
    if value is None or value is _Unbound:
        return Shape("none" if value is None else "unbound")
    if issubclass(kind, torch.nn.Module):
        return Shape("module")
    if kind.__module__ == "numpy" and kind.__name__ == "ndarray":
        return Shape("array")
    if not depth:
        return Shape("other")
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return nest("named", zip(kind._fields, value, strict=False))
    if kind in (tuple, list, deque):
        return nest(kind.__name__, (("", item) for item in value))
    if issubclass(kind, dict):
        return nest("dict", (("", item) for item in dict.values(value)))
    if dataclasses.is_dataclass(kind):
        return nest("record", ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(kind)))
    return Shape("other")


class _Instrument(ast.NodeTransformer):
    def __init__(self, asked: dict[Span, list[tuple[int, Question]]]) -> None:
        self._asked = asked

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        here = self._asked.get(span_of(node), ())

        def call(name: str, number: int, *rest: ast.expr) -> ast.Call:
            return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), [ast.Constant(number), *rest], []), node)

        def peeks(wanted: Callable[[str], bool]) -> list[ast.stmt]:
            return [ast.copy_location(ast.Expr(call(_PEEK, n)), node) for n, question in here if wanted(question.when)]

        if isinstance(node, ast.stmt):
            return [*peeks("before".__eq__), node, *peeks(("after", "holders").__contains__)]
        if isinstance(node, ast.expr) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return next((call(_NOTE, number, node) for number, question in here if question.when == "value"), node)
        return node

"""Answer questions about the program's values, by running a copy of its code that reports them."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import sys
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from gradsan._model.paths import Path, best
from gradsan._repair.trial.record import Answer, Question, Shape, Span, span_of
from gradsan._torch import private
from gradsan._watch import tensors
from gradsan._watch.heap_search import HeapSearch

# The instrumented code calls these builtins: one around an expression, and the other beside a statement.
_NOTE = "__gradsan_note__"
_PEEK = "__gradsan_peek__"

# A shape only has to tell how to write an edit, so a few items, levels and variants of a value are enough.
_MOST_ITEMS = 12
_MOST_LEVELS = 4
_MOST_SHAPES = 16
# In a hot loop, values are sampled after the first few hundred. A prime step seldom falls in with the program's cycles.
_ALWAYS_NOTED = 200
_NOTE_EVERY = 7
# A search of the heap is slow, so it is bounded, and after the first few visits it is made only now and then.
_SEARCH_BUDGET = 30_000
_ALWAYS_SEARCHED = 3
_SEARCH_EVERY = 25


class ValueRecorder:
    """Instruments the program's code, and fills in `answers` as that code runs."""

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
        # None is never skipped, since an edit that does not allow for it would crash.
        is_sampled = answer.count < _ALWAYS_NOTED or answer.count % _NOTE_EVERY == 0 or value is None
        if is_sampled and len(answer.shapes) < _MOST_SHAPES:
            with private.unobserved():
                answer.shapes.add(shape_of(value))
        return value

    def _peek(self, number: int) -> None:
        frame = sys._getframe(1)
        question = self._questions[number]
        answer = self._answers[number]

        def evaluate(text: str) -> object:
            try:
                return eval(text, frame.f_globals, frame.f_locals)
            except Exception:
                return _Unbound

        if question.when != "holders":
            self._note(number, evaluate(question.text))
            return
        answer.count += 1
        if _is_search_due(answer):
            for text in _holders(HeapSearch([frame], _SEARCH_BUDGET), question.text, frame.f_code):
                # A path that turns up late may not exist in the earlier iterations.
                is_late = answer.count > _ALWAYS_SEARCHED
                answer.holders.setdefault(text, {Shape("unbound")} if is_late else set())
        for text, shapes in answer.holders.items():
            if len(shapes) < _MOST_SHAPES:
                shapes.add(shape_of(evaluate(text)))


class _Unbound:
    """What an expression gives that cannot be evaluated."""


def _is_search_due(answer: Answer) -> bool:
    is_power_of_two = answer.count.bit_count() == 1
    if answer.count <= _ALWAYS_SEARCHED or is_power_of_two:
        return True
    return not answer.holders and answer.count % _SEARCH_EVERY == 0


def _holders(heap: HeapSearch, word: str, scope: object) -> list[str]:
    """For each tensor with a graph, the best path to the `word` that holds it, from a local if there is one."""
    found = []
    for tensor in heap.tensors:
        if tensors.node_of(tensor) is None:
            continue
        prefixes = []
        for path in heap.holders.paths(id(tensor)):
            for index, step in enumerate(path.steps):
                if step.text.strip("\"'") == word and path.steps[0].scope in (None, scope):
                    prefixes.append(Path(path.steps[: index + 1]))
        usable = [path for path in prefixes if not path.has("call")]
        from_locals = [path for path in usable if path.steps[0].scope is not None]
        if usable:
            found.append(str(best(from_locals or usable)))
    return list(dict.fromkeys(found))


def shape_of(value: Any, depth: int = _MOST_LEVELS) -> Shape:
    def nest(kind: str, items: Any) -> Shape:
        return Shape(kind, tuple((str(name), shape_of(item, depth - 1)) for name, item in islice(items, _MOST_ITEMS)))

    kind = type(value)
    if tensors.is_tensor(value):
        if not value.requires_grad:
            return Shape("tensor")
        return Shape("leaf" if tensors.is_leaf(value) else "graph")
    if value is None:
        return Shape("none")
    if value is _Unbound:
        return Shape("unbound")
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
    """Adds a call for each question, which passes on that question's number."""

    def __init__(self, asked: dict[Span, list[tuple[int, Question]]]) -> None:
        self._asked = asked

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        if isinstance(node, ast.stmt):
            return [*self._peeks(node, "before"), node, *self._peeks(node, "after", "holders")]
        if isinstance(node, ast.expr) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            numbers = self._numbers(node, "value")
            if numbers:
                return _call(_NOTE, [ast.Constant(numbers[0]), node], at=node)
        return node

    def _numbers(self, node: ast.AST, *whens: str) -> list[int]:
        return [number for number, question in self._asked.get(span_of(node), ()) if question.when in whens]

    def _peeks(self, statement: ast.stmt, *whens: str) -> list[ast.stmt]:
        calls = [_call(_PEEK, [ast.Constant(number)], at=statement) for number in self._numbers(statement, *whens)]
        return [ast.copy_location(ast.Expr(call), statement) for call in calls]


def _call(name: str, arguments: list[ast.expr], at: ast.AST) -> ast.Call:
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), arguments, []), at)

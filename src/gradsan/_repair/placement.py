"""Whether an edit leaves a statement where it was. When a snapshot is taken, or an update made, no loss need show."""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from gradsan._source.syntax import parse

Fate = Literal["unchanged", "copies", "rewritten", "gone", "unknown"]
_COPYING = ("clone", "copy", "deepcopy", "array", "tensor", "tolist")


class _Step(NamedTuple):
    """A simple statement, with the headers of the functions, loops and branches that decide when it runs."""

    headers: tuple[str, ...]
    code: str


def fate(before: bytes, after: bytes, line: int, words: Sequence[str]) -> Fate:
    """What an edit does to the statement in this line. One that takes its place must have one of the words."""
    old = list(_steps(parse(before).body, ()))
    new = [step for step, _ in _steps(parse(after).body, ())]
    index = next((at for at, (_, one) in enumerate(old) if one.lineno <= line <= (one.end_lineno or line)), None)
    if index is None:
        return "unknown"
    step = old[index][0]
    opcodes = difflib.SequenceMatcher(None, [one for one, _ in old], new, autojunk=False).get_opcodes()
    tag, _, _, start, end = next(opcode for opcode in opcodes if opcode[1] <= index < opcode[2])
    if tag == "equal":
        return "unchanged"
    names = set(words) & _words(step) or _words(step)
    in_its_place = [one for one in new[start:end] if one.headers[: len(step.headers)] == step.headers]
    successors = [one for one in in_its_place if names & _words(one)]
    if not successors:
        return "gone"
    return "copies" if any(_copying(one) - _copying(step) for one in successors) else "rewritten"


def _copying(step: _Step) -> set[str]:
    return _words(step).intersection(_COPYING)


def _words(step: _Step) -> set[str]:
    return set(re.findall(r"\w+", step.code))


def _steps(block: Sequence[ast.stmt], headers: tuple[str, ...]) -> Iterator[tuple[_Step, ast.stmt]]:
    for statement in block:
        if isinstance(statement, ast.With):
            yield from _steps(statement.body, headers)
        elif isinstance(statement, ast.If | ast.For | ast.While | ast.FunctionDef | ast.ClassDef):
            header = ast.unparse(statement).split("\n")[0]
            yield from _steps(statement.body, (*headers, header))
            yield from _steps(getattr(statement, "orelse", ()), (*headers, f"else of {header}"))
        else:
            yield _Step(headers, ast.unparse(statement)), statement

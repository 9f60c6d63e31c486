"""Which functions of a file can reach a backward pass. This is judged from the text, which is cheap."""

from __future__ import annotations

import ast
import bisect
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gradsan._errors import UsageError
from gradsan._static import sources
from gradsan._static.project import Project
from gradsan._static.sources import Source

_FRAMEWORK_STEPS = ("training_step", "compute_loss")
_ANY_MENTION = re.compile(r"\b(\w+)([(,)])")
_NOT_CALLED_BY_NAME = ("forward", "backward", "apply")


class FunctionSpan(NamedTuple):
    first: int
    last: int
    node: ast.FunctionDef | ast.AsyncFunctionDef
    owner: ast.ClassDef | None


def find_training(project: Project, source: Source, depth: int) -> tuple[list[FunctionSpan], bool]:
    """The functions that can reach a backward, those nearest to it first, and whether the top level can."""
    is_script = depth or not project.is_package(os.path.dirname(source.path)) or "__main__" in source.text
    wanted = _imported_training(project, source, depth) if is_script and depth < 3 else set()
    if not wanted and not _may_train(source.text):
        return [], False
    functions = sorted(functions_in(source), key=lambda function: function.first)
    starts = [function.first for function in functions]
    namesakes = Counter(function.node.name for function in functions)
    found = {f.first: f for f in functions if f.node.name in _FRAMEWORK_STEPS and is_framework_step(f)}
    wanted |= {function.owner.name for function in found.values() if function.owner}
    lines, from_top = source.pass_lines, False
    known: set[str] = set()
    while lines or wanted:
        for line in lines:
            function = functions[bisect.bisect_right(starts, line) - 1] if functions else None
            if function is None or not function.first <= line <= function.last:
                from_top = True
            elif function.first not in found:
                found[function.first] = function
                name = function.node.name
                if name == "__init__" and function.owner:
                    wanted.add(function.owner.name)
                elif name not in _NOT_CALLED_BY_NAME and not name.startswith("__"):
                    wanted |= {name} if is_script or namesakes[name] == 1 else set()
        lines = list(_mentions(source, wanted - known))
        known |= wanted
        wanted = set()
    return list(found.values()), from_top or bool(is_script and found)


def _may_train(text: str) -> bool:
    return sources.mentions_pass(text) or any(f"def {step}(" in text for step in _FRAMEWORK_STEPS)


def is_framework_step(function: FunctionSpan) -> bool:
    bases = [ast.unparse(base) for base in function.owner.bases] if function.owner else []
    if function.node.name == "compute_loss":
        return any(base.endswith("Trainer") for base in bases)
    return function.node.name == "training_step" and any(not base.endswith("Trainer") for base in bases)


def _mentions(source: Source, names: set[str]) -> Iterator[int]:
    """The lines where one of the names is called, or handed to something that will call it."""
    few = [re.compile(rf"({re.escape(name)})([(,)])") for name in sorted(names)] if len(names) < 16 else [_ANY_MENTION]
    for line, match in (hit for pattern in few for hit in source.lines_matching(pattern)):
        before = source.text[max(0, match.start() - 6) : match.start()]
        if match[1] not in names or before[-1:].isalnum() or before[-1:] == "_":
            continue
        if not before.endswith(("def ", "class ")) if match[2] == "(" else before[-1:] in ("(", "=", "."):
            yield line


def functions_in(source: Source) -> Iterator[FunctionSpan]:
    for statement in sources.top_level(source.tree.body):
        owner = statement if isinstance(statement, ast.ClassDef) else None
        for node in owner.body if owner else [statement]:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield FunctionSpan(node.lineno, node.end_lineno or 0, node, owner)


def _imported_training(project: Project, source: Source, depth: int) -> set[str]:
    """The names, in the project's modules that this file imports, of what can reach a backward."""
    found: set[str] = set()
    for statement in sources.top_level(source.tree.body):
        paths: list[str | None] = []
        if isinstance(statement, ast.Import):
            paths = [project.locate(source, alias.name, 0) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            home = project.locate(source, statement.module or "", statement.level)
            paths = [home, *(project.submodule(home, alias.name) for alias in statement.names)] if home else []
        for path in filter(None, (project.file_of(path) for path in paths if path)):
            if path not in project.trains:
                project.trains[path] = frozenset()
                project.trains[path] = _training_names(project, path, depth + 1)
            found |= project.trains[path]
    return found


def _training_names(project: Project, path: str, depth: int) -> frozenset[str]:
    try:
        text = sources.read(path).decode("utf-8", "replace")
    except UsageError:
        return frozenset()
    is_index = path.endswith("__init__.py") and len(text) < 5000
    source = project.module(path) if is_index or _may_train(text) else None
    if source is None:
        return frozenset()
    functions = find_training(project, source, depth)[0]
    found = {f.owner.name if f.owner and f.node.name in _FRAMEWORK_STEPS else f.node.name for f in functions}
    found |= _imported_training(project, source, depth) if is_index and depth < 3 else set()
    return frozenset(found.difference(_NOT_CALLED_BY_NAME))

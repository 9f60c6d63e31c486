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
from gradsan._source.syntax import NamedFunction
from gradsan._static import sources
from gradsan._static.flow import definitions
from gradsan._static.flow.limits import LimitReached
from gradsan._static.flow.wiring import WiredInterpreter
from gradsan._static.project import ProjectFiles
from gradsan._static.pytorch import frameworks
from gradsan._static.sources import SourceFile

_FRAMEWORK_STEPS = ("training_step", "compute_loss")
_ANY_MENTION = re.compile(r"\b(\w+)([(,)])")
# A script is this near to its training code, and each further level of imports reads many more files.
_DEEPEST_IMPORTS = 3
# From this many names on, one search for any name is faster than a search for each.
_MANY_NAMES = 16
# An __init__.py of fewer characters than this is taken for an index, which passes on the names of other files.
_LONGEST_INDEX = 5000


class FunctionSpan(NamedTuple):
    """A function or method, with its first and last line."""

    first: int
    last: int
    node: NamedFunction
    owner: ast.ClassDef | None


def find_training(project: ProjectFiles, source: SourceFile, depth: int = 0) -> tuple[list[FunctionSpan], bool]:
    """The functions that can reach a backward, those nearest to it first, and whether the top level can.

    `depth` counts the imports that led to this file. The search starts at the lines that call backward, and goes
    on to the lines that mention a function found so far.
    """
    is_script = depth > 0 or not project.is_package(os.path.dirname(source.path)) or "__main__" in source.text
    new_names = _imported_training(project, source, depth) if is_script else set()
    if not new_names and not _may_train(source.text):
        return [], False
    functions = sorted(functions_in(source), key=lambda function: function.first)
    name_counts = Counter(function.node.name for function in functions)
    found = {function.first: function for function in functions if _is_framework_step(project, source, function)}
    new_names |= {function.owner.name for function in found.values() if function.owner}
    lines = source.pass_lines
    top_level_trains = False
    searched_names: set[str] = set()
    while lines or new_names:
        for line in lines:
            function = _function_at(functions, line)
            if function is None:
                top_level_trains = True
            elif function.first not in found:
                found[function.first] = function
                # In a library, a name that several functions share would lead to most of the file.
                name = _name_to_search(function, unambiguous=is_script or name_counts[function.node.name] == 1)
                if name:
                    new_names.add(name)
        lines = list(_mentions(source, new_names - searched_names))
        searched_names |= new_names
        new_names = set()
    return list(found.values()), top_level_trains or (is_script and bool(found))


def _function_at(functions: list[FunctionSpan], line: int) -> FunctionSpan | None:
    """The function that has this line. The functions are in the order of their lines."""
    position = bisect.bisect_right(functions, line, key=lambda function: function.first) - 1
    if position >= 0 and line <= functions[position].last:
        return functions[position]
    return None


def _name_to_search(function: FunctionSpan, *, unambiguous: bool) -> str | None:
    """The name by which the function's callers can be found."""
    name = function.node.name
    if name == "__init__" and function.owner:
        return function.owner.name
    is_called_by_python = name.startswith("__") and name.endswith("__")
    if is_called_by_python or not unambiguous:
        return None
    return name


def _may_train(text: str) -> bool:
    return sources.mentions_pass(text) or any(f"def {step}(" in text for step in _FRAMEWORK_STEPS)


def _is_framework_step(project: ProjectFiles, source: SourceFile, function: FunctionSpan) -> bool:
    """Whether it is the method that Lightning, or Transformers' Trainer, calls for each batch."""
    if function.node.name not in _FRAMEWORK_STEPS or function.owner is None:
        return False
    # The text does not tell where a class derives from, since a base may be an alias or a class of the program's.
    interp = WiredInterpreter(project, source, lines=0)
    interp.frame.lazy = True
    try:
        owner = definitions.define_class(interp, function.owner, interp.frame)
    except LimitReached:
        return True  # It is followed then, so that the limit is reported.
    return frameworks.is_trainer(owner) if function.node.name == "compute_loss" else frameworks.is_lightning(owner)


def _mentions(source: SourceFile, names: set[str]) -> Iterator[int]:
    """The lines where one of the names is called, or handed to something that will call it."""
    if len(names) < _MANY_NAMES:
        patterns = [re.compile(rf"({re.escape(name)})([(,)])") for name in sorted(names)]
    else:
        patterns = [_ANY_MENTION]
    for pattern in patterns:
        for line, match in source.lines_matching(pattern):
            if match[1] in names and _is_use(source.text, match) and source.is_code(match):
                yield line


def _is_use(text: str, match: re.Match[str]) -> bool:
    start = match.start()
    previous = text[start - 1] if start else ""
    if previous.isalnum() or previous == "_":  # The match is only the end of a longer name.
        return False
    if match[2] == "(":
        return not text.endswith(("def ", "class "), 0, start)
    return previous in ("(", "=", ".")


def functions_in(source: SourceFile) -> Iterator[FunctionSpan]:
    """The functions at the top level of a file, and the methods of its classes there."""
    for statement in sources.top_level(source.tree.body):
        owner = statement if isinstance(statement, ast.ClassDef) else None
        candidates = owner.body if owner else [statement]
        for node in candidates:
            if isinstance(node, NamedFunction):
                yield FunctionSpan(node.lineno, node.end_lineno or 0, node, owner)


def _imported_training(project: ProjectFiles, source: SourceFile, depth: int) -> set[str]:
    """The names, in the project's modules that this file imports, of what can reach a backward."""
    found: set[str] = set()
    if depth >= _DEEPEST_IMPORTS:
        return found
    for statement in sources.top_level(source.tree.body):
        for path in _imported_files(project, source, statement):
            if path not in project.training_names:
                project.training_names[path] = frozenset()  # A file that imports itself in a circle sees this.
                project.training_names[path] = _training_names(project, path, depth + 1)
            found |= project.training_names[path]
        if isinstance(statement, ast.ImportFrom):
            found |= {alias.asname for alias in statement.names if alias.asname and alias.name in found}
    return found


def _imported_files(project: ProjectFiles, source: SourceFile, statement: ast.stmt) -> list[str]:
    paths: list[str | None] = []
    if isinstance(statement, ast.Import):
        paths = [project.locate(source, alias.name, 0) for alias in statement.names]
    elif isinstance(statement, ast.ImportFrom):
        home = project.locate(source, statement.module or "", statement.level)
        if home:
            paths = [home, *(project.submodule(home, alias.name) for alias in statement.names)]
    files = [project.file_of(path) for path in paths if path]
    return [file for file in files if file]


def _training_names(project: ProjectFiles, path: str, depth: int) -> frozenset[str]:
    """The names by which another file can reach a backward in this one."""
    try:
        text = sources.read(path).decode("utf-8", "replace")
    except UsageError:
        return frozenset()
    is_index = path.endswith("__init__.py") and len(text) < _LONGEST_INDEX
    source = project.module(path) if is_index or _may_train(text) else None
    if source is None:
        return frozenset()
    functions, _ = find_training(project, source, depth)
    found = set()
    for function in functions:
        if function.owner and _is_framework_step(project, source, function):
            found.add(function.owner.name)
        else:
            found.add(function.node.name)
    if is_index:
        found |= _imported_training(project, source, depth)
    return frozenset(found)

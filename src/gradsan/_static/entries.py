"""Where to start following a file.

Only code that can reach a backward is followed: the file's top level if it trains, then each
function that does and that nothing followed so far has called, callers before those they call.
"""

from __future__ import annotations

import ast
import bisect
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gradsan._errors import UsageError
from gradsan._static import sources
from gradsan._static.flow import calls, loops, names
from gradsan._static.flow.guards import Value
from gradsan._static.flow.limits import LimitReached
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Instance, contents, given, histories, is_constant
from gradsan._static.project import Project
from gradsan._static.pytorch import frameworks
from gradsan._static.sources import Source

_FRAMEWORK_STEPS = ("training_step", "compute_loss")
_ANY_MENTION = re.compile(r"\b(\w+)([(,)])")
_NOT_CALLED_BY_NAME = ("forward", "backward", "apply")


class Function(NamedTuple):
    first: int
    last: int
    node: ast.FunctionDef | ast.AsyncFunctionDef
    owner: ast.ClassDef | None


class Run(NamedTuple):
    """One entry point, followed. `entry` is None for the top level."""

    machine: Machine
    entry: ast.FunctionDef | ast.AsyncFunctionDef | None
    cut_short: str | None  # why it was not followed to its end


def follow(project: Project, source: Source) -> Iterator[Run]:
    project.start = source.path
    functions, from_top = _training(project, source, 0)
    followed: set[ast.AST] = set()
    if from_top:
        yield (run := _run(project, source, None, lambda m: _top_level(m, source)))
        followed.update(run.machine.followed)
    for function in reversed(functions):
        if function.node not in followed:
            yield (run := _run(project, source, function.node, lambda m, f=function: _function(m, f)))  # type: ignore[misc]
            followed.update(run.machine.followed)


def _may_train(text: str) -> bool:
    return sources.mentions_pass(text) or any(f"def {step}(" in text for step in _FRAMEWORK_STEPS)


def _is_framework_step(function: Function) -> bool:
    bases = [ast.unparse(base) for base in function.owner.bases] if function.owner else []
    if function.node.name == "compute_loss":
        return any(base.endswith("Trainer") for base in bases)
    return function.node.name == "training_step" and any(not base.endswith("Trainer") for base in bases)


def _training(project: Project, source: Source, depth: int) -> tuple[list[Function], bool]:
    """The functions that can reach a backward, those nearest to it first, and whether the top level can."""
    is_script = depth or not project.is_package(os.path.dirname(source.path)) or "__main__" in source.text
    wanted = _imported_training(project, source, depth) if is_script and depth < 3 else set()
    if not wanted and not _may_train(source.text):
        return [], False
    functions = sorted(_functions(source), key=lambda function: function.first)
    starts = [function.first for function in functions]
    namesakes = Counter(function.node.name for function in functions)
    found = {f.first: f for f in functions if f.node.name in _FRAMEWORK_STEPS and _is_framework_step(f)}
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


def _mentions(source: Source, names: set[str]) -> Iterator[int]:
    """The lines where one of the names is called, or handed to something that will call it."""
    few = [re.compile(rf"({re.escape(name)})([(,)])") for name in sorted(names)] if len(names) < 16 else [_ANY_MENTION]
    for line, match in (hit for pattern in few for hit in source.lines_matching(pattern)):
        before = source.text[max(0, match.start() - 6) : match.start()]
        if match[1] not in names or before[-1:].isalnum() or before[-1:] == "_":
            continue
        if not before.endswith(("def ", "class ")) if match[2] == "(" else before[-1:] in ("(", "=", "."):
            yield line


def _functions(source: Source) -> Iterator[Function]:
    for statement in sources.top_level(source.tree.body):
        owner = statement if isinstance(statement, ast.ClassDef) else None
        for node in owner.body if owner else [statement]:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield Function(node.lineno, node.end_lineno or 0, node, owner)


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
    functions = _training(project, source, depth)[0]
    found = {f.owner.name if f.owner and f.node.name in _FRAMEWORK_STEPS else f.node.name for f in functions}
    found |= _imported_training(project, source, depth) if is_index and depth < 3 else set()
    return frozenset(found.difference(_NOT_CALLED_BY_NAME))


def _run(
    project: Project,
    source: Source,
    entry: ast.FunctionDef | ast.AsyncFunctionDef | None,
    action: Callable[[Machine], None],
) -> Run:
    lines = (entry.end_lineno or 0) - entry.lineno if entry else source.text.count("\n")
    m = Machine(project, source, lines)
    m.frame.lazy = entry is not None
    m.tape.complete = not source.problems
    try:
        action(m)
    except LimitReached as limit:
        m.tape.complete = False
        return Run(m, entry, str(limit))
    return Run(m, entry, None)


def _top_level(m: Machine, source: Source) -> None:
    m.tape.whole = True
    m.frame.variables["__name__"] = "__main__"
    m.run(source.tree.body)


def _function(m: Machine, function: Function) -> None:
    node, module = function.node, m.frame
    unknown = Call(node, [], {}, loose=True)
    if function.owner is None:
        result = calls.call(m, names.function(m, node, module), unknown)
        m.tape.escaped += histories(result, objects=True)
        m.tape.whole = bool(m.tape.optimizers) and is_constant(result)
        return
    names.define(m, function.owner, module)
    owner = module.variables[function.owner.name]
    by_framework = frameworks.is_lightning(owner) or frameworks.is_trainer(owner)
    if _is_framework_step(function) and not by_framework and not module.source.has_pass(node):
        return
    instance = calls.instantiate(m, owner, Call(function.owner, [], {}, loose=True))
    if type(instance) is not Instance or node.name == "__init__":
        return
    if node.name == "training_step" and frameworks.is_lightning(owner):
        frameworks.run_lightning(m, instance, node)
    elif node.name == "compute_loss" and frameworks.is_trainer(owner):
        frameworks.run_trainer(m, instance, node)
    else:
        _method(m, instance, node)
    m.tape.escaped += histories(instance, objects=True)


def _method(m: Machine, instance: Instance, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
    """Call a method whose caller was not seen: again, if it looks like one step of training."""
    for name, value in instance.attributes.items():
        if is_constant(value) and _set_elsewhere(m, name, node):
            instance.attributes[name] = given()
    turns = loops.Iterations(m, node, implied=True)

    def step() -> bool:
        m.tape.escaped += histories(calls.method(m, instance, node.name, Call(node, [], {}, loose=True)))
        return False

    turns.run(step)
    if m.tape.passes and m.tape.updates and all(len(done.turns) == 1 for done in m.tape.passes):
        while turns.count < turns.wanted():
            for holder in contents(instance, objects=True):
                _forget_what_others_change(m, holder, node)
            turns.run(step)
    turns.finish()


def _forget_what_others_change(m: Machine, holder: Value, at: ast.AST) -> None:
    """Between two steps, the unseen caller may call any other method."""
    if type(holder) is Instance:
        for name, value in holder.attributes.items():
            if any(node.inputs for node in histories(value)) and _set_elsewhere(m, name, None):
                holder.attributes[name] = m.opaque(at, [value])
                m.tape.escaped += histories(value)


def _set_elsewhere(m: Machine, name: str, entry: ast.AST | None) -> bool:
    """Whether code that has not been followed assigns, clears or detaches an attribute of this name."""
    change = re.compile(rf"\.{re.escape(name)}\b(?:[^\n=(]*(?<![=!<>])=(?!=)|[^\n]*(?:clear|detach_|pop)\(|\[:\]\n)")
    for frame in m.modules.values():
        hits = frame.source.lines_matching(change)
        lines = [line for line, match in hits if "#" not in frame.source.line_before(match)]
        seen = [f for f in _functions(frame.source) if f.node in m.followed or f.node is entry] if lines else []
        if not all(any(function.first <= line <= function.last for function in seen) for line in lines):
            return True
    return False

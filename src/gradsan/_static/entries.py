"""Where to start following a file.

Only code that can reach a backward is followed: the file's top level if it trains, then each
function that does and that nothing followed so far has called, callers before those they call.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from gradsan._source.syntax import NamedFunction
from gradsan._static import training_code
from gradsan._static.flow import calls, definitions, loop_runner, names
from gradsan._static.flow.guards import Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.limits import LimitReached
from gradsan._static.flow.values import Call, Instance, contents, external, histories, is_constant
from gradsan._static.flow.wiring import WiredInterpreter
from gradsan._static.project import ProjectFiles
from gradsan._static.pytorch import frameworks
from gradsan._static.sources import SourceFile
from gradsan._static.training_code import FunctionSpan


class EntryRun(NamedTuple):
    """One entry point, followed. `entry` is None for the top level."""

    interpreter: Interpreter
    entry: NamedFunction | None
    cut_short: str | None  # This says why it was not followed to its end.


def follow(project: ProjectFiles, source: SourceFile) -> Iterator[EntryRun]:
    project.start = source.path
    functions, top_level_trains = training_code.find_training(project, source)
    starts: list[FunctionSpan | None] = [None] if top_level_trains else []
    starts += reversed(functions)
    followed: set[ast.AST] = set()
    for function in starts:
        if function is None or function.node not in followed:
            run = _run(project, source, function)
            yield run
            followed.update(run.interpreter.followed)


def _run(project: ProjectFiles, source: SourceFile, function: FunctionSpan | None) -> EntryRun:
    """Follow a function, or with None the top level."""
    entry = function.node if function else None
    lines = function.last - function.first if function else source.text.count("\n")
    interp = WiredInterpreter(project, source, lines)
    interp.frame.lazy = function is not None
    interp.record.complete = not source.problems
    try:
        if function:
            _function(interp, function)
        else:
            _top_level(interp, source)
    except LimitReached as limit:
        interp.record.complete = False
        return EntryRun(interp, entry, str(limit))
    return EntryRun(interp, entry, None)


def _top_level(interp: Interpreter, source: SourceFile) -> None:
    interp.record.whole_program = True
    interp.frame.variables["__name__"] = "__main__"
    interp.run(source.tree.body)


def _function(interp: Interpreter, function: FunctionSpan) -> None:
    """Call a function with unknown arguments. For a method, an object is made first."""
    node = function.node
    module = interp.frame
    unknown = Call(node, [], {}, open_ended=True)
    if function.owner is None:
        result = interp.call(definitions.define_function(interp, node, module), unknown)
        interp.record.escaped += histories(result, objects=True)
        # A function that makes its own optimizer and returns nothing of its work is a whole program.
        interp.record.whole_program = bool(interp.record.optimizers) and is_constant(result)
        return
    names.define(interp, function.owner, module)
    owner = module.variables[function.owner.name]
    instance = calls.instantiate(interp, owner, Call(function.owner, [], {}, open_ended=True))
    if type(instance) is not Instance or node.name == "__init__":
        return
    if node.name == "training_step" and frameworks.is_lightning(owner):
        frameworks.run_lightning(interp, instance, node)
    elif node.name == "compute_loss" and frameworks.is_trainer(owner):
        frameworks.run_trainer(interp, instance, node)
    else:
        _method(interp, instance, node)
    interp.record.escaped += histories(instance, objects=True)


def _method(interp: Interpreter, instance: Instance, node: NamedFunction) -> None:
    """Call a method whose caller was not seen: again, if it looks like one step of training."""
    for name, value in instance.attributes.items():
        if is_constant(value) and _set_elsewhere(interp, name, node):
            instance.attributes[name] = external()
    runner = loop_runner.LoopRunner(interp, node, implied=True)

    def step() -> bool:
        interp.record.escaped += histories(interp.call_method(instance, node.name, Call(node, [], {}, open_ended=True)))
        return False

    runner.run(step)
    has_own_loop = any(len(backward.iterations) != 1 for backward in interp.record.passes)
    if interp.record.passes and interp.record.updates and not has_own_loop:
        while runner.count < runner.planned():
            for holder in contents(instance, objects=True):
                _forget_what_others_change(interp, holder, node)
            runner.run(step)
    runner.finish()


def _forget_what_others_change(interp: Interpreter, holder: Value, at: ast.AST) -> None:
    """Between two steps, the unseen caller may call any other method."""
    if type(holder) is Instance:
        for name, value in holder.attributes.items():
            if any(node.inputs for node in histories(value)) and _set_elsewhere(interp, name, None):
                holder.attributes[name] = interp.opaque(at, [value])
                interp.record.escaped += histories(value)


def _set_elsewhere(interp: Interpreter, name: str, entry: ast.AST | None) -> bool:
    """Whether code that has not been followed assigns, clears or detaches an attribute of this name."""
    assigned = r"[^\n=(]*(?<![=!<>])=(?!=)"
    changed_by_method = r"[^\n]*\.(?:clear|detach_|pop)\("
    emptied_by_del = r"\[:\]\n"
    change = re.compile(rf"\.{re.escape(name)}\b(?:{assigned}|{changed_by_method}|{emptied_by_del})")
    for frame in interp.modules.values():
        source = frame.source
        lines = [line for line, match in source.lines_matching(change) if "#" not in source.line_before(match)]
        if not lines:
            continue
        functions = training_code.functions_in(source)
        seen = [function for function in functions if function.node in interp.followed or function.node is entry]
        for line in lines:
            if not any(function.first <= line <= function.last for function in seen):
                return True
    return False

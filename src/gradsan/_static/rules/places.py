"""From moments to the places and iterations that a report shows."""

from __future__ import annotations

import ast

from gradsan._engine.vocabulary import Relative, When
from gradsan._findings import Place
from gradsan._static.flow.frames import Frame
from gradsan._static.graph import Binding, Node
from gradsan._static.moments import Moment


def place(moment: Moment, node: ast.AST | None = None) -> Place:
    """Where the moment is, or where a syntax node of its file is. For an assignment of several lines, that is its
    target.
    """
    node = node or moment.at
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and node.end_lineno != node.lineno:
        node = node.targets[0] if isinstance(node, ast.Assign) else node.target
    return moment.frame.source.place(node)


def on_same_line(first: Place, second: Place) -> bool:
    return (first.file, first.cell, first.line) == (second.file, second.cell, second.line)


def ends_line(node: Node, binding: Binding) -> bool:
    """Whether the binding is an assignment of one line, whose whole value is the node."""
    statement = binding.at
    return isinstance(statement, ast.Assign) and statement.value is node.at and statement.lineno == statement.end_lineno


def callers(moment: Moment) -> list[tuple[Frame, ast.AST]]:
    """The calls under way, outermost first, ending with the moment's own place."""
    frame = moment.frame
    chain = [(frame, moment.at)]
    while frame.caller and isinstance(frame.call, ast.Call):
        chain.append((frame.caller, frame.call))
        frame = frame.caller
    return chain[::-1]


def seen_from(moment: Moment, other: Moment) -> Place:
    """The moment's place, or the call that led to it from a function which was still running at the other."""
    running = {frame for frame, _ in callers(other)}
    shared = [(frame, node) for frame, node in callers(moment) if frame in running]
    if not shared:
        return place(moment)
    frame, node = shared[-1]
    return frame.source.place(node)


def apart(moment: Moment, other: Moment) -> Place:
    """The moment's place, or that of its caller if both moments are in one helper, called from two places."""
    mine, theirs = callers(moment), callers(other)
    for depth, ((frame, node), (_, their_node)) in enumerate(zip(mine, theirs, strict=False)):
        if node is not their_node:
            same_helper = depth + 1 < min(len(mine), len(theirs)) and _same_function(moment, other)
            return frame.source.place(node) if same_helper else place(moment)
    return place(moment)


def _same_function(first: Moment, second: Moment) -> bool:
    return first.frame.function is not None and first.frame.function is second.frame.function


def when(moment: Moment, other: Moment) -> When:
    """The iteration of a moment, in the loop where it differs from the other's."""
    for iteration in moment.iterations:
        theirs = other.iteration_of(iteration.loop)
        if theirs and theirs is not iteration:
            number_is_unknown = (
                moment.guard.facts or other.guard.facts or iteration.loop.implied or len(moment.iterations) > 1
            )
            if number_is_unknown:
                return Relative.EARLIER if iteration.number < theirs.number else Relative.LATER
            return iteration.number
    return None

"""Find the paths, such as `net.cell.h`, by which the training loop can reach the tensors at fault."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from gradsan._repair.edits.context import EditContext, When, word_of
from gradsan._repair.syntax import (
    nodes_in,
)
from gradsan._repair.trial.record import Shape

Paths = dict[str, set[Shape]]  # each path, with the shapes of the values that were seen there


class Holder(NamedTuple):
    """A path to a value. One that starts from a loop variable has the `header` of that loop."""

    header: str | None
    path: str
    shapes: set[Shape]


def at_iteration_ends(context: EditContext) -> Iterator[tuple[ast.stmt, Paths]]:
    """Each statement that ends an iteration, with the paths from there to the tensors at fault."""
    words = list(dict.fromkeys([*map(word_of, context.stores), *context.words]))
    points: list[tuple[ast.stmt, When]] = [(at, "holders") for at in context.iteration_ends]
    for at, answers in zip(context.iteration_ends, context.values_of_each(points, words), strict=True):
        paths: Paths = {}
        for answer in answers:
            paths.update(answer.holders)
        if paths:
            yield at, paths


def join_into_loops(context: EditContext, at: ast.stmt, paths: Paths) -> list[Holder]:
    """Join `net.cells[0].h` and `net.cells[1].h` into `cell.h`, under `for cell in net.cells:`."""
    groups: dict[tuple[str, str], list[str]] = {}
    for path in paths:
        match = re.fullmatch(r"(.*)\[\d+\](\..*)", path)
        key = (match[1], match[2]) if match else (path, "")
        groups.setdefault(key, []).append(path)
    found = []
    for (sequence, attribute), members in groups.items():
        every_index = {f"{sequence}[{index}]{attribute}" for index in range(len(members))}
        if len(members) > 1 and set(members) == every_index:
            name = _loop_variable(context, at, sequence)
            shapes = {shape for member in members for shape in paths[member]}
            found.append(Holder(f"for {name} in {sequence}:", name + attribute, shapes))
        else:
            found += [Holder(None, member, paths[member]) for member in members]
    return found


def _loop_variable(context: EditContext, at: ast.stmt, sequence: str) -> str:
    """A name that the file does not use yet: the singular of the sequence's name, if possible."""
    taken = {node.id for node in nodes_in(context.project.file_of(at).tree, ast.Name)}
    singular = sequence.split(".")[-1].removesuffix("s")
    names = (singular, "each", "member", f"each_{len(taken)}")
    return next(name for name in names if name.isidentifier() and name not in taken and not sequence.endswith(name))

"""Whether the source shows a way in which a retained graph could be walked again, however rarely.

A trial cannot show that something is never needed. This goes by names, and errs on the side of finding a use.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

from gradsan._repair.edits.context import EditContext, When
from gradsan._repair.project import Project
from gradsan._repair.syntax import arguments_of, is_path, nodes_in
from gradsan._source.syntax import last_word, text
from gradsan._source.variables import writes
from gradsan._words import quoted

_DIFFERENTIATING = ("backward", "grad", "manual_backward")
# What comes out of these has no graph.
_CUTTING = ("item", "detach", "tolist", "numpy", "data", "shape", "size", "grad")
_CONVERSIONS = ("float", "int", "len", "print")


def later_use(context: EditContext) -> str:
    """A clause that says where the graph may be needed again. It is empty if the source shows no such place."""
    project = context.project
    calls = context.passes_at(context.location) or context.marked()[:1]
    walkers = _walkers(project)
    carriers: set[str] = set()  # the names of values that may hold the graph
    for call in calls:
        statement = project.statement(call)
        if statement is None:
            continue
        loops = project.loops(statement)
        turn = loops[0].body if loops else project.scope(statement).body
        made, given = _origins(project, turn, statement, _reads(call))
        # Of a function's names, only its attributes and what it returns mean anything to its caller.
        carriers = {name for name in carriers if "." in name}
        carriers |= _live(context, statement, "before", made | given)
        if call is not calls[0]:
            carriers |= _live(context, statement, "after", writes(statement))
        use = _first_use(_afterwards(project, statement), carriers, walkers)
        if use is not None:
            return f"{context.line(use)} may walk it again"
        if loops:
            older = sorted(_live(context, turn[0], "before", given))
            return f"{quoted(older)} may bring a graph from an earlier iteration into the loss" if older else ""
    return ""


def _live(context: EditContext, at: ast.stmt, when: When, names: set[str]) -> set[str]:
    """Those of the names that were seen to hold a tensor with a graph there."""
    ordered = sorted(names)
    answers = context.values_at((at, when, name) for name in ordered)
    return {name for name, answer in zip(ordered, answers, strict=True) if answer.live}


def _origins(project: Project, turn: list[ast.stmt], last: ast.stmt, needed: set[str]) -> tuple[set[str], set[str]]:
    """The names that go into a statement's loss: those that this turn assigns, and those that it may be given."""
    made: set[str] = set()
    for outer in project.outwards(last):
        if not isinstance(outer, ast.stmt):
            continue
        block = project.block(outer)
        needed = _needed_before(block[: block.index(outer)], needed, made)
        if block is turn:
            break
    return made, needed


def _needed_before(block: Sequence[ast.stmt], needed: set[str], made: set[str]) -> set[str]:
    """What must exist before the block, for these names to exist after it. What it assigns is added to `made`."""
    for statement in reversed(block):
        if isinstance(statement, ast.If):
            needed = _needed_before(statement.body, needed, made) | _needed_before(statement.orelse, needed, made)
        elif isinstance(statement, ast.With):
            needed = _needed_before(statement.body, needed, made)
        elif isinstance(statement, ast.For | ast.While):
            # What a loop assigns is taken to be assigned, since it is the loop that computes the loss.
            inside = _needed_before(statement.body, needed, made)
            needed = _needed_before(statement.body, needed | inside, made)
            if isinstance(statement, ast.For) and needed & writes(statement.target):
                needed = (needed - writes(statement.target)) | _reads(statement.iter)
        elif writes(statement) & needed:
            made |= writes(statement)
            needed = (needed - _rebinds(statement)) | _reads(statement)
    return needed


def _afterwards(project: Project, statement: ast.stmt) -> Iterator[ast.stmt]:
    """What can run after the statement in its function. For each loop, that includes the next turn up to it."""
    scope = project.scope(statement)
    for outer in project.outwards(statement):
        if outer is scope:
            break
        if not isinstance(outer, ast.stmt):
            continue
        yield from project.following(outer)
        if isinstance(project.parent(outer), ast.For | ast.While):
            block = project.block(outer)
            # A turn that may not come rebinds nothing for what follows the loop, so it is given as a block.
            yield ast.If(ast.Constant(True), block[: block.index(outer)], [])


def _first_use(statements: Iterable[ast.stmt], carriers: set[str], walkers: dict[str, set[str]]) -> ast.Call | None:
    """The first call that may differentiate one of the carriers. The set is kept up to date along the way."""
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            continue
        blocks = _blocks(statement)
        for part in _header(statement) if blocks else [statement]:
            use = next((call for call in nodes_in(part, ast.Call) if _may_walk(call, carriers, walkers)), None)
            if use is not None:
                return use
        if isinstance(statement, ast.For) and _reads(statement.iter) & carriers:
            carriers |= writes(statement.target)
        for block in blocks:
            inside = carriers if isinstance(statement, ast.With) else set(carriers)
            use = _first_use(block, inside, walkers)
            if use is not None:
                return use
            carriers |= inside
        if blocks:
            continue
        if _reads(statement) & carriers:
            carriers |= writes(statement)
        else:
            carriers -= _rebinds(statement)
    return None


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    clauses = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    bodies = [getattr(clause, name, None) for clause in clauses for name in ("body", "orelse", "finalbody")]
    return [body for body in bodies if body]


def _header(statement: ast.stmt) -> list[ast.AST]:
    return [part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr | ast.withitem)]


def _may_walk(call: ast.Call, carriers: set[str], walkers: dict[str, set[str]]) -> bool:
    name = last_word(call.func)
    if name not in _DIFFERENTIATING and name not in walkers:
        return False
    operands = [call.func, *arguments_of(call)]
    if any(_reads(operand) & carriers for operand in operands):
        return True
    return bool(walkers.get(name, set()) & {carrier.split(".")[-1] for carrier in carriers})


def _walkers(project: Project) -> dict[str, set[str]]:
    """The program's functions that may differentiate, each with the last words of the outer names that it reads."""
    functions = project.everything(ast.FunctionDef)
    found: dict[str, set[str]] = {}
    while True:
        before = {name: set(words) for name, words in found.items()}
        for function in functions:
            called = {last_word(call.func) for call in nodes_in(function, ast.Call)}
            if not called & {*_DIFFERENTIATING, *found}:
                continue
            own = {argument.arg for argument in nodes_in(function.args, ast.arg)}
            own |= {name for one in nodes_in(function, ast.Assign) for name in _rebinds(one)}
            words = found.setdefault(function.name, set())
            words |= {name.split(".")[-1] for name in _reads(function) - own}
            words.update(*(before.get(name, ()) for name in called))
        if found == before:
            return found


def _rebinds(statement: ast.stmt) -> set[str]:
    """The names that lose their old value. One whose item is assigned keeps the rest."""
    targets = list(getattr(statement, "targets", ()))
    if isinstance(statement, ast.AnnAssign):
        targets.append(statement.target)
    parts = [part for target in targets for part in getattr(target, "elts", [target])]
    return {text(part) for part in parts if isinstance(part, ast.Name | ast.Attribute)}


def _reads(node: ast.AST) -> set[str]:
    """The names whose graphs the node may pass on."""
    found = set()
    stack = [node]
    while stack:
        part = stack.pop()
        if isinstance(part, ast.Attribute) and part.attr in _CUTTING:
            continue
        if isinstance(part, ast.Call) and isinstance(part.func, ast.Name) and part.func.id in _CONVERSIONS:
            continue
        if isinstance(part, ast.AugAssign):
            found |= writes(part)
        if is_path(part) and isinstance(part, ast.Name | ast.Attribute) and isinstance(part.ctx, ast.Load):
            found.add(text(part))
        stack += ast.iter_child_nodes(part)
    return found

"""`retain_graph` on a graph that is never walked again."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._findings import Event, Finding, Fix
from gradsan._static.graph import LEAF, OPAQUE, OUTSIDE, YES, Node, Pass, behind
from gradsan._static.rules import wording as say
from gradsan._static.tape import Tape


def needless_retains(tape: Tape) -> Iterator[Finding]:
    by_keyword: dict[ast.AST, list[Pass]] = {}
    for done in tape.passes:
        if done.retain and done.frees is not True:
            by_keyword.setdefault(done.retain, []).append(done)
    if not by_keyword or not tape.complete or tape.faults:
        return
    last_use: dict[Node, Pass] = {}
    seen: set[Node] = set()
    for done in reversed(tape.passes):
        last_use |= dict.fromkeys(behind(done.roots, seen=seen), done)
    for keyword, passes in by_keyword.items():
        if _is_needless(tape, keyword, passes, last_use):
            yield _retain_finding(passes[0], keyword, certain=not _may_hold_old_graph(tape, seen))


def _is_needless(tape: Tape, keyword: ast.AST, passes: list[Pass], last_use: dict[Node, Pass]) -> bool:
    """Whether a training loop retains its graphs here, though each pass is the last one through its graph."""
    first = passes[0]
    # A comparison, such as `i < last`, is the author's own choice. Any other unknown value may well be false.
    retains = first.frees is False or isinstance(getattr(keyword, "value", None), ast.Compare)
    repeats = len({done.turns for done in passes}) > 1
    trains = tape.whole or any(update.time > first.time for update in tape.updates)
    if not (retains and repeats and trains):
        return False
    crossed = [(done, node) for done in passes for node in behind(done.roots) if node.kind is not LEAF]
    is_last_use = [last_use[node] is done for done, node in crossed if node.live == YES]
    if not is_last_use or not all(is_last_use):
        return False
    return not _may_be_walked(tape, passes, [node for _, node in crossed])


def _may_hold_old_graph(tape: Tape, graph: set[Node]) -> bool:
    """Unseen code may keep state of its own, and so may an argument whose caller was not seen."""
    if any(node.op == "unseen" or (node.kind is OPAQUE and node.inputs) for node in graph):
        return True
    return not tape.whole and OUTSIDE in graph


def _may_be_walked(tape: Tape, passes: list[Pass], graph: list[Node]) -> bool:
    """Whether code that was not seen is given the graph, other than the loss itself for a log."""
    roots = {root for done in passes for root in done.roots}
    return not tape.whole and not {node for node in graph if node.saves}.isdisjoint(behind(tape.escaped, seen=roots))


def _retain_finding(done: Pass, keyword: ast.AST, *, certain: bool) -> Finding:
    name = say.text(done.subject)
    location = say.place(done, keyword)
    label = "keeps the saved values alive into the next forward pass"
    claim = "the model and the data hold no graph from an earlier iteration"
    action = "to free each graph when it has served, remove `retain_graph`"
    return Finding(
        "needless-retain",
        "warning" if certain else "advice",
        f"the graph of {say.subject(name, 'the loss')} is retained, but no later pass walks it",
        name,
        location,
        label,
        (name,) if name else (),
        (Event("retained", location, None, label),),
        ("each iteration builds a graph of its own", say.assumption(claim)),
        Fix("drop-retain", "the gradients stay the same", action),
    )

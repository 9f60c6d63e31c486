"""`retain_graph` on a graph that is never walked again."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._engine.diagnosis import Diagnosis
from gradsan._findings import Severity
from gradsan._kinds.inferences import Premise
from gradsan._kinds.needless_retain import NeedlessRetain
from gradsan._static.graph import LEAF, OPAQUE, OUTSIDE, YES, BackwardCall, Node, reachable
from gradsan._static.record import ExecutionRecord
from gradsan._static.rules import assumptions, naming, places, subjects


def needless_retains(record: ExecutionRecord) -> Iterator[Diagnosis]:
    by_keyword: dict[ast.AST, list[BackwardCall]] = {}
    for backward in record.passes:
        if backward.retain and backward.frees is not True:
            by_keyword.setdefault(backward.retain, []).append(backward)
    if not by_keyword or not record.complete:
        return
    last_use: dict[Node, BackwardCall] = {}
    seen: set[Node] = set()
    for backward in reversed(record.passes):
        last_use |= dict.fromkeys(reachable(backward.roots, seen=seen), backward)
    for keyword, passes in by_keyword.items():
        if _is_needless(record, keyword, passes, last_use):
            yield _diagnosis(record, keyword, passes)


def _is_needless(
    record: ExecutionRecord, keyword: ast.AST, passes: list[BackwardCall], last_use: dict[Node, BackwardCall]
) -> bool:
    """Whether a training loop retains its graphs here, though each pass is the last one through its graph."""
    first = passes[0]
    # A comparison, such as `i < last`, is the author's own choice. Any other unknown value may well be false.
    retains = first.frees is False or isinstance(getattr(keyword, "value", None), ast.Compare)
    repeats = len({backward.iterations for backward in passes}) > 1
    trains = record.whole_program or any(update.time > first.time for update in record.updates)
    if not (retains and repeats and trains):
        return False
    crossed = [(backward, node) for backward in passes for node in reachable(backward.roots) if node.kind is not LEAF]
    is_last_use = [last_use[node] is backward for backward, node in crossed if node.requires_grad == YES]
    if not is_last_use or not all(is_last_use):
        return False
    return not _may_be_walked(record, passes, [node for _, node in crossed])


def _may_hold_old_graph(record: ExecutionRecord, graph: set[Node]) -> bool:
    """Unseen code may keep state of its own, and so may an argument whose caller was not seen."""
    if any(node.op == "unseen" or (node.kind is OPAQUE and node.inputs) for node in graph):
        return True
    return not record.whole_program and OUTSIDE in graph


def _may_be_walked(record: ExecutionRecord, passes: list[BackwardCall], graph: list[Node]) -> bool:
    """Whether code that was not seen is given the graph, other than the loss itself for a log."""
    roots = {root for backward in passes for root in backward.roots}
    return not record.whole_program and not {node for node in graph if node.saves}.isdisjoint(
        reachable(record.escaped, seen=roots)
    )


def _diagnosis(record: ExecutionRecord, keyword: ast.AST, passes: list[BackwardCall]) -> Diagnosis:
    facts = NeedlessRetain(loss=naming.text(passes[0].subject), location=places.place(passes[0], keyword))
    calls = {subjects.call_of(backward) for backward in passes}
    graph = set(reachable(root for backward in passes for root in backward.roots))
    severity: Severity = "advice" if _may_hold_old_graph(record, graph) else "warning"
    return Diagnosis(facts, calls, severity, assumptions.assumed(Premise.NO_OLD_GRAPH))

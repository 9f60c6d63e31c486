"""Make a checkpoint part of the one backward pass, where a reentrant one runs a pass of its own."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._repair.edits.context import Candidate, EditContext
from gradsan._repair.syntax import keyword
from gradsan._source.syntax import last_word, text

_CHECKPOINTS = ("checkpoint", "checkpoint_sequential")


def not_reentrant_here(context: EditContext) -> Iterator[Candidate]:
    """The finding points at the checkpoint."""
    call = context.location
    if isinstance(call, ast.Call) and _is_reentrant(call):
        doubt = ""
        if any(fix.kind == "reconnect" for fix in context.finding.alternatives):
            doubt = "whether gradients should flow through the checkpointed function"
        yield _switched(context, [call], doubt)


def not_reentrant(context: EditContext) -> Iterator[Candidate]:
    """The finding points at a tensor that checkpoints capture. Those in its own function are tried first."""
    calls = [call for call in context.project.everything(ast.Call) if _is_reentrant(call)]
    near = context.project.in_scope_of(context.location, calls) if context.location else []
    for group in (near, calls):
        if group:
            yield _switched(context, group)


def _is_reentrant(call: ast.Call) -> bool:
    """Without the argument, torch's checkpoints are reentrant."""
    given = keyword(call, "use_reentrant")
    if given is not None:
        return text(given.value) != "False"
    return last_word(call.func) in _CHECKPOINTS and len(call.args) > 1


def _switched(context: EditContext, calls: list[ast.Call], doubt: str = "") -> Candidate:
    edit = context.edit()
    for call in calls:
        edit.keyword(call, "use_reentrant", "False")
    lines = " and ".join(dict.fromkeys(map(context.line, calls)))
    return Candidate(f"pass `use_reentrant=False` in {lines}", edit, doubt=doubt)

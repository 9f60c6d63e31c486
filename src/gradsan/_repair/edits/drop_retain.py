"""Stop retaining a graph that nothing uses again."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._repair.edits.context import Candidate, EditContext
from gradsan._repair.syntax import keyword
from gradsan._source.syntax import text


def drop_retain(context: EditContext) -> Iterator[Candidate]:
    """Turn `retain_graph` off in the call, or in the default or the callers of the function that passes it on."""
    call = context.location
    given = keyword(call, "retain_graph")
    if call is None or given is None:
        return
    scope = context.project.scope(call)
    flag = text(given.value)
    if isinstance(scope, ast.FunctionDef):
        default = _defaults(scope).get(flag)
        if isinstance(default, ast.Constant) and default.value is True:
            title = f"make `{flag}` False by default in {context.line(scope)}"
            yield Candidate(title, context.edit().replace(default, "False"))
    yield Candidate(
        f"remove `retain_graph` in {context.line(call)}", context.edit().keyword(call, "retain_graph", None)
    )
    for caller in context.project.callers(scope):
        if keyword(caller, flag) is not None:
            yield Candidate(f"remove `{flag}` in {context.line(caller)}", context.edit().keyword(caller, flag, None))


def _defaults(function: ast.FunctionDef) -> dict[str, ast.expr | None]:
    signature = function.args
    positional = zip(reversed(signature.args), reversed(signature.defaults), strict=False)
    keyword_only = zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
    return {argument.arg: default for argument, default in [*positional, *keyword_only]}

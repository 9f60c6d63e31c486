"""Find the lists that must be emptied along with one that is at fault, since they are read in step with it."""

from __future__ import annotations

import ast

from gradsan._repair.edits.context import EditContext
from gradsan._repair.project import Project
from gradsan._repair.syntax import is_path, method
from gradsan._source.syntax import last_word, text
from gradsan._source.variables import writes


def zipped_with(context: EditContext) -> list[str]:
    """The lists that are never emptied, and that a `zip` reads together with one at fault. Those are among them."""
    if not any(store.mutates for store in context.stores):
        return []
    growing = ever_growing(context.project)
    found = []
    for call in context.project.everything(ast.Call):
        if text(call.func) == "zip" and any(last_word(given) in context.words for given in call.args):
            found += [text(given) for given in call.args if is_path(given) and last_word(given) in growing]
    return list(dict.fromkeys(found))


def ever_growing(project: Project) -> set[str]:
    """The last words of the names of lists that the program adds to and never empties."""
    calls = project.everything(ast.Call)
    growing = {last_word(method(call, "append", "extend")) for call in calls}
    emptying = [call for call in calls if _may_run(project, call)]
    emptied = {last_word(method(call, "clear", "pop", "popleft")) for call in emptying}
    for deletion in project.everything(ast.Delete):
        if _may_run(project, deletion):
            emptied.update(map(last_word, deletion.targets))
    for assignment in project.everything(ast.Assign):
        scope = project.scope(assignment)
        is_setup = isinstance(scope, ast.Module) or scope.name == "__init__"
        if (project.loops(assignment) or not is_setup) and _may_run(project, assignment):
            emptied |= {name.split(".")[-1] for name in writes(assignment)}
    return growing - emptied


def _may_run(project: Project, node: ast.AST) -> bool:
    """A function whose name occurs nowhere else empties nothing."""
    scope = project.scope(node)
    if isinstance(scope, ast.Module) or scope.name.startswith("__") or scope.name == "forward":
        return True
    return any(
        last_word(one) == scope.name for one in [*project.everything(ast.Name), *project.everything(ast.Attribute)]
    )

"""Start afresh: a list, a sum, a state, or the gradients themselves."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._repair.edit import quote, under
from gradsan._repair.edits import detach
from gradsan._repair.edits.scene import Candidate, Scene, holder_of
from gradsan._repair.project import calls_in, last_word, method, reads, text, writes
from gradsan._words import quoted


def state(scene: Scene) -> Iterator[Candidate]:
    statement = scene.statement
    if statement is None or not scene.stores:
        return
    doubt, names = _doubt(scene, statement), {holder_of(store) for store in scene.stores}
    scope = scene.project.scope(statement)
    ends = [at for at in scene.boundaries if scene.project.scope(at) is scope]
    for loop in (loop for loop in scene.project.loops(statement) if loop in scene.loops):
        earlier = [one for one in scene.project.statements(scope) if one.lineno < loop.lineno]
        starts = [one for one in earlier if isinstance(one, ast.Assign) and writes(one) & names][-len(names) :]
        if not starts:
            continue
        whole = all(writes(one) <= names for one in starts)
        if whole and any(at in loop.body for at in ends):
            edit = scene.edit().remove(*starts).before(loop.body[0], "\n".join(map(quote, starts)))
            yield Candidate(
                f"move {scene.line(starts[0])} into the loop, to start {scene.subject} afresh", edit, doubt=doubt
            )
        values = {name: value for one in starts for name, value in _first_values(one).items() if name in names}
        for at in ends if values.keys() == names else ():
            edit = scene.edit().after(at, "\n".join(f"{name} = {quote(value)}" for name, value in values.items()))
            yield Candidate(f"start {scene.subject} afresh after {scene.line(at)}", edit, doubt=doubt)
        break
    yield from _through_holders(scene, doubt)


def _first_values(statement: ast.Assign | ast.AnnAssign) -> dict[str, ast.expr]:
    found: dict[str, ast.expr] = {}
    for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
        if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
            found.update(zip(map(text, target.elts), statement.value.elts, strict=False))
        elif statement.value is not None:
            found[text(target)] = statement.value
    return found


def _through_holders(scene: Scene, doubt: str) -> Iterator[Candidate]:
    """Reach the state from the training loop, and give it the value that its constructor gave it."""
    owner = scene.project.around(scene.statement, ast.ClassDef)
    makers = [one for one in (owner.body if owner else ()) if getattr(one, "name", "") in ("__init__", "__post_init__")]
    assignments = [one for maker in makers for one in ast.walk(maker) if isinstance(one, ast.Assign | ast.AnnAssign)]
    first = {name: value for one in assignments for name, value in _first_values(one).items()}
    for at, paths in detach.holders(scene):
        edit = scene.edit()
        for outer, path, shapes in detach.for_each(scene, at, paths):
            holder, _, word = path.rpartition(".")
            value = first.get(f"self.{word}")
            if (
                {shape.kind for shape in shapes} <= {"list", "deque", "dict"}
                and not getattr(value, "elts", ())
                and all(store.mutates for store in scene.stores)
            ):
                code = f"{path}.clear()"
            elif value is not None and {part.id for part in ast.walk(value) if isinstance(part, ast.Name)} <= {
                "self",
                "torch",
            }:
                code = f"{path} = {text(value).replace('self.', f'{holder}.')}"
            else:
                break
            edit.after(at, under(outer, code) if outer else code)
        else:
            yield Candidate(f"start {quoted(list(paths))} afresh after {scene.line(at)}", edit, doubt=doubt)


def _doubt(scene: Scene, statement: ast.stmt) -> str:
    project, block = scene.project, scene.project.block(statement)
    backward = project.statement(next(iter(scene.backward), None))
    if backward in block and any(store.feeds_itself() for store in scene.stores) and scene.mentions(backward):
        return f"whether one update should follow each term of {scene.subject}, or only the whole sum"
    # Lists that are read together with this one and never emptied would fall out of step with it.
    use = scene.event("used")
    if use is None or not any(store.mutates for store in scene.stores):
        return ""
    calls = project.everything(ast.Call)
    growing = {last_word(method(call, "append", "extend")) for call in calls}
    emptied = {last_word(method(call, "clear", "pop", "popleft")) for call in calls}
    emptied |= {last_word(target) for one in project.everything(ast.Delete) for target in one.targets}
    for one in project.everything(ast.Assign):
        if project.loops(one) or getattr(project.scope(one), "name", "__init__") != "__init__":
            emptied |= {name.split(".")[-1] for name in writes(one)}
    read = {name.split(".")[-1] for name in reads(project.scope(use))}
    others = sorted((growing & read) - emptied - set(scene.words))
    return f"whether {quoted(others)} must be emptied too" if others else ""


def gradients(scene: Scene) -> Iterator[Candidate]:
    """Clear what an update has applied."""
    update, project = scene.statement, scene.project
    if update is None:
        return
    optimizer = method(scene.location, "step")
    if optimizer is None:
        target = next((store.target for store in scene.stores), None)
        target = target.value if isinstance(target, ast.Attribute) and target.attr == "data" else target
        grads = [part for part in ast.walk(update) if isinstance(part, ast.Attribute) and part.attr == "grad"]
        if target is not None and grads:
            yield Candidate(
                f"clear `{text(grads[0])}` after {scene.line(update)}",
                scene.edit().after(update, f"{text(grads[0])} = None"),
            )
        return
    if isinstance(scene.location, ast.Call) and scene.location.args:  # a GradScaler steps its argument
        optimizer = scene.location.args[0]
    clear, block = f"{text(optimizer)}.zero_grad()", project.block(update)
    earlier = block[: block.index(update)]
    sure = scene.edit().after(update, clear)
    place = f"after {scene.line(update)}"
    passes = [one for one in earlier if isinstance(one, ast.Expr) and calls_in(one, "backward")]
    steps = scene.steps_in(earlier)
    own = [one for one in passes if not steps or one.lineno > steps[-1].lineno]
    if own and steps:  # another optimizer's loss comes first, and its gradients must not stay either
        sure, place = scene.edit().before(own[0], clear), f"before {scene.line(own[0])}"
    others = {text(receiver) for calls in scene.updates if calls and (receiver := method(calls[0], "step"))}
    for call in (call for one in block if isinstance(one, ast.Expr) for call in calls_in(one, "zero_grad")):
        if text(method(call, "zero_grad") or call) not in others:
            title = f"clear all of `{text(optimizer)}` in {scene.line(call)}"
            yield Candidate(title, scene.edit().replace(call, clear), same_as=sure)
    if own and len(scene.updates) > 1 and not steps:
        sure, place = scene.edit().before(own[0], clear), f"before {scene.line(own[0])}"
    yield Candidate(f"call `{clear}` {place}", sure)

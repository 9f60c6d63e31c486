"""Passes and updates within one iteration: retain, merge, reorder, or compute a loss after the update."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from gradsan._repair.edit import quote, quotes
from gradsan._repair.edits.scene import Candidate, Scene
from gradsan._repair.project import calls_in, in_order, keyword, last_word, method, reads, text, writes


def _pass_call(scene: Scene, *roles: str) -> ast.Call | None:
    """The call of `backward` or `grad` itself, also where the finding marks the helper that makes it."""
    node = scene.event(*roles)
    calls = [node, *scene.passes_at(node)] if node else []
    return next(
        (call for call in calls if isinstance(call, ast.Call) and last_word(call.func).endswith(("backward", "grad"))),
        None,
    )


def retain(scene: Scene) -> Iterator[Candidate]:
    call = _pass_call(scene, "freed")
    if call is not None:
        title = f"pass `retain_graph=True` in {scene.line(call)}"
        yield Candidate(title, scene.edit().keyword(call, "retain_graph", "True"))


def create_graph(scene: Scene) -> Iterator[Candidate]:
    call = _pass_call(scene, "freed", "retained") or scene.location
    if isinstance(call, ast.Call) and last_word(call.func) == "grad":
        edit = scene.edit().keyword(call, "create_graph", "True").keyword(call, "retain_graph", None)
        yield Candidate(f"pass `create_graph=True` in {scene.line(call)}", edit)


def drop_retain(scene: Scene) -> Iterator[Candidate]:
    call = scene.location
    given = keyword(call, "retain_graph")
    if call is None or given is None:
        return
    scope = scene.project.scope(call)
    if isinstance(scope, ast.FunctionDef) and isinstance(given.value, ast.Name):
        signature = scope.args
        defaults = dict(zip(reversed(signature.args), reversed(signature.defaults), strict=False))
        for argument, default in [*defaults.items(), *zip(signature.kwonlyargs, signature.kw_defaults, strict=True)]:
            if argument.arg == given.value.id and default is not None and getattr(default, "value", None) is True:
                yield Candidate(
                    f"make `{argument.arg}` False by default in {scene.line(scope)}",
                    scene.edit().replace(default, "False"),
                )
    yield Candidate(f"remove `retain_graph` in {scene.line(call)}", scene.edit().keyword(call, "retain_graph", None))
    for caller in scene.project.callers(scope):
        if keyword(caller, text(given.value)) is not None:
            yield Candidate(
                f"remove `{text(given.value)}` in {scene.line(caller)}",
                scene.edit().keyword(caller, text(given.value), None),
            )


def _plain_loss(statement: ast.stmt | None) -> ast.expr | None:
    call = statement.value if isinstance(statement, ast.Expr) else None
    plain = isinstance(call, ast.Call) and not call.args and {given.arg for given in call.keywords} <= {"retain_graph"}
    return method(call, "backward") if plain else None


def merge(scene: Scene) -> Iterator[Candidate]:
    first = scene.project.statement(scene.event("freed", "retained"))
    second = scene.project.statement(scene.event("needed"))
    if first is None or second is None or first is second or second not in (block := scene.project.block(first)):
        return
    start, end = block.index(first), block.index(second)
    while _plain_loss(block[end + 1] if end + 1 < len(block) else None):
        end += 1
    passes = [one for one in block[start : end + 1] if _plain_loss(one)]
    if first not in passes or second not in passes or scene.steps_in(block[start:end]):
        return
    losses = [loss for loss in map(_plain_loss, passes) if loss is not None]
    if any(writes(one) & reads(loss) for loss in losses for one in block[:end] if one.lineno > loss.lineno):
        return  # a loss's name is used again before the sum
    edit = scene.edit().remove(*passes[:-1]).replace(passes[-1], f"({' + '.join(map(quote, losses))}).backward()")
    yield Candidate(
        f"call backward once, on the sum of the losses in {scene.line(first)} and {scene.line(second)}", edit
    )


def _common_block(scene: Scene) -> tuple[list[ast.stmt], ast.stmt, ast.stmt] | None:
    """The innermost block in which an update comes before the pass that fails, with the two statements."""
    project, changed = scene.project, scene.event("overwritten")
    updates = [calls for calls in scene.updates if changed is None or changed in calls]
    changes = [call for calls in updates for call in calls] or (project.with_callers(changed) if changed else [])
    for outer in (outer for call in scene.backward for outer in project.outwards(call)):
        if isinstance(outer, ast.stmt):
            block = project.block(outer)
            near = [change for change in changes if project.scope(change) is project.scope(outer)]
            earlier = {project.within(block[: block.index(outer)], change) for change in near}
            if found := in_order(one for one in earlier if one is not None):
                return block, found[-1], outer
    return None


def _group_start(block: Sequence[ast.stmt], statement: ast.stmt) -> ast.stmt:
    """The `zero_grad` just before a statement belongs with it."""
    index = block.index(statement)
    while index and isinstance(block[index - 1], ast.Expr) and calls_in(block[index - 1], "zero_grad"):
        index -= 1
    return block[index]


def after_update(scene: Scene) -> Iterator[Candidate]:
    """Compute what the failing pass needs once the weights have changed."""
    yield from _forward_later(scene)
    yield from _update_earlier(scene)


def _update_earlier(scene: Scene) -> Iterator[Candidate]:
    """Move an update that is one statement up, past assignments that it does not read."""
    project, changed = scene.project, scene.event("overwritten")
    if (found := _common_block(scene)) is None or changed is None:
        return
    changes = [call for calls in scene.updates if changed in calls for call in calls] or project.with_callers(changed)
    update = next(filter(None, (project.statement(one) for one in changes if found[1] in project.outwards(one))), None)
    if update is None:
        return
    block = project.block(update)
    for one in reversed(block[: block.index(update)]):
        if not isinstance(one, ast.Assign | ast.AugAssign) or writes(one) & reads(update):
            return
        title = f"move the update in {scene.line(update)} before {scene.line(one)}"
        yield Candidate(title, scene.edit().remove(update).before(one, quote(update)))


def _forward_later(scene: Scene) -> Iterator[Candidate]:
    if (found := _common_block(scene)) is None:
        return
    block, update, needed = found
    built = scene.event("built")
    origins = (
        [one for one in scene.project.with_callers(built) if scene.project.scope(one) is scene.project.scope(needed)]
        if built
        else []
    )
    first = next(filter(None, (scene.project.within(block[: block.index(update)], origin) for origin in origins)), None)
    update = [update, *scene.steps_in(block[block.index(update) : block.index(needed)])][-1]
    earlier = block[: block.index(update)]
    if first is None or first not in earlier:
        return
    wanted = reads(needed)
    feeding: list[ast.stmt] = []
    for one in reversed(block[: block.index(needed)]):
        if writes(one) & wanted:
            feeding.insert(0, one)
            wanted = (wanted - writes(one) if isinstance(one, ast.Assign) else wanted) | reads(one)
    group = [first]
    for one in feeding:
        if one in earlier and one.lineno > first.lineno and any(writes(member) & reads(one) for member in group):
            group.append(one)
    if not all(isinstance(one, ast.Assign | ast.AnnAssign | ast.AugAssign) for one in group):
        return
    # The same networks may serve the loss in other statements too.
    called = {text(call.func) for call in ast.walk(first) if isinstance(call, ast.Call)}
    stepped = {name.split("[")[0] for name in scene.names}
    for one in feeding:
        uses = {text(call.func) for call in ast.walk(one) if isinstance(call, ast.Call)} - called
        if (
            one in earlier
            and one not in group
            and isinstance(one, ast.Assign)
            and any(name == use or name.startswith(f"{use}.") for use in uses for name in stepped)
        ):
            group.append(one)
    group = in_order(group)
    staying = [one for one in earlier if one not in group] + [update]
    for one in reversed(group):
        if any(writes(one) & reads(other) for other in staying if other.lineno > one.lineno):
            staying.append(one)
    if any(
        reads(one) & writes(one) - {name for other in group[:index] for name in writes(other)}
        for index, one in enumerate(group)
        if one in staying
    ):
        return  # run twice, it would start from its own result
    again = any(one in staying for one in group)
    following = block[block.index(update) + 1]
    edit = scene.edit().remove(*(one for one in group if one not in staying)).before(following, quotes(group))
    lines = scene.line(first) + " and what follows from it" * (len(group) > 1)
    # Where a hook updates the weights during backward, the two losses may as well be meant for one update.
    doubt = "whether each loss should have an update of its own" if _plain_loss(update) else ""
    yield Candidate(
        f"{'repeat' if again else 'move'} {lines} after the update in {scene.line(update)}", edit, doubt=doubt
    )


def reorder(scene: Scene) -> Iterator[Candidate]:
    """Let the pass run before the update. The reference tells whether the gradients stay as they were written."""
    if (found := _common_block(scene)) is None:
        return
    block, update, needed = found
    if isinstance(update, ast.For | ast.While) and scene.finding.kind != "stepped-weights":
        return
    title = f"move the update in {scene.line(update)} after the backward in {scene.line(needed)}"
    yield Candidate(title, scene.edit().remove(update).after(needed, quote(update)))
    rest = block[block.index(needed) :]
    own = next(iter(scene.steps_in(rest)), needed)
    if own is not needed:
        title = f"move the update in {scene.line(update)} after the one in {scene.line(own)}"
        yield Candidate(title, scene.edit().remove(update).after(own, quote(update)))
    group = block[block.index(_group_start(block, needed)) : block.index(own) + 1]
    passes = {
        scene.project.within(block, call) for one in scene.run.passes[-8:] for call in scene.project.calls(one.stack)
    }
    made = max((one.lineno for one in block if one.lineno < group[0].lineno and writes(one) & reads(needed)), default=0)
    firsts = [one for one in block[: block.index(update) + 1] if one in passes and one.lineno > made]
    if firsts:
        edit = scene.edit().remove(*group).before(_group_start(block, firsts[0]), quotes(group))
        yield Candidate(
            f"run the backward in {scene.line(needed)}, and its update, before {scene.line(firsts[0])}", edit
        )

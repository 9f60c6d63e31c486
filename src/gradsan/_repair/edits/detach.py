"""Detach: where a tensor is stored, between iterations, or where one loss uses it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradsan._repair.edit import Edit, quote, under
from gradsan._repair.edits.nests import DETACH, NEW_LEAF, Nests
from gradsan._repair.edits.scene import Candidate, Scene, When, holder_of, word_of
from gradsan._repair.project import brief, calls_in, is_path, keyword, last_word, method, reads, text, writes
from gradsan._repair.trial.record import Answer, Shape
from gradsan._rules.stores import Store
from gradsan._words import quoted


def stale(scene: Scene) -> Iterator[Candidate]:
    yield from at_store(scene, DETACH)
    statement = scene.statement
    if statement is not None and scene.stores:
        loops = [loop for loop in scene.project.loops(statement) if loop not in scene.loops]
        yield from _rebinding(scene, [(one, "after") for one in (*reversed(loops), statement)], DETACH)
    if isinstance(statement, ast.Assign | ast.Expr | ast.Return):
        yield Candidate(f"run {scene.line(statement)} under `no_grad`", scene.edit().without_gradients([statement]))
    yield from at_use(scene)


def carried(scene: Scene) -> Iterator[Candidate]:
    """The trial tells which place cuts between iterations and nowhere within one."""
    statement = scene.statement
    if statement is None:
        return
    scope = scene.project.scope(statement)
    differentiated = any(f"{name}.grad" in reads(scope) for name in scene.names)
    suffix = NEW_LEAF if differentiated else DETACH
    yield from _for_discarded(scene)
    yield from at_store(scene, suffix)
    users = [one for one in scene.project.statements(scope) if scene.mentions(one) and one not in scene.loops]
    loop = next((loop for loop in scene.loops if scene.project.within(loop.body, statement)), None)
    body = loop.body if loop else scope.body
    first = next(filter(None, (scene.project.within(body, one) for one in users if not _resets(scene, one))), statement)
    points: list[tuple[ast.stmt, When]] = [
        (one, "after") for one in scene.boundaries if scene.project.scope(one) is scope
    ]
    last = scene.project.within(body, statement) or statement
    points = [*points[:1], (last, "after"), (first, "before"), (statement, "before"), *points[1:]]
    yield from _rebinding(scene, list(dict.fromkeys(points)), suffix)
    yield from _through_holders(scene, suffix)
    if any(store.mutates for store in scene.stores):
        yield from at_use(scene)


def statistic(scene: Scene) -> Iterator[Candidate]:
    """A running average, or what is stored after the backward, may be meant to pass on no gradient at all."""
    store = next(iter(scene.stores), None)
    if store is None or store.value is None:
        return
    blends = method(store.node, "add_", "lerp_") or (isinstance(store.value, ast.BinOp) and store.feeds_itself())
    late = scene.follows_backward(store.node)
    # Several times before one backward, a blend is a recurrence.
    if not late and (not blends or scene.value(store.value).count > scene.run.turn_of(scene.finding) + 3):
        return
    calls = [call for call in scene.project.everything(ast.Call) if method(call, "register_buffer") and call.args]
    for candidate in at_store(scene, DETACH):
        if blends and late:
            yield replace(candidate, preferred=f"{scene.subject} is an average that is taken after the backward")
        elif blends and word_of(store) in [getattr(call.args[0], "value", None) for call in calls]:
            yield replace(
                candidate, preferred=f"{scene.subject} is a buffer, which by convention passes on no gradient"
            )
        else:
            yield replace(candidate, doubt=f"whether gradients should flow through the update of {scene.subject}")


def _resets(scene: Scene, statement: ast.stmt) -> bool:
    """Whether this is an `if` that gives the state its first value."""
    inner = [one for one in ast.walk(statement) if isinstance(one, ast.Name | ast.Attribute)]
    return (
        isinstance(statement, ast.If)
        and any(isinstance(one.ctx, ast.Store) and last_word(one) in scene.words for one in inner)
        and not any(scene.mentions(one) for one in statement.body)
    )


def leak(scene: Scene) -> Iterator[Candidate]:
    yield from at_store(scene, DETACH)
    if scene.statement is not None:
        edit, calls = scene.edit(), scene.project.callers(scene.project.scope(scene.statement))
        if any([Nests(edit, call).inside(scene, given) for call in calls for given in call.args]):
            yield Candidate(f"detach what is handed to `{brief(calls[0].func)}`", edit)
        block = scene.project.block(scene.statement)
        for later in block[block.index(scene.statement) + 1 :]:  # the tensor itself may be needed, and kept further on
            edit = scene.edit()
            if any([Nests(edit, later).inside(scene, part) for part in scene.mentions(later)]):
                yield Candidate(f"detach {scene.subject} in {scene.line(later)}", edit)
    training = {
        loop
        for one in scene.run.passes[:50]
        for call in scene.project.calls(one.stack)
        for loop in scene.project.loops(call)
    }
    marked = filter(None, [scene.location, *(scene.project.at(event.place) for event in scene.finding.events)])
    for node in marked:
        loops = [loop for loop in scene.project.loops(node) if loop not in training]
        for loop in (loop for loop in loops[-1:] if not calls_in(loop, "backward", "grad", "step")):
            yield Candidate(
                f"run the loop in {scene.line(loop)} under `no_grad`", scene.edit().without_gradients([loop])
            )


def at_store(scene: Scene, suffix: str) -> Iterator[Candidate]:
    node, edit = scene.location, scene.edit()
    if node is None or scene.statement is None:
        return
    nests, spare = Nests(edit, node, suffix), [holder_of(store) for store in scene.stores]
    others = [store for store in scene.stores if scene.project.statement(store.node) is not scene.statement]
    own = [value for store in scene.stores if store not in others for value in _values(store)]
    whole = _whole_value(scene, node)
    if whole is not None and not any(value is whole for value in own) and len(scene.stores) - len(others) < 2:
        own = [whole]
    values = list(dict.fromkeys([*own, *(value for store in others for value in _values(store))]))
    done = [nests.inside(scene, value, spare if suffix == DETACH else ()) for value in values]
    if any(done):
        verb = "detach" if suffix == DETACH else "make a new leaf of"
        yield Candidate(f"{verb} {scene.subject} in {scene.line(node)}", edit)


def _values(store: Store) -> list[ast.expr]:
    if isinstance(store.node, ast.Call):
        return [*store.node.args, *(given.value for given in store.node.keywords)]
    targets = getattr(store.node, "targets", [None])[0]
    if isinstance(targets, ast.Tuple) and isinstance(store.value, ast.Tuple) and store.target in targets.elts:
        return store.value.elts[targets.elts.index(store.target) :][:1]
    return [] if store.value is None or isinstance(targets, ast.Tuple) else [store.value]


def _whole_value(scene: Scene, node: ast.AST) -> ast.expr | None:
    """The largest expression that computes one tensor from the node."""
    if not isinstance(node, ast.expr) or isinstance(getattr(node, "ctx", None), ast.Store):
        return None
    if isinstance(scene.project.parent(node), ast.Expr):
        return None
    for outer in list(scene.project.outwards(node))[1:]:
        if not isinstance(outer, ast.Attribute | ast.BinOp | ast.UnaryOp | ast.Subscript | ast.Call):
            break
        if not isinstance(outer, ast.Attribute):
            if "graph" not in scene.value(outer).kinds or isinstance(scene.project.parent(outer), ast.Expr):
                break
            node = outer
    parent = scene.project.parent(node)
    return None if isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Tuple) else node


def _assignments(nests: Nests, names: Sequence[str], answers: Sequence[Answer]) -> str | None:
    codes = [nests.statement(name, answer.shapes) for name, answer in zip(names, answers, strict=True) if answer.live]
    return "\n".join(filter(None, codes)) if codes and all(codes) else None


def _rebinding(scene: Scene, points: Sequence[tuple[ast.stmt, When]], suffix: str) -> Iterator[Candidate]:
    names = list(dict.fromkeys(map(holder_of, scene.stores)))
    answers = scene.beside((at, when, name) for at, when in points for name in names)
    for index, (at, when) in enumerate(points):
        edit = scene.edit()
        code = _assignments(Nests(edit, at, suffix), names, answers[index * len(names) :][: len(names)])
        if code is not None:
            (edit.before if when == "before" else edit.after)(at, code)
            place = f"the loop in {scene.line(at)}" if isinstance(at, ast.For | ast.While) else scene.line(at)
            yield Candidate(f"detach {quoted(names)} {when} {place}", edit)


def _for_discarded(scene: Scene) -> Iterator[Candidate]:
    """The author has written `h.detach()` and dropped its result, which shows where the cut was meant."""

    def is_idle(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.For):
            return all(map(is_idle, statement.body))
        return isinstance(statement, ast.Expr) and is_path(method(statement.value, "detach"))

    for loop in scene.loops[:1]:
        idle = [one for one in loop.body if is_idle(one) and scene.mentions(one)]
        names = list(dict.fromkeys(text(part) for one in idle for part in scene.mentions(one)))
        edit = scene.edit()
        answers = scene.beside((idle[0], "before", name) for name in names)
        if names and (code := _assignments(Nests(edit, idle[0]), names, answers)):
            edit.replace(idle[0], code).remove(*idle[1:])
            yield Candidate(f"keep the result of detaching {quoted(names)} in {scene.line(idle[0])}", edit)


def holders(scene: Scene) -> Iterator[tuple[ast.stmt, dict[str, set[Shape]]]]:
    """At each boundary between iterations, the ways from there to the tensors at fault."""
    words = list(dict.fromkeys([*map(word_of, scene.stores), *scene.words]))
    answers = scene.beside((at, "holders", word) for at in scene.boundaries for word in words)
    for index, at in enumerate(scene.boundaries):
        found = {
            path: shapes for one in answers[index * len(words) :][: len(words)] for path, shapes in one.holders.items()
        }
        if found:
            yield at, found


def for_each(scene: Scene, at: ast.stmt, paths: dict[str, set[Shape]]) -> list[tuple[str | None, str, set[Shape]]]:
    """Join `net.cells[0].h` and `net.cells[1].h` into a loop: its header, the path inside, its shapes."""
    taken = {node.id for node in ast.walk(scene.project.home(at).tree) if isinstance(node, ast.Name)}
    groups: dict[tuple[str, str], list[str]] = {}
    for path in paths:
        match = re.fullmatch(r"(.*)\[\d+\](\..*)", path)
        groups.setdefault((match[1], match[2]) if match else (path, ""), []).append(path)
    found: list[tuple[str | None, str, set[Shape]]] = []
    for (outer, inner), members in groups.items():
        whole = len(members) > 1 and set(members) == {f"{outer}[{index}]{inner}" for index in range(len(members))}
        if whole:
            names = (outer.split(".")[-1].removesuffix("s"), "each", "member", f"each_{len(taken)}")
            name = next(
                name for name in names if name.isidentifier() and name not in taken and not outer.endswith(name)
            )
            found.append(
                (f"for {name} in {outer}:", name + inner, {shape for member in members for shape in paths[member]})
            )
        else:
            found += [(None, member, paths[member]) for member in members]
    return found


def _through_holders(scene: Scene, suffix: str) -> Iterator[Candidate]:
    """Reach the state from the training loop. This also works on an installed library's."""
    for at, paths in holders(scene):
        edit, blocks = scene.edit(), dict[str | None, list[str | None]]()
        for outer, path, shapes in for_each(scene, at, paths):
            blocks.setdefault(outer, []).append(Nests(edit, at, suffix).statement(path, shapes))
        if all(all(codes) for codes in blocks.values()):
            for outer, codes in blocks.items():
                code = "\n".join(filter(None, codes))
                edit.after(at, under(outer, code) if outer else code)
            yield Candidate(f"detach {quoted(list(paths))} after {scene.line(at)}", edit)


def at_use(scene: Scene) -> Iterator[Candidate]:
    use = scene.event("used")
    if use is None:
        return
    named = [part for part in scene.mentions(use) if scene.value(part).live]
    for parts in [named] if named else [[part] for part in _live_operands(scene, use)]:
        edit = scene.edit()
        if any([Nests(edit, use).inside(scene, part) for part in parts]):
            yield Candidate(f"detach `{brief(parts[0])}` in {scene.line(use)}", edit)


def _live_operands(scene: Scene, node: ast.AST) -> list[ast.expr]:
    """With one operand that has a graph, it is the one at fault. With several, the names would have to tell."""
    parts = [part for part in ast.walk(node) if isinstance(part, ast.expr) and is_path(part) and part is not node]
    live = [part for part in parts if scene.value(part).live]
    live = [part for part in live if scene.project.parent(part) not in live]
    return live if len({text(part) for part in live}) == 1 else []


def shared(scene: Scene) -> Iterator[Candidate]:
    """One of two losses has no use for the shared graph. Detach in that loss, at each of its uses."""
    use = scene.project.statement(scene.event("used"))
    if use is not None:
        yield from _in_one_loss(scene, use)
    edit, statement = scene.edit(), scene.statement
    staged = statement and scene.project.loops(statement) and any(store.feeds_itself() for store in scene.stores)
    if statement and staged and any([Nests(edit, part).inside(scene, part) for part in scene.mentions(statement)]):
        yield Candidate(f"detach {scene.subject} where {scene.line(statement)} takes it from the stage before", edit)
    yield from _any_argument(scene)


def _any_argument(scene: Scene) -> Iterator[Candidate]:
    """A guess is good enough where the stray gradient was thrown away, because the reference can then confirm it."""
    calls = [*scene.backward, *scene.passes_at(scene.event("freed", "retained"))]
    for statement in dict.fromkeys(filter(None, map(scene.project.statement, calls))):
        block = scene.project.block(statement)
        feeding = [one for one in _feeding(block[: block.index(statement) + 1], 0) if one is not scene.statement]
        given = [part for one in feeding for call in ast.walk(one) if isinstance(call, ast.Call) for part in call.args]
        for part in filter(scene.mentions, given):
            edit = scene.edit()
            if Nests(edit, part).inside(scene, part):
                yield Candidate(f"detach `{brief(part)}` in {scene.line(part)}", edit, guess=True)


def _in_one_loss(scene: Scene, use: ast.stmt) -> Iterator[Candidate]:
    if not scene.mentions(use):  # it goes by another name here
        scene.words += [last_word(part) for part in _live_operands(scene, scene.event("used") or use)]
    edit, parts = scene.edit(), [part for part in scene.mentions(use) if scene.value(part).live]
    if len(parts) > 1 and all([Nests(edit, use).inside(scene, part) for part in parts]):
        yield Candidate(f"detach `{brief(parts[0])}` in {scene.line(use)}", edit)
    yield from at_use(scene)
    first = scene.project.statement(scene.event("freed", "retained"))
    block = scene.project.block(use)
    ends = [scene.project.within(block, node) for node in (first, scene.event("needed"))]
    later = [end for end in ends if end is not None and end.lineno >= use.lineno]
    start = max((end.lineno for end in ends if end is not None and end.lineno < use.lineno), default=0)
    if later:
        edit, feeding = scene.edit(), _feeding(block[: block.index(later[0]) + 1], start)
        parts = [part for one in feeding for part in scene.mentions(one) if scene.value(part).live]
        if len(parts) > 1 and all([Nests(edit, use).inside(scene, part) for part in parts]):
            yield Candidate(f"detach {scene.subject} wherever the loss in {scene.line(later[0])} uses it", edit)


def _feeding(statements: Sequence[ast.stmt], start: int) -> list[ast.stmt]:
    """The last statement, and those after line `start` whose results it needs."""
    found, needed = [statements[-1]], reads(statements[-1])
    for one in reversed(statements[:-1]):
        if one.lineno > start and writes(one) & needed:
            found.append(one)
            needed |= reads(one)
    return found


def stepped(scene: Scene) -> Iterator[Candidate]:
    """The loss needs only the value of what the old weights computed."""
    built = scene.event("built")
    statement = scene.project.statement(built)
    if built is None or statement is None:
        return
    names = {text(target) for target in ast.walk(statement) if isinstance(getattr(target, "ctx", None), ast.Store)}
    block = scene.project.block(statement)
    needed = next(filter(None, (scene.project.within(block, call) for call in scene.backward)), None)
    feeding = _feeding(block[: block.index(needed) + 1], statement.lineno) if needed else []
    for one in reversed(feeding):  # what is computed on the way, and serves the other loss too, is detached after it
        edit = scene.edit()
        parts = [part for part in ast.walk(one) if isinstance(part, ast.expr) and is_path(part) and text(part) in names]
        parts = [part for part in parts if isinstance(getattr(part, "ctx", None), ast.Load)]
        if parts and all([Nests(edit, one).inside(scene, part) for part in parts]):
            yield Candidate(f"detach `{text(parts[0])}` in {scene.line(one)}", edit)
            names |= {text(target) for target in getattr(one, "targets", ())}
    edit = scene.edit()
    if isinstance(built, ast.expr) and Nests(edit, built).inside(scene, built):
        yield Candidate(f"detach `{brief(built)}` in {scene.line(built)}", edit)


def unused(scene: Scene) -> Iterator[Candidate]:
    """Stop asking for gradients that nothing uses."""
    tracks = [track for track in scene.run.tracks.values() if track.name in scene.names]
    doubt = "" if tracks and all(track.constant for track in tracks) else f"whether {scene.subject} should train"
    edit = scene.edit()
    for statement in scene.project.everything(ast.Assign):
        if text(statement.targets[0]) in scene.names:
            _drop_requires_grad(edit, statement.value)
    if edit.nodes:
        yield Candidate(f"make {scene.subject} without `requires_grad`", edit, doubt=doubt)
    owners = {re.split(r"(?<!^self)[.\[]", name)[0] for name in scene.names}
    made = [
        one
        for one in scene.project.everything(ast.Assign)
        if last_word(one.targets[0]) in {o.split(".")[-1] for o in owners}
    ]
    inner = scene.statement
    for statement in [*made, *([inner] if isinstance(inner, ast.Assign) and inner not in made else [])]:
        name = text(statement.targets[0])
        if scene.value(statement.value).kinds == {"module"}:
            edit = scene.edit().after(statement, f"{name}.requires_grad_(False)")
            yield Candidate(f"freeze `{name}` after {scene.line(statement)}", edit, doubt=doubt)


def _drop_requires_grad(edit: Edit, value: ast.expr) -> None:
    for call in ast.walk(value):
        if keyword(call, "requires_grad") is not None:
            edit.keyword(call, "requires_grad", None)
        elif (tensor := method(call, "requires_grad_")) is not None:
            edit.replace(call, quote(tensor))

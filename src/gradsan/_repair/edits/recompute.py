"""Build a graph anew: move its computation into the loop, out of a constructor, or out of a cache."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from gradsan._repair.edit import Edit, quote, quotes, under
from gradsan._repair.edits.scene import Candidate, Scene
from gradsan._repair.project import Loop, Scope, calls_in, in_order, keyword, last_word, method, reads, text, writes
from gradsan._words import quoted

_CACHES = ("lru_cache", "cache", "cached_property")
_RANDOM = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "normal", "sample", "next")


def stale(scene: Scene) -> Iterator[Candidate]:
    if scene.statement is None:
        return
    statements = list(
        dict.fromkeys(filter(None, map(scene.project.statement, scene.project.with_callers(scene.statement))))
    )
    for statement in statements:
        yield from _out_of_cache(scene, statement)
    yield from _cache_per_iteration(scene)
    for statement in statements:
        for loop in scene.loops:
            yield from _into_loop(scene, statement, loop)
        yield from _refreshed(scene, statement)
        yield from _out_of_constructor(scene, statement)


def _can_repeat(statement: ast.stmt) -> bool:
    """Run again, it must not draw new data, make new leaves, or train."""
    makes_leaf = any(keyword(call, "requires_grad") for call in ast.walk(statement))
    return not makes_leaf and not calls_in(statement, "Parameter", "requires_grad_", "backward", "step", *_RANDOM)


def _is_live(scene: Scene, statement: ast.stmt) -> bool:
    return (
        isinstance(statement, ast.Assign | ast.AnnAssign)
        and statement.value is not None
        and scene.value(statement.value).live
    )


def _sharing_graph(scene: Scene, earlier: Sequence[ast.stmt], statement: ast.stmt) -> list[ast.stmt]:
    """The statement, with the assignments that build the graph below it and on top of it."""
    group, index = [statement], earlier.index(statement)
    for one in reversed(earlier[:index]):
        needed = writes(one) & {name for member in group for name in reads(member)}
        starts_list = isinstance(getattr(one, "value", None), ast.List | ast.Dict) and needed & writes(statement)
        if needed and (starts_list or (_is_live(scene, one) and _can_repeat(one))):
            group.append(one)
    for one in earlier[index + 1 :]:
        if reads(one) & {name for member in group for name in writes(member)} and _is_live(scene, one):
            group.append(one)
    return in_order(group)


def _into_loop(scene: Scene, inner: ast.stmt, loop: Loop) -> Iterator[Candidate]:
    project = scene.project
    if project.scope(inner) is not project.scope(loop):
        return
    for outer in project.outwards(loop):
        block = project.block(outer) if isinstance(outer, ast.stmt) else []
        statement = project.within(block, inner)
        if isinstance(outer, ast.stmt) and statement is not None and statement.lineno < outer.lineno:
            break
    else:
        return
    earlier = block[: block.index(outer)]
    group = _sharing_graph(scene, earlier, statement)
    for other in (project.within(earlier, store.node) for store in scene.stores):
        if other is not None and not isinstance(other, ast.FunctionDef | ast.ClassDef):
            group = in_order({*group, *_sharing_graph(scene, earlier, other)})
    made = {name for one in group for name in writes(one)}
    if not all(map(_can_repeat, group)) or _feeds_on_itself(group):
        return
    # What is also read before the loop, or by its header, stays there as well.
    readers: list[ast.AST] = [
        one
        for one in earlier
        if one not in group and one.lineno > group[0].lineno and not isinstance(one, ast.FunctionDef | ast.ClassDef)
    ]
    readers += [one.iter if isinstance(one, ast.For) else one.test for one in project.loops(loop.body[0])]
    stays = any(made & reads(reader) for reader in readers)
    edit = scene.edit().before(loop.body[0], quotes(group)).remove(*() if stays else group)
    lines = scene.line(statement) + " and what shares its graph" * (len(group) > 1)
    yield Candidate(
        f"{'repeat' if stays else 'move'} {lines} {'in' if stays else 'into'} the loop in {scene.line(loop)}", edit
    )


def _feeds_on_itself(group: Sequence[ast.stmt]) -> bool:
    """Whether running the statements again would start from their own result, as `x = x * 2` does."""
    made: set[str] = set()
    for one in group:
        if isinstance(one, ast.Assign | ast.AugAssign) and (reads(one) & writes(one)) - made:
            return True
        made |= writes(one)
    return False


def _out_of_cache(scene: Scene, statement: ast.stmt) -> Iterator[Candidate]:
    project, scope = scene.project, scene.project.scope(statement)
    for decorator in getattr(scope, "decorator_list", ()):
        called = getattr(decorator, "func", decorator)
        if last_word(called) in _CACHES:
            edit = scene.edit().drop_import(called)
            edit.replace(decorator, "property") if last_word(called) == "cached_property" else edit.remove(decorator)
            yield Candidate(
                f"compute `{getattr(scope, 'name', '')}` anew each time, without `@{last_word(called)}`", edit
            )
    cached = writes(statement)
    guard = project.parent(statement)
    if isinstance(guard, ast.If) and statement in guard.body and _asks_for(guard.test, writes(guard)):
        edit = scene.edit().replace(guard, quotes(guard.body))
        yield Candidate(f"compute {scene.subject} on every call, without the test in {scene.line(guard)}", edit)
    for one in project.statements(scope):
        later = cached | {
            name for other in project.statements(scope) if other.lineno > one.lineno for name in writes(other)
        }
        returns = isinstance(one, ast.If) and not one.orelse and isinstance(one.body[0], ast.Return)
        if returns and isinstance(one, ast.If) and one.lineno < statement.lineno and _asks_for(one.test, later):
            yield Candidate(
                f"compute {scene.subject} on every call, without the return in {scene.line(one)}",
                scene.edit().remove(one),
            )


def _asks_for(test: ast.expr, names: set[str]) -> bool:
    """Whether the test looks at one of the names, as a cache's does."""
    attributes = {
        f"self.{part.value}"
        for part in ast.walk(test)
        if isinstance(part, ast.Constant) and isinstance(part.value, str)
    }
    return bool((reads(test) | attributes) & names)


def _cache_per_iteration(scene: Scene) -> Iterator[Candidate]:
    """`with parametrize.cached():` around the loop belongs inside it."""
    for loop in scene.loops[:1]:
        for outer in scene.project.outwards(loop):
            if isinstance(outer, ast.With) and len(outer.items) == 1 and calls_in(outer.items[0], "cached"):
                header = f"with {quote(outer.items[0].context_expr)}:"
                edit = (
                    scene.edit()
                    .replace(outer, quotes(outer.body))
                    .replace_all(loop.body, under(header, quotes(loop.body)))
                )
                yield Candidate(f"move the cache in {scene.line(outer)} inside the loop", edit)


def _attribute(statement: ast.stmt) -> tuple[str, ast.expr] | None:
    """The attribute of `self` that the statement sets, and its value."""
    value = getattr(statement, "value", None)
    if isinstance(value, ast.Call) and method(value, "register_buffer") and len(value.args) > 1:
        return f"self.{getattr(value.args[0], 'value', '')}", value.args[1]
    targets = list(writes(statement))
    plain = isinstance(statement, ast.Assign | ast.AnnAssign) and len(targets) == 1
    return (targets[0], value) if plain and value is not None and targets[0].startswith("self.") else None


def _refreshed(scene: Scene, statement: ast.stmt) -> Iterator[Candidate]:
    """A method that does nothing but compute the attribute can be called where the attribute is used."""
    project, use = scene.project, scene.project.statement(scene.event("used"))
    scope = project.scope(statement)
    if (
        use is None
        or not isinstance(scope, ast.FunctionDef)
        or scope.name.startswith("__")
        or len(scope.args.args) != 1
    ):
        return
    body = scope.body[ast.get_docstring(scope) is not None :]
    user = project.scope(use)
    if (
        user is not scope
        and project.parent(user) is project.parent(scope)
        and all(_is_live(scene, one) and _can_repeat(one) for one in body)
    ):
        first = next(one for one in user.body if scene.mentions(one) or project.within([one], use))
        yield Candidate(
            f"call `self.{scope.name}()` before {scene.line(first)}", scene.edit().before(first, f"self.{scope.name}()")
        )


def _out_of_constructor(scene: Scene, statement: ast.stmt) -> Iterator[Candidate]:
    """Make properties of the attributes that share the graph."""
    project, scope = scene.project, scene.project.scope(statement)
    owner = project.parent(scope)
    if not isinstance(owner, ast.ClassDef) or statement not in scope.body or _attribute(statement) is None:
        return
    if any(project.scope(call) is scope for call in scene.backward):
        return
    group = _sharing_graph(scene, scope.body, statement)
    for other in (project.within(scope.body, store.node) for store in scene.stores):
        group = in_order({*group, *(_sharing_graph(scene, scope.body, other) if other else ())})
    attributes = {one: found for one in group if (found := _attribute(one)) is not None}
    names = [name for name, _ in attributes.values()]
    set_elsewhere = [
        one
        for one in project.everything(ast.Assign)
        if one not in group and project.around(one, ast.ClassDef) is owner and writes(one) & set(names)
    ]
    if (
        set_elsewhere
        or len(set(names)) < len(names)
        or any(name in reads(value) for name, value in attributes.values())
    ):
        return
    edit, helpers = scene.edit().remove(*attributes), set[ast.stmt]()
    for one, (name, value) in attributes.items():
        needed = _locals_for(scene, edit, scope, one, value)
        if needed is None or not all(map(_can_repeat, [*needed, one])):
            return
        helpers.update(needed)
        body = "\n".join([*map(quote, needed), f"return {quote(value)}"])
        edit.after(scope, "\n@property\n" + under(f"def {name[5:]}(self):", body))  # type: ignore[arg-type]
    staying = [one for one in scope.body if one not in attributes]
    for one in reversed(in_order(helpers)):
        if not any(writes(one) & reads(other) for other in staying if other.lineno > one.lineno):
            staying.remove(one)
            edit.remove(one)
    if not staying and isinstance(scope, ast.FunctionDef) and not project.callers(scope):
        edit.replace(scope, "\n".join(edit.followed.pop(scope)).strip())
    edit.remove(*(one for one in owner.body if isinstance(one, ast.AnnAssign) and f"self.{text(one.target)}" in names))
    yield Candidate(f"compute {quoted(names)} on each use, as a property", edit)


def _locals_for(scene: Scene, edit: Edit, scope: Scope, statement: ast.stmt, value: ast.expr) -> list[ast.stmt] | None:
    """The assignments of the local variables that the value needs. Arguments are kept on `self`."""
    earlier = scope.body[: scope.body.index(statement)]
    found: list[ast.stmt] = []
    parts: list[ast.AST] = [value]
    kept = {
        one.value.id: text(one.targets[0])
        for one in scope.body
        if isinstance(one, ast.Assign) and isinstance(one.value, ast.Name) and _attribute(one)
    }
    wanted = reads(value) - kept.keys()
    for one in reversed(earlier):
        if writes(one) & {name for name in wanted if "." not in name}:
            if not isinstance(one, ast.Assign):
                return None
            found.insert(0, one)
            parts.append(one)
            wanted |= reads(one) - kept.keys()
    arguments = {one.arg for one in ast.walk(getattr(scope, "args", scope)) if isinstance(one, ast.arg)} - {"self"}
    for name in (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)):
        if name.id in arguments and name.id not in kept:
            kept[name.id] = f"self.{name.id}"
            if kept[name.id] in writes(scope):
                return None
            if f"{kept[name.id]} = {name.id}" not in [code for codes in edit.preceded.values() for code in codes]:
                edit.before(statement, f"{kept[name.id]} = {name.id}")
        if name.id in kept:
            edit.replace(name, kept[name.id])
    return found

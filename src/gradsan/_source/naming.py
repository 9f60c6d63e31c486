"""The program's own names for tensors, and the places to point at. A wrong name is worse than none."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType

from gradsan._findings import Place
from gradsan._model.events import Leaf, OptimizerRecord
from gradsan._model.paths import Path, Step, best, instance_name, paths_of, ranked
from gradsan._model.sites import Site, Spot
from gradsan._source.files import Source
from gradsan._source.stores import Store, stores_in
from gradsan._source.syntax import FUNCTIONS, own_nodes

_PASSING = (ast.Tuple, ast.List, ast.Dict, ast.ListComp, ast.DictComp, ast.GeneratorExp, ast.IfExp, ast.Starred)
_LONGEST_NAME = 48
# The tier of a store that is neither in a statement that was running as the tensor was made, nor after one.
_ANYWHERE = 2


@dataclass(frozen=True)
class Named:
    """`group` is what the name shares with its like: `self.cache` for `self.cache["k"]`."""

    name: str | None
    place: Place | None
    built: Place | None = None
    group: str | None = None
    path: Path | None = None
    store: Store | None = None

    @property
    def is_container(self) -> bool:
        """Whether the name is that of something that holds the tensor."""
        if self.path is None or self.name is None:
            return False
        last = self.path.steps[-1]
        return last.kind in ("index", "ring") or not self.name.endswith((last.text, str(last)))


class Naming:
    def __init__(self, source: Source) -> None:
        self.source = source

    def own_spots(self, site: Site | None) -> tuple[Spot, ...]:
        """The site from the user's innermost line outwards; all of it if no line is the user's."""
        spots = site.spots if site else ()
        return spots[next((index for index, spot in enumerate(spots) if not spot.library), 0) :]

    def own_node(self, site: Site | None) -> ast.AST | None:
        """The syntax that the user's own innermost line is running."""
        return next(map(self.source.node, self.own_spots(site)), None)

    def place(self, site: Site | None) -> Place | None:
        """The user's own innermost line."""
        return next(map(self.source.place, self.own_spots(site)), None)

    def inner_place(self, site: Site | None) -> Place | None:
        """The innermost line, be it a library's."""
        return self.source.place(site.spots[0]) if site and site.spots else None

    def place_beside(self, site: Site | None, other: Site | None) -> Place | None:
        """The site's line in the innermost function that it shares with the other."""
        spot = site.parting(other)[0] if site and other else None
        return self.source.place(spot) if spot and not spot.library else self.place(site)

    def assigned(self, site: Site | None, exact: bool = False, hint: Site | None = None) -> Named:
        """The name that the operation's result is given, following it out through `return`.

        If `exact`, a mere part of what is assigned is named by its own text. Among several targets,
        one that the statement at `hint` mentions is preferred.
        """
        for spot in self.own_spots(site):
            chain, node, place = self.source.local_chain(spot), self.source.node(spot), self.source.place(spot)
            statement = self.source.statement(spot)
            if node is None:
                break
            around = chain[chain.index(statement) + 1 : chain.index(node)] if statement and node in chain else []
            whole = all(isinstance(part, (*_PASSING, ast.Yield, ast.Subscript)) for part in around)
            if exact and not whole:
                return Named(self._brief(node), place, place)
            if statement is None or isinstance(statement, ast.Return) or any(isinstance(p, ast.Yield) for p in around):
                continue
            top = statement.value if isinstance(statement, ast.Expr) else statement
            stores = [store for store in stores_in([top]) if store.target is not None]
            mentioned = self.mentioned(hint)
            stores.sort(key=lambda store: (self._last_word(store) == "_", self._last_word(store) not in mentioned))
            holder = stores[0].holder() if stores else None
            name = self.source.text(holder) if holder else self._brief(node)
            return Named(name, place, place, store=stores[0] if stores else None)
        first = self.own_node(site)
        return Named(self._brief(first) if first else None, self.place(site), self.place(site))

    def stored(self, paths: Sequence[Path], origin: Site | None, use: Site | None = None) -> Named:
        """Name a tensor after what holds it, and point at the statement that put it there."""
        mentioned = self.mentioned(use)
        choice: tuple[tuple[int, ...], Named] | None = None
        for path in paths:
            depth = 0
            for index in reversed(range(len(path.steps))):
                step = path.steps[index]
                if step.kind in ("index", "ring", "call"):
                    continue
                if found := self._find_store(step, origin, far=not depth):
                    tier, store, file, spot = found
                    rank = (
                        depth + tier // 2,
                        store.target is None,
                        step.text not in mentioned,
                        len(path.steps) == 1,
                        tier,
                    )
                    if choice is None or rank < choice[0]:
                        choice = rank, self._named(path, index, store, file, spot, origin)
                    if store.target is not None:
                        break
                depth += step.kind != "key"
        if choice is not None:
            return choice[1]
        if not paths:
            return self.assigned(origin, exact=True, hint=use)
        is_librarys = origin is not None and any(spot.library for spot in origin.spots[:1])
        if is_librarys and all(path.is_obscure for path in paths):
            # A library has made it and keeps it to itself, so it goes by the line that asked for it.
            asked = self.assigned(origin, exact=True, hint=use)
            if asked.name is not None:
                return Named(asked.name, asked.place, asked.built, path=best(paths))
        in_objects = [path for path in paths if len(path.steps) > 1]  # these outlive a mere variable
        path = best(in_objects or paths).container()
        return Named(str(path), self.place(origin), self.place(origin), path=path)

    def is_own_attribute(self, named: Named, origin: Site | None) -> bool:
        """Whether the name is that of an attribute as its object's own methods spell it: `self.state`."""
        owner, _, attribute = (named.name or "").partition(".")
        if not attribute:
            return False
        if named.store is None:
            return named.path is not None and named.path.starts_at_self
        codes = [spot.code for spot in origin.spots] if origin else []
        return owner == "self" or owner in map(instance_name, codes)

    def argument(self, site: Site) -> str | None:
        """The text of the call's argument, if it has just one."""
        call = self.own_node(site)
        return self._brief(call.args[0]) if isinstance(call, ast.Call) and len(call.args) == 1 else None

    def is_passed_on(self, site: Site | None) -> bool:
        """Whether the operation's result is an argument of a module or function of the program's own."""
        for spot in self.own_spots(site)[:1]:
            chain, node = self.source.local_chain(spot), self.source.node(spot)
            if node not in chain:
                continue
            for outer in chain[: chain.index(node)]:
                if isinstance(outer, ast.Call) and isinstance(outer.func, ast.Name) and outer.func not in chain:
                    return True
        return False

    def differentiated(self, site: Site) -> list[str]:
        """The variables that the call of backward or grad mentions as its loss: `loss` in `(loss / n).backward()`."""
        call = self.own_node(site)
        if not isinstance(call, ast.Call):
            return []
        loss = call.args[0] if call.args else getattr(call.func, "value", call)
        return [part.id for part in ast.walk(loss) if isinstance(part, ast.Name)]

    def in_place_writes(self, word: str, near: Site | None) -> list[tuple[Store, Place]]:
        """The statements that may write into what is called `word`: those beside `near`, or else all."""
        steps = [Step("attribute", word), Step("root", word)]
        for scopes in (self._scopes(near), self._all_scopes(near)):
            found = [
                (store, self.source.place_of(store.node, file))
                for nodes, file in scopes
                for store in stores_in(nodes)
                if store.is_in_place() and any(map(store.matches, steps))
            ]
            if found:
                return found
        return []

    def leaf(self, leaf: Leaf, as_at_first: bool = False) -> str | None:
        """With `as_at_first`, names that it has been given only later count only if it had no other."""
        paths = paths_of(leaf.sightings[:1]) if as_at_first else []
        if all(path.is_obscure for path in paths):
            paths = paths_of(leaf.sightings)
        if not paths:
            return self.assigned(leaf.made.site).name if leaf.made and not leaf.parameter else None
        made = self.assigned(leaf.made.site).name if leaf.made and len(paths) > 1 else None
        return str(ranked(paths, made, avoid_locals=not leaf.parameter)[0])

    def leaves(self, leaves: Iterable[Leaf]) -> list[str]:
        return list(dict.fromkeys(filter(None, map(self.leaf, sorted(leaves, key=lambda leaf: leaf.order)))))

    def optimizer(self, optimizer: OptimizerRecord | None, helper: CodeType | None = None) -> str | None:
        """The variables of a `helper` that serves every optimizer tell none apart."""
        paths = paths_of(optimizer.sightings) if optimizer else []
        paths = [path for path in paths if helper is None or len(path.steps) > 1 or path.steps[0].scope is not helper]
        typable = [path for path in paths if not path.is_obscure]
        return str(best(typable)) if typable else None

    def _named(self, path: Path, index: int, store: Store, file: str, spot: Spot | None, origin: Site | None) -> Named:
        holder = store.holder()
        if holder is None or path.steps[index].kind == "key":
            group = name = str(path.container())
        else:
            group = self.source.text(holder)
            whole = Path((Step("root", group), *path.steps[index + 1 :]))
            name = str(whole.public_part().container())
        if spot is not None:
            return Named(name, self.source.place(spot), self.source.place(spot), group, path, store)
        beside = next((spot for spot in origin.spots if spot.code.co_filename == file), None) if origin else None
        built = self.source.place(beside) if beside and beside.library else self.place(origin)
        return Named(name, self.source.place_of(store.node, file), built, group, path, store)

    def _find_store(self, step: Step, origin: Site | None, far: bool) -> tuple[int, Store, str, Spot | None] | None:
        """Look in the statements that were running as the tensor was made, then after them, then anywhere."""
        spots = origin.spots if origin else ()

        def fits(store: Store, spot: Spot) -> bool:
            if step.kind != "root" or store.mutates:
                return store.matches(step)
            shared = step.text in spot.code.co_freevars or step.text in spot.code.co_cellvars
            is_global = step.scope is None and step.text not in spot.code.co_varnames and not shared
            return store.matches(step) and (is_global or shared or step.scope is spot.code)

        for spot in spots:
            around = [node for node in self.source.local_chain(spot)[1:]]
            for store in stores_in(reversed(around)):
                inside = store.target is not None or store.node in around
                if inside and fits(store, spot):
                    return 0, store, spot.code.co_filename, spot
        for spot in spots:
            chain = self.source.local_chain(spot)
            if not chain:
                continue
            later = [
                store
                for store in stores_in(own_nodes(chain[0]))
                if store.target and store.node.lineno >= spot.line and fits(store, spot) and not store.is_blank()
            ]
            if later:
                return 1, min(later, key=lambda store: store.node.lineno), spot.code.co_filename, None
        if not far or (step.kind == "root" and origin is not None):
            return None
        anywhere = [
            (store, file)
            for nodes, file in self._all_scopes(origin, step)
            for store in stores_in(nodes)
            if store.target and store.matches(step) and not store.is_blank()
        ]
        feeding = [(store, file) for store, file in anywhere if store.mutates or store.feeds_itself()]
        chosen = anywhere if len(anywhere) == 1 else feeding
        return (_ANYWHERE, *chosen[0], None) if len(chosen) == 1 else None

    def _scopes(self, site: Site | None) -> Iterator[tuple[Iterable[ast.AST], str]]:
        if site is not None and site.spots and (chain := self.source.local_chain(site.spots[0])):
            yield own_nodes(chain[0]), site.spots[0].code.co_filename

    def _all_scopes(self, site: Site | None, step: Step | None = None) -> Iterator[tuple[Iterable[ast.AST], str]]:
        """Every file that may matter; for a local variable, its own function only."""
        if step is not None and step.scope is not None:
            file = step.scope.co_filename
            for node in self.source.nodes(file):
                if isinstance(node, FUNCTIONS) and getattr(node, "name", None) == step.scope.co_name:
                    yield own_nodes(node), file
            return
        files = self.source.user_files()
        if site is not None:
            files += [spot.code.co_filename for spot in site.spots[:2]]
        for file in dict.fromkeys(files):
            yield self.source.nodes(file), file

    def mentioned(self, site: Site | None) -> set[str]:
        return {word for spot in self.own_spots(site)[:3] for word in words_in(self.source.node(spot))}

    def _last_word(self, store: Store) -> str:
        holder = store.holder()
        return holder.attr if isinstance(holder, ast.Attribute) else getattr(holder, "id", "")

    def _brief(self, node: ast.AST) -> str | None:
        if not isinstance(node, ast.expr):
            return None
        text = self.source.text(node)
        if len(text) > _LONGEST_NAME and isinstance(node, ast.Call):
            text = f"{self.source.text(node.func)}(...)"
        return text if len(text) <= _LONGEST_NAME else None


def words_in(node: ast.AST | None) -> set[str]:
    parts = list(ast.walk(node)) if node else []
    names = {part.id for part in parts if isinstance(part, ast.Name)}
    return names | {part.attr for part in parts if isinstance(part, ast.Attribute)}

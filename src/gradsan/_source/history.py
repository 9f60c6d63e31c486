"""What the source of the cells that have run says about a name."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gradsan._findings import Place
from gradsan._model.paths import Step
from gradsan._source.files import Source
from gradsan._source.stores import Store, stores_in
from gradsan._source.syntax import FUNCTIONS, own_nodes


@dataclass(frozen=True)
class Assignment:
    store: Store
    scope: ast.AST  # the cell or function that it is in
    place: Place

    @property
    def function(self) -> str | None:
        return getattr(self.scope, "name", None)


def last_step(name: str) -> Step:
    """The variable or attribute that holds the tensor: `hidden` for `model.hidden[0]`."""
    *owners, word = re.sub(r"\[[^\]]*\]", "", name).split(".")
    return Step("attribute" if owners else "root", word)


class History:
    def __init__(self, source: Source) -> None:
        self._source = source

    def assignments(self, step: Step) -> Iterator[Assignment]:
        """Those that may have given it a graph, the latest first. A local is looked for in its own function."""
        cells = self._source.cells
        for file in sorted(cells, key=lambda file: cells[file][1], reverse=True):
            tree = self._source.tree(file)
            scopes = [tree, *(node for node in ast.walk(tree) if isinstance(node, FUNCTIONS))] if tree else []
            for scope in scopes:
                if step.kind == "root" and not _declares(scope, file, step):
                    continue
                stores = [store for store in stores_in(own_nodes(scope)) if store.target and store.matches(step)]
                for store in sorted(stores, key=lambda store: store.node.lineno, reverse=True):
                    if not store.is_blank():
                        yield Assignment(store, scope, self._source.place_of(store.node, file))

    def last_store(self, name: str) -> Place | None:
        return next((found.place for found in self.assignments(last_step(name))), None)


def _declares(scope: ast.AST, file: str, step: Step) -> bool:
    if step.scope is None:
        shared = (node for node in own_nodes(scope) if isinstance(node, ast.Global))
        return isinstance(scope, ast.Module) or any(step.text in node.names for node in shared)
    return (file, getattr(scope, "name", None)) == (step.scope.co_filename, step.scope.co_name)


def reads_before_writing(region: ast.AST, step: Step) -> list[ast.AST]:
    """The reads of the name that meet what an earlier round of this loop, cell or function left in it."""

    def is_it(node: ast.AST) -> bool:
        return getattr(node, "id" if step.kind == "root" else "attr", None) == step.text

    guarded = {part for node in own_nodes(region) if isinstance(node, ast.If) for part in ast.walk(node)}
    stores = [store for store in stores_in(own_nodes(region)) if store.target and store.matches(step)]
    fresh = [store.node for store in stores if not store.mutates and not (store.is_blank() and store.node in guarded)]
    end = min(((node.end_lineno or 0, node.end_col_offset or 0) for node in fresh), default=(1 << 30, 0))
    updated = {store.target for store in stores if isinstance(store.node, ast.AugAssign)}
    return [
        node
        for node in own_nodes(region)
        if isinstance(node, ast.Name | ast.Attribute)
        and is_it(node)
        and (isinstance(node.ctx, ast.Load) or node in updated)
        and (node.lineno, node.col_offset) < end
    ]

"""An in-place operation changes a value that backward needs. Find the statement that writes, and the tensor's name."""

from __future__ import annotations

import ast
import re
from functools import cached_property

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._findings import Place
from gradsan._kinds.inferences import UnseenWrite
from gradsan._kinds.inplace_overwrite import LeafWritten, Overwrite
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Write
from gradsan._model.inspector import TensorId
from gradsan._model.operations.nodes import SLICE_ASSIGNMENT_NODE
from gradsan._model.paths import Path, best
from gradsan._model.sites import Site
from gradsan._source.files import Source
from gradsan._source.stores import Store, stores_in

# What the tape calls nodes that no single function of the program's has built.
_UNNAMED_OPERATIONS = ("apply", "autograd.grad")
# The value may have been saved in the iteration before the one that fails.
_RERUN_ITERATIONS = 2


def leaf_written(evidence: Evidence, site: Site) -> Diagnosis:
    store = _store_at(evidence.source, site)
    return Diagnosis(LeafWritten(_holder(evidence.source, store), evidence.names.place(site)))


class Overwriting:
    def __init__(
        self, evidence: Evidence, view: BackwardView, node: int | None, address: int | None, write: Write | None
    ) -> None:
        """`node` has saved the memory at `address`, and `write` has changed it. Each may be unknown."""
        self._evidence = evidence
        self._names = evidence.names
        self._source = evidence.source
        self._view = view
        self._node = node
        self._address = address
        self._write = write
        self._saver = None if node is None else view.origin(node)

    def diagnoses(self, shape: tuple[int, ...]) -> list[Diagnosis]:
        """Empty if neither the tensor nor its writer can be found."""
        return [self._watched(self._write, shape)] if self._write else self._unwatched(shape)

    def _watched(self, write: Write, shape: tuple[int, ...]) -> Diagnosis:
        names, op = self._names, write.op
        store = _store_at(self._source, op.site)
        saved_at = self._saver.site if self._saver else None
        by_library = not op.site.spots or op.site.spots[0].library
        facts = Overwrite(
            name=_holder(self._source, store) or self._name_of_written(write),
            shape=shape,
            saved=names.inner_place(saved_at) if by_library else names.place(saved_at),
            saved_by=self._saved_by(),
            written=names.inner_place(op.site),
            caller=names.place(op.site),
            needed=names.place(self._view.site),
            iteration=self._view.run.iteration,
            store=store,
            writer=op.name,
            builds_graph=op.live,
            under_no_grad=op.cut == "no-grad",
        )
        return Diagnosis(facts)

    def _unwatched(self, shape: tuple[int, ...]) -> list[Diagnosis]:
        view, inspector = self._view, self._evidence.inspector
        sharing, _ = self._sharing
        name = self._written_in_source() or self._name_in_heap()
        store, place = self._writing_statement(name) or (None, None)
        name = name or _holder(self._source, store)
        if name is None and place is None:
            return []
        facts = Overwrite(
            name=name,
            shape=shape,
            saved=self._names.inner_place(self._saver.site if self._saver else None),
            saved_by=self._saved_by(),
            written=place,
            needed=self._names.place(view.site),
            iteration=view.run.iteration,
            store=store,
            is_parameter=any(inspector.describe(tensor).is_parameter for tensor in sharing),
        )
        was_watched = view.was_watched_since(view.previous_end)
        rerun = None if was_watched else view.timeline.last_iterations(_RERUN_ITERATIONS)
        return [Diagnosis(facts, inference=UnseenWrite(place is not None, rerun))]

    def _saved_by(self) -> str | None:
        if self._saver is None or self._saver.name in _UNNAMED_OPERATIONS:
            return None
        return self._saver.name.strip("_")

    @cached_property
    def _sharing(self) -> tuple[list[TensorId], list[Path]]:
        """The program's tensors on that memory, and their names."""
        inspector = self._evidence.inspector
        heap = inspector.search()
        found = [tensor for tensor in heap.tensors if self._address and inspector.address(tensor) == self._address]
        return found, [path for tensor in found for path in heap.paths(tensor)]

    def _name_in_heap(self) -> str | None:
        _, paths = self._sharing
        return str(best(paths)) if paths else None

    def _name_of_written(self, write: Write) -> str | None:
        in_heap = self._name_in_heap()
        if not write.op.inputs:
            return in_heap
        made = self._names.assigned(write.op.inputs[0].site, exact=True)
        return made.name if made.store is not None else in_heap or made.name

    def _written_in_source(self) -> str | None:
        """An operation saves its result or an argument: the name of one that some statement changes in place."""
        if self._node is None:
            return None
        for site in filter(None, map(self._view.site_of, [self._node, *self._view.graph.children[self._node]])):
            name = self._names.assigned(site, exact=True).name
            if name and self._names.in_place_writes(name.rpartition(".")[2], site):
                return name
        return None

    def _writing_statement(self, name: str | None) -> tuple[Store, Place] | None:
        """The first that writes into something of that name, and if possible after the value was saved."""
        saved_at = self._saver.site if self._saver else None
        word = re.split(r"[\[(]", name or "")[0].rpartition(".")[2]
        candidates = self._names.in_place_writes(word, saved_at) if word else []
        if saved_at is not None and saved_at.spots:
            later = [(store, place) for store, place in candidates if place.line >= saved_at.spots[0].line]
            candidates = later or candidates
        return candidates[0] if candidates else self._unseen_write()

    def _unseen_write(self) -> tuple[Store, Place] | None:
        """The one in-place statement that no watched iteration ran, and whose node the graph shows beside this one."""
        graph, source = self._view.graph, self._source
        if self._node is None:
            return None
        nearby = {other for near in (self._node, *graph.children[self._node]) for other in graph.parents[near]}
        operations = {graph.operation(other).lower() for other in nearby}
        found = []
        for file in source.user_files():
            for store in stores_in(source.nodes(file)):
                fits = store.is_in_place() and _node_name(store) in operations
                if fits and not self._evidence.inspector.has_seen_line(file, store.node.lineno):
                    found.append((store, source.place_of(store.node, file)))
        return found[0] if len(found) == 1 else None


def _node_name(store: Store) -> str:
    """What the store's node would be called, in lower case."""
    if isinstance(store.target, ast.Subscript):
        return SLICE_ASSIGNMENT_NODE.lower()
    if isinstance(store.node, ast.AugAssign):
        is_counter = isinstance(store.value, ast.Constant) and type(store.value.value) is int
        return "" if is_counter else type(store.node.op).__name__.lower().replace("mult", "mul")
    return ast.unparse(getattr(store.node, "func", store.node)).rpartition(".")[2].replace("_", "")


def _store_at(source: Source, site: Site) -> Store | None:
    """The statement or call that did the writing, if the source spells it out."""
    if not site.spots:
        return None
    node, statement = source.node(site.spots[0]), source.statement(site.spots[0])
    for store in stores_in(filter(None, [node, statement])):
        is_here = node in (store.node, store.target) or isinstance(store.node, ast.AugAssign)
        if is_here and store.is_in_place():
            return store
    return None


def _holder(source: Source, store: Store | None) -> str | None:
    holder = store.holder() if store else None
    return source.text(holder) if holder else None

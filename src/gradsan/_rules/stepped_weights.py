"""An update changes weights that a pending backward still needs."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from types import CodeType

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._findings import Place
from gradsan._kinds.stepped_weights import Order, SteppedWeights, Stray, Waiting
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardPass, Leaf, OptimizerRecord, Update
from gradsan._model.parameters import is_trained, optimizers_of
from gradsan._model.paths import best, paths_of
from gradsan._rules.statement_order import Block
from gradsan._source.syntax import last_word, text

_CHECKPOINTS = "torch.utils.checkpoint"


@dataclass(frozen=True)
class Stepped:
    """The node has saved the leaf, and the update has changed it since."""

    node: int
    leaf: Leaf
    update: Update


def silently_stepped(evidence: Evidence, view: BackwardView) -> list[Stepped] | None:
    """Look before a pass, which will not raise if the update has left no mark on the weights."""
    graph, inspector, updates = view.graph, evidence.inspector, evidence.timeline.updates
    if not updates or graph.oldest >= updates[-1].seq:
        return None
    found = []
    for node in graph.older_than(updates[-1].seq):
        if node not in view.ran or view.seen_origin(node) is None:
            continue
        for leaf in map(inspector.leaf_sharing, inspector.saved(graph, node)):
            if leaf is not None and leaf.update is not None and leaf.update.seq > graph.seq[node]:
                found.append(Stepped(node, leaf, leaf.update))
    return found or None


def diagnosis(evidence: Evidence, view: BackwardView, changes: list[Stepped], raises: bool) -> Diagnosis:
    """The finding is told from the first of the changes, and its repair covers them all."""
    evidence.inspector.search()
    return Diagnosis(_Stepping(evidence, view, changes).facts(raises))


class _Stepping:
    def __init__(self, evidence: Evidence, view: BackwardView, changes: list[Stepped]) -> None:
        self._evidence = evidence
        self._names = evidence.names
        self._view = view
        self._changes = changes
        self._main = changes[0]
        self._optimizers = {change.update.optimizer for change in changes} - {None}
        since = min(change.update.moment for change in changes)
        again = [one for one in view.timeline.updates if one.optimizer in self._optimizers and one.moment >= since]
        updates = {*(change.update for change in changes), *again}
        self._updates = sorted(updates, key=lambda update: update.moment)
        self._earlier = self._earlier_pass()

    def facts(self, raises: bool) -> SteppedWeights:
        view, names, main, earlier = self._view, self._names, self._main, self._earlier
        step, needed, helper = _places(self._evidence, view, main.update)
        steps = [_places(self._evidence, view, update)[0] for update in self._updates]
        leaves = [change.leaf for change in self._changes if change.update.optimizer is main.update.optimizer]
        order = self._order()
        return SteppedWeights(
            weights=list(dict.fromkeys([*names.leaves([main.leaf]), *names.leaves(leaves)])),
            optimizer=names.optimizer(main.update.optimizer, helper),
            loss=self._loss_name(),
            built=names.place_beside(view.site_of(main.node), view.site),
            step=step,
            last_step=steps[-1],
            other_steps=[place for place in dict.fromkeys(steps) if place is not None and place != step],
            needed=needed,
            earlier=names.place_beside(earlier.call.site, view.site) if earlier else None,
            iteration=view.run.iteration,
            raises=raises,
            order=order,
            loop=self._loop() if order is None else None,
            stray=self._stray(order),
            by_hand=main.update.optimizer is None,
            in_backward=main.update.nested and earlier is not None,
            is_cleared=earlier is not None and self._is_cleared(),
            is_shared=main.node in view.graph.stamps,
            trains_them=earlier is None and main.update.optimizer is not None and main.leaf in view.reached.values(),
            trains_others=_trains_others(view, main),
        )

    def _earlier_pass(self) -> BackwardPass | None:
        """The last one before the update, unless that is the pending call's own from its previous iteration."""
        view, update = self._view, self._main.update
        run = next((run for run in reversed(view.timeline.passes) if run.moment < update.moment), None)
        if run is None or (run.call is view.run.call and run.seq <= view.graph.seq[self._main.node]):
            return None
        return run

    def _loss_name(self) -> str | None:
        """What it was assigned to on its own; otherwise what backward is called on."""
        view = self._view
        assigned = self._names.assigned(view.site_of(view.graph.roots[0]))
        call = self._names.own_node(view.site)
        subject = call.func.value if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) else None
        is_named = isinstance(subject, ast.Name | ast.Attribute) and isinstance(call, ast.Call) and not call.args
        store = assigned.store
        if store is not None and not store.mutates and not _unpacks(store.node):
            return assigned.name
        return text(subject) if subject is not None and is_named else None

    def _order(self) -> Order | None:
        view, graph = self._view, self._view.graph
        block = Block.around(self._evidence.source, self._updates[-1].site, view.site)
        if block is None:
            return None
        freed = [node for node in view.ran if graph.is_spent(node) and graph.stamps[node].freed_by is not view.run]
        outdated = graph.above([*(change.node for change in self._changes), *filter(graph.saves, freed)])
        before = [node for node in outdated if graph.seq[node] < self._updates[-1].seq]
        forward = list(dict.fromkeys(map(view.site_of, before)))
        passes = list(dict.fromkeys(run.call.site for run in view.timeline.passes))
        return block.order(forward, [update.site for update in self._updates], passes)

    def _loop(self) -> Place | None:
        """The loop that has run the same call of backward, and the update, since the graph was built."""
        view, source = self._view, self._evidence.source
        if self._earlier is None or self._earlier.call is not view.run.call:
            return None
        for spot in view.site.spots:
            loops = [node for node in source.local_chain(spot) if isinstance(node, ast.For | ast.While)]
            if loops and not spot.library:
                return source.place_of(loops[-1], spot.code.co_filename)
        return None

    def _is_cleared(self) -> bool:
        leaf, view = self._main.leaf, self._view
        if leaf.frozen or not is_trained(leaf):
            return False
        was_seen_cleared = view.is_watched and leaf.update is not None and leaf.applied is None
        return was_seen_cleared or not self._evidence.inspector.has_grad(leaf)

    def _is_changed(self, leaf: Leaf) -> bool:
        by_hand = leaf.update is not None and leaf.update.moment in {update.moment for update in self._updates}
        return by_hand or not self._optimizers.isdisjoint(leaf.optimizers)

    def _stray(self, order: Order | None) -> Stray | None:
        view, earlier = self._view, self._earlier
        reached = list(view.reached.values())
        others = [leaf for leaf in reached if not self._is_changed(leaf) and (leaf.parameter or is_trained(leaf))]
        if earlier is None or not view.run.fills_grad or not others or not any(map(self._is_changed, reached)):
            return None
        if order is not None and order.next_update is not None:
            return None if len(order.updates) == 1 else Stray()  # the loss trains the changed weights as well
        # An optimizer that has stepped since the forward pass began has had its turn.
        waiting = [one for one in optimizers_of(others) if one.last is None or one.last.seq <= view.graph.oldest]
        holding = [one for one in waiting if any(earlier in leaf.pending for leaf in one.leaves)]
        uncleared = self._spelled(holding[0]) if len(holding) == 1 else None
        return Stray(self._as_inputs(waiting), uncleared)

    def _as_inputs(self, optimizers: list[OptimizerRecord]) -> list[Waiting]:
        """Empty if backward is called in a helper that serves other losses too, or a checkpoint refuses `inputs`."""
        view, graph = self._view, self._view.graph
        call = self._names.own_node(view.site)
        _, own = self._main.update.site.parting(view.site)
        if not isinstance(call, ast.Call) or last_word(call.func) != "backward" or view.targets:
            return []
        if own is not self._names.own_spots(view.site)[0] or _CHECKPOINTS in map(graph.custom_module, graph.inner):
            return []
        waiting = []
        for optimizer in optimizers:
            name = self._spelled(optimizer)
            if name is None or any(map(self._is_changed, optimizer.leaves)):
                return []
            groups = self._evidence.inspector.describe_optimizer(optimizer).groups
            waiting.append(Waiting(name, is_one_list=len(groups) == 1 and not optimizer.frozen))
        return waiting

    def _spelled(self, optimizer: OptimizerRecord) -> str | None:
        """A name for it that holds where backward is called."""
        scopes = [None, *(spot.code for spot in self._names.own_spots(self._view.site)[:1])]
        paths = paths_of(optimizer.sightings[-1:])
        usable = [path for path in paths if path.steps[0].scope in scopes and not path.is_obscure]
        return str(best(usable)) if usable else None


def _unpacks(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Tuple | ast.List)


def _places(
    evidence: Evidence, view: BackwardView, update: Update
) -> tuple[Place | None, Place | None, CodeType | None]:
    """Of the update and of backward. Where one helper serves every optimizer, its callers, and then that helper."""
    mine, theirs = update.site.parting(view.site)
    if mine is not None and theirs is not None and not mine.library and mine is not update.site.spots[0]:
        helper = update.site.spots[0].code
        if helper is view.site.spots[0].code:
            return evidence.source.place(mine), evidence.source.place(theirs), helper
    return evidence.names.place(update.site), evidence.names.place(view.site), None


def _trains_others(view: BackwardView, stepped: Stepped) -> bool:
    """Whether the changed part is the stepped optimizer's alone, and the rest of the graph is others' alone."""
    behind = view.graph.below([stepped.node])
    owners = optimizers_of(view.leaves_among(behind))
    others = optimizers_of(view.leaves_among(view.leaves.keys() - behind))
    return owners == {stepped.update.optimizer} and bool(others) and others.isdisjoint(owners)

"""Within one iteration, two backward passes cross one forward pass."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._findings import Place
from gradsan._kinds.shared_forward import SharedForward, Stray
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardPass, Leaf
from gradsan._model.operations.losses import CONSTANT_MAKING, WEIGHTING
from gradsan._model.parameters import optimizers_of
from gradsan._model.timeline import ancestors
from gradsan._rules.dating import Dating
from gradsan._source.naming import Named

# Of the nodes at which the passes meet, so many are named and looked behind; a report shows fewer.
_MOST_FORKS = 8


def stray_pass(view: BackwardView, first: BackwardPass, shared: list[Leaf], forks: Sequence[int] = ()) -> Stray | None:
    """Which of two passes, if either, has no use for the gradients that it sends to the leaves of their shared part."""
    owners = optimizers_of(shared)
    if not owners or first.leaves is None or not first.fills_grad:
        return None
    first_own = optimizers_of(set(first.leaves).difference(shared)) - owners
    second_own = optimizers_of(set(view.leaves.values()).difference(shared)) - owners
    updates = [update for update in view.timeline.updates if update.moment > first.moment]
    if any(update.nested for update in updates):
        return None  # an optimizer for each parameter, stepped by hooks, says nothing of who wants what
    stepped = {update.optimizer for update in updates}
    if stepped & owners:
        if second_own:
            return "second"
        by_fork = [optimizers_of(view.leaves_among(view.graph.below([fork]))) for fork in forks[:_MOST_FORKS]]
        another_model_waits = any(own and own.isdisjoint(stepped) for own in by_fork)
        return "each" if another_model_waits else None
    discarded = not any(first in leaf.pending for leaf in shared)
    if first_own and (discarded or stepped & first_own or not second_own):
        return "first"
    return "second" if second_own and not first_own else None


class Sharing:
    def __init__(self, evidence: Evidence, view: BackwardView, faulty: set[int], spent: set[int]) -> None:
        """`faulty` are the nodes that the pass could not run, and `spent` all that the earlier is known to have run."""
        self._evidence = evidence
        self._names = evidence.names
        self._view = view
        self._dating = Dating(evidence, view)
        self._first = self._dating.earlier_pass(faulty)
        graph = view.graph
        region = graph.without_leaves(spent | graph.below(faulty))
        at_fault = graph.above(faulty)
        self._forks = [node for node in graph.frontier(region, view.ran) if node in at_fault]
        self._shared = view.leaves_among(graph.below(self._forks))

    def diagnosis(self) -> Diagnosis:
        view, run, first, shared = self._view, self._view.run, self._first, self._shared
        self._evidence.inspector.search()
        named = [self._named(node) for node in self._forks[:_MOST_FORKS]]
        first_place, second_place = self._places()
        has_update = first is not None and first.updates < run.updates
        in_checkpoint = run.nested or (first is not None and first.nested)
        feeds_loss = first is not None and not first.fills_grad and self._feeds_loss(first)
        stray = None
        if first is not None and not in_checkpoint:
            stray = stray_pass(view, first, shared, self._forks)
        facts = SharedForward(
            names=list(dict.fromkeys(one.name for one in named if one.name)),
            location=named[0].place,
            built=named[0].built,
            first=first_place,
            first_in=first.iteration if first else None,
            retained=first is not None and first.retains,
            second=second_place,
            second_in=run.iteration,
            repeated=first is not None and first.call is run.call and not run.nested and not has_update,
            in_checkpoint=in_checkpoint,
            derivative_feeds_loss=feeds_loss,
            stray=stray,
            stray_use=self._stray_use(stray),
            behind=self._names.leaves(shared),
            trained=self._names.leaves(leaf for leaf in shared if leaf.optimizers),
            updated_between=has_update and any(leaf.update for leaf in shared),
            only_added_up=first is not None and not has_update and self._only_added_up(first),
        )
        return Diagnosis(facts, inference=self._dating.inference(self._forks[0]))

    def _places(self) -> tuple[Place | None, Place | None]:
        """Of the two passes. Where one helper runs both, its callers tell them apart."""
        names, first, site = self._names, self._first, self._view.site
        if first is None:
            return None, names.place(site)
        if first.call is not self._view.run.call and names.place(first.call.site) == names.place(site):
            return names.place_beside(first.call.site, site), names.place_beside(site, first.call.site)
        return names.place(first.call.site), names.place(site)

    def _named(self, node: int) -> Named:
        view = self._view
        site = view.site_of(node)
        use = next(filter(None, map(view.site_of, view.graph.parents[node])), None)
        named = self._names.assigned(site, exact=True, hint=use)
        if named.store is not None and not _unpacks(named.store.node):
            return named
        return self._names.stored(view.graph.paths(node), site, use)

    def _only_added_up(self, first: BackwardPass) -> bool:
        """Whether both passes fill `.grad`, and the first's share was neither read nor cleared before the second."""
        if not (first.fills_grad and self._view.run.fills_grad):
            return False
        return all(leaf.grad_read < first.moment and first in leaf.pending for leaf in self._shared)

    def _feeds_loss(self, first: BackwardPass) -> bool:
        """Whether what `grad` returned is part of this loss, and not just a weight or an input of the model."""
        in_loss = ancestors(self._view.loss_ops)
        derived = {op for op in in_loss if op.source is first}
        for op in self._evidence.timeline.ops:
            if op in in_loss and not derived.isdisjoint(op.inputs) and op.cut is None:
                if op.live:
                    return op.name not in WEIGHTING
                if op.name not in CONSTANT_MAKING:
                    derived.add(op)
        return False

    def _stray_use(self, stray: Stray | None) -> Place | None:
        """The last use of the shared part on the way to the loss that strays."""
        view = self._view
        if self._first is None or stray not in ("first", "second"):
            return None
        run = self._first if stray == "first" else view.run
        origins = {view.origin(node) for node in self._forks}
        of_second = {view.origin(parent) for node in self._forks for parent in view.graph.parents[node]}
        for op in reversed(self._evidence.timeline.ops):
            uses_shared = op.live and op not in origins and not origins.isdisjoint(op.inputs)
            if uses_shared and op.seq < run.seq and (op in of_second) == (stray == "second"):
                return self._names.place_beside(op.site, run.call.site)
        return None


def _unpacks(statement: ast.AST) -> bool:
    """Whether it gives names to several values, so that its first need not be the tensor's."""
    if not isinstance(statement, ast.Assign):
        return False
    return isinstance(statement.targets[0], ast.Tuple | ast.List)

"""An optimizer steps, and the gradients are not where it looks: they were cleared, or its tensors were replaced."""

from __future__ import annotations

from collections.abc import Sequence

from gradsan._findings import Finding, Fix
from gradsan._kinds import SPENT_GRAPH
from gradsan._model.events import BackwardPass, Leaf, OptimizerRecord, Update
from gradsan._model.paths import paths_of
from gradsan._rules import rebound_leaf
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.rule import Rule
from gradsan._source.naming import events
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.record import QUICK_SEARCH
from gradsan._watch.recorder import Recorder
from gradsan._words import quoted

_STREAK = 3  # updates in a row


class IdleOptimizer(Rule):
    needs_whole_iteration = True

    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._delivered: tuple[BackwardPass, list[Leaf]] | None = (
            None  # the last pass, and the leaves that it gave a gradient
        )
        self._cleared: dict[OptimizerRecord, int] = {}
        self._unused: dict[OptimizerRecord, int] = {}

    def pass_ended(self, view: BackwardView) -> None:
        if view.run.fills_grad and not view.run.nested and not view.run.internal:
            self._delivered = view.run, [view.leaves[node] for node, size in view.gradient_sizes.items() if size]

    def window_closed(self) -> None:
        self._delivered, self._cleared, self._unused = None, {}, {}

    def update_starts(self, optimizer_record: OptimizerRecord) -> None:
        run, delivered = self._delivered or (None, [])
        if run is None or (optimizer_record.last is not None and optimizer_record.last.moment > run.moment):
            return
        own = next((leaf for leaf in delivered if optimizer_record in leaf.optimizers), None)
        if (
            own is None
            or self._untouched(own, run)
            or not _is_cleared(own)
            or not all(map(_is_cleared, optimizer_record.leaves))
        ):
            self._cleared.pop(optimizer_record, None)
            return
        self._cleared[optimizer_record] = self._cleared.get(optimizer_record, 0) + 1
        if self._cleared[optimizer_record] < _STREAK:
            self.recorder.watch_on()

    def _untouched(self, leaf: Leaf, run: BackwardPass) -> bool:
        """Whether the leaf must still have what the pass gave it, which spares reading the values."""
        return self.tape.is_idle_since(run) and leaf.ref.grad() is not None

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        optimizer_record = update.optimizer
        if optimizer_record is None or self._delivered is None:
            return
        run, delivered = self._delivered
        if self._cleared.get(optimizer_record) == _STREAK:
            self.finding_store.add(self._cleared_too_soon(update, run, leaves))
        whole = len(self.recorder.updates) > 1 and self.tape.seen_from <= self.recorder.updates[-2].seq
        lately = run.moment - 8
        unused = [
            leaf
            for leaf in leaves
            if (leaf.reached < 0 or (leaf.reached < lately and leaf.used < lately))
            and leaf.grad_read < run.moment
            and _is_cleared(leaf)
        ]
        if not unused or (whole and any(leaf.used >= run.moment - 1 for leaf in unused)):
            self._unused.pop(optimizer_record, None)
            return
        self._unused[optimizer_record] = self._unused.get(optimizer_record, 0) + 1
        if self._unused[optimizer_record] == 1 and self.recorder.schedule.is_rare(
            (optimizer_record.made, len(unused), "unused"), 1
        ):
            self._look_for_successors(update, optimizer_record, run, unused, delivered)

    def _look_for_successors(
        self,
        update: Update,
        optimizer_record: OptimizerRecord,
        run: BackwardPass,
        unused: list[Leaf],
        delivered: list[Leaf],
    ) -> None:
        heap = self.recorder.search(QUICK_SEARCH)
        present = set(map(id, heap.tensors))
        lost = [leaf for leaf in unused if id(leaf.ref.get()) not in present]
        strays = [leaf for leaf in delivered if leaf.parameter and not leaf.optimizers and leaf.grad_read < 0]
        needed = self.names.place(update.site), update.iteration, "updates the old tensors"
        if strays and (lost or len(unused) == len(optimizer_record.leaves)):
            self.finding_store.add(self._orphaned(update, optimizer_record, run, strays), [*strays, *unused])
            return
        former = {path: leaf for leaf in lost if leaf.reached >= 0 for path in paths_of(leaf.sightings[:1])}
        if not former or self.finding_store.findings_about(lost, SPENT_GRAPH):
            return
        for tensor in heap.tensors[:2000]:
            # One with a graph is left to the rules that see what becomes of that graph.
            paths = [path for path in heap.holders.paths(id(tensor)) if path in former]
            if paths and self.tape.node_of(tensor) is None and not tensor.requires_grad:
                maker = self.tape.op_of(tensor)
                named = self.names.stored(paths, maker.site if maker else None)
                if named.store is not None and named.store.feeds_itself():
                    self.finding_store.add(rebound_leaf.untrained(named, former[paths[0]], needed), lost)
                    return

    def _cleared_too_soon(self, update: Update, run: BackwardPass, leaves: Sequence[Leaf]) -> Finding:
        names, step = self.names.leaves(leaves), self.names.place(update.site)
        return Finding(
            kind="cut-graph",
            severity="warning",
            message=f"the gradient of {quoted(names, 2) or 'the parameters'} is cleared before the update can use it",
            name=names[0] if names else None,
            location=step,
            label="finds no gradient",
            names=tuple(names),
            events=events(("needed", self.names.place(run.call.site), run.iteration, "computes it")),
            fix=Fix(
                "reorder",
                "something between these lines clears `.grad`",
                "to train, move `zero_grad()` before backward",
            ),
        )

    def _orphaned(
        self, update: Update, optimizer_record: OptimizerRecord, run: BackwardPass, strays: list[Leaf]
    ) -> Finding:
        names, optimizer = self.names.leaves(strays), self.names.optimizer(optimizer_record)
        subject = f"`{optimizer}`" if optimizer else "the optimizer"
        why = (
            "an optimizer keeps the very tensors that it was given, "
            "and does not follow a model that is replaced or copied"
        )
        return Finding(
            kind="cut-graph",
            severity="warning",
            message=(
                f"{subject} holds tensors that the model does not use, and not {quoted(names, 2) or 'those it does'}"
            ),
            name=names[0] if names else None,
            location=self.names.place(optimizer_record.made or update.site),
            label="given its tensors here" if optimizer_record.made else "",
            names=tuple(names),
            events=events(
                (
                    "needed",
                    self.names.place(run.call.site),
                    run.iteration,
                    "gives them a gradient that no update applies",
                )
            ),
            fix=Fix("reconnect", why, "to train them, make the optimizer after the model has its final parameters"),
        )


def _is_cleared(leaf: Leaf) -> bool:
    tensor = leaf.ref.get()
    return tensor is not None and tensors.is_leaf(tensor) and tensors.is_zero(tensor.grad)

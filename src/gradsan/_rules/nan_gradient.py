"""The gradient, or the loss, stops being finite. It matters once an update applies it, or if it keeps happening."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Diagnosis, Facts
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._kinds.nan_gradient import SpoiledByStep, SpoiledWeights
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Leaf, OptimizerRecord, Update
from gradsan._model.graph import Flow
from gradsan._model.magnitudes import is_bad, is_nan
from gradsan._model.operations.nodes import SINGULAR_NODES, STEEP_NODES
from gradsan._model.sites import Site
from gradsan._rules import nan_origins
from gradsan._rules.pictures import flow_picture

# Passes in a row that confirm it without an update: more than a program skips as bad batches.
_PASSES = 4
# Where a GradScaler may be at work, more than that needs to find its scale.
_PASSES_UNDER_SCALER = 30
_LEAST_FLOAT16 = 2.0**-24  # above 0


@dataclass
class _Episode:
    """Passes in a row that were not finite."""

    diagnosis: Diagnosis  # of the first
    in_loss: bool
    leaves: list[Leaf]  # that the latest has spoiled


class NanGradients(Rule):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._flow: Flow | None = None
        self._episode: _Episode | None = None
        self._passes = self.streaks(_PASSES_UNDER_SCALER)
        self._finite_in = 0  # the last iteration of the run in which a watched pass was finite
        self._spoiled_nodes: set[int] = set()  # of an unwatched forward pass, by the values that they saved
        self._smooth: set[type] = set()  # kinds of node that need no probe
        self._reported: set[object] = set()  # whatever meets one of these leaves later is spoiled for the same reason

    def pass_starts(self, view: BackwardView) -> None:
        if not view.run.is_the_programs:
            return
        if not self._reported.isdisjoint(view.leaves.values()):
            self._reported.update(view.leaves.values())
            self._flow = None
            return
        if is_bad(view.loss_size):  # the pass is about to free the values that tell where
            self._spoiled_nodes = nan_origins.spoiled_nodes(self.inspector, view.graph)
        nodes = self._nodes_to_probe(view)
        self._flow = self.inspector.probe(view.graph, nodes) if nodes else Flow()

    def _nodes_to_probe(self, view: BackwardView) -> list[int]:
        """Those whose derivative can be infinite; all of them once there is a symptom."""
        graph = view.graph
        if self._episode is not None or self.timeline.troubled >= view.run.moment - 1:
            return [node for node in graph.inner if node in view.ran]
        kinds = graph.kinds
        if self._smooth.issuperset(kinds):
            return []
        examples = {kind: node for node, kind in enumerate(kinds)}
        for kind, node in examples.items():
            operation = graph.operation(node)
            if operation not in SINGULAR_NODES and operation not in STEEP_NODES and not graph.is_custom(node):
                self._smooth.add(kind)
        return [node for node in graph.inner if kinds[node] not in self._smooth and node in view.ran]

    def pass_ended(self, view: BackwardView) -> None:
        if self._flow is None or not view.run.is_the_programs:
            return
        flow, self._flow = self._flow, None
        spoiled = [] if view.flows else [node for node, size in view.gradient_sizes.items() if is_bad(size)]
        in_loss = is_bad(view.loss_size) and view.has_single_losses
        if not spoiled and not in_loss:
            self._episode = None
            self._finite_in = self.timeline.iteration
            return
        leaves = view.leaves_among(spoiled)
        if self._episode is None:
            diagnosis = Diagnosis(self._facts(view, flow, spoiled, in_loss), list(view.leaves.values()))
            diagnosis.picture = flow_picture.draw(self.evidence, view, flow, diagnosis)
            self._episode = _Episode(diagnosis, in_loss, leaves)
            self._passes.end_all()
        self._episode.leaves = leaves
        self._passes.add(_Episode)
        may_be_scaled = not in_loss and any(leaf.optimizers for leaf in leaves)
        if self._passes.count(_Episode) >= (_PASSES_UNDER_SCALER if may_be_scaled else _PASSES):
            self._report(self._episode.diagnosis)

    def _facts(self, view: BackwardView, flow: Flow, spoiled: list[int], in_loss: bool) -> Facts:
        weights = [leaf for leaf in view.leaves.values() if leaf.update and self._is_spoiled(leaf)]
        if weights:
            return self._spoiled_weights(weights, view.site)
        if in_loss:
            return nan_origins.in_forward(self.evidence, view, spoiled, self._spoiled_nodes)
        return nan_origins.in_backward(self.evidence, view, spoiled, flow)

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        """A scaler skips the step, and a program may clean the gradient."""
        episode = self._episode
        if episode is None or (update.optimizer and self.inspector.is_skipped_by_scaler(update.optimizer)):
            return
        given = set(leaves).intersection(episode.leaves)
        if episode.in_loss or any(
            is_bad(self.inspector.gradient_size(leaf)) or self._holds_nan(leaf) for leaf in given
        ):
            self._report(episode.diagnosis)
        elif given:
            self._episode = None

    def concluded(self, failed: bool) -> None:
        if self._episode is not None and (failed or not self.timeline.optimizers):
            self._report(self._episode.diagnosis)
        for optimizer in list(self.timeline.optimizers.values()):
            self.optimizer_ended(optimizer)
        if not self._reported and (last_loss := nan_origins.in_last_loss(self.evidence)) is not None:
            self.engine.report(Diagnosis(last_loss))

    def optimizer_ended(self, optimizer: OptimizerRecord) -> None:
        if self.timeline.is_split:
            return  # the thread that runs backward knows more
        if optimizer.last is None or not self._reported.isdisjoint(optimizer.leaves):
            return
        if spoiled := list(filter(self._is_spoiled, optimizer.leaves)):
            self._report(Diagnosis(self._spoiled_weights(spoiled, optimizer.last.site), optimizer.leaves))

    def _report(self, diagnosis: Diagnosis) -> None:
        self._reported.update(diagnosis.subjects)
        self._episode = None
        self.engine.report(diagnosis)

    def _holds_nan(self, leaf: Leaf) -> bool:
        tensor = self.inspector.tensor_of(leaf)
        return tensor is not None and is_nan(self.inspector.magnitude(tensor))

    def _is_spoiled(self, leaf: Leaf) -> bool:
        """A parameter may hold infinities from the start, as a mask. Those that an update has made show in a sample."""
        return (leaf.motion is not None and leaf.motion.is_spoiled) or self._holds_nan(leaf)

    def _spoiled_weights(self, leaves: list[Leaf], site: Site) -> Facts:
        timeline, update = self.timeline, leaves[0].update
        last_was_watched = bool(timeline.passes) and timeline.passes[-1].leaves is not None
        if update is not None and last_was_watched and self._finite_in >= timeline.iteration - 1:
            return self._spoiled_by(update, leaves)
        return SpoiledWeights(
            names=self.names.leaves(leaves),
            location=self.names.place(site),
            first=max(self._finite_in + 1, timeline.finite_loss_in),  # a finite loss may still give a NaN gradient
            found_in=timeline.iteration,
        )

    def _spoiled_by(self, update: Update, leaves: list[Leaf]) -> SpoiledByStep:
        optimizer, first = update.optimizer, leaves[0]
        groups = self.inspector.describe_optimizer(optimizer).groups if optimizer and optimizer.alive else ()
        eps = next((group.eps for group in groups if first in group.leaves), None)
        is_lost = eps is not None and first.dtype == "float16" and eps < _LEAST_FLOAT16 / 2
        return SpoiledByStep(
            names=self.names.leaves(leaves),
            optimizer=self.names.optimizer(optimizer),
            made=self.names.place(optimizer.made) if optimizer else None,
            step=self.names.place(update.site),
            iteration=update.iteration,
            dtype=first.dtype,
            lost_eps=eps if is_lost else None,
        )

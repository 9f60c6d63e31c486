"""A gradient that is not zero, but too small ever to change its parameter."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._kinds.zero_gradient import FaintGradient
from gradsan._model import parameters, schedule
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Leaf, Update
from gradsan._model.graph import Flow
from gradsan._model.magnitudes import HALF_TYPES
from gradsan._model.sites import Site
from gradsan._rules.pictures import flow_picture

# Updates in a row that must leave every value as it was. Momentum needs a few to build up.
_UPDATES = 5


class FaintGradients(Rule):
    """It looks at the start of training only, since a gradient that fades later is that of a model which has learnt."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._flow: Flow | None = None
        self._sizes: dict[Leaf, float] = {}  # of the gradients that await their update
        self._checksums: dict[Leaf, int] = {}
        self._unchanged = self.streaks(_UPDATES)
        self._moved: set[Leaf] = set()
        self._has_reported = False

    def pass_starts(self, view: BackwardView) -> None:
        if self._unchanged and not view.run.nested and self._stuck():
            self._flow = self.inspector.probe(view.graph, sorted(view.graph.without_leaves(view.ran)))

    def pass_ended(self, view: BackwardView) -> None:
        if view.run.nested or not view.run.fills_grad or self.timeline.iteration > schedule.FIRST_ITERATIONS:
            return
        for node, size in view.gradient_sizes.items():
            if size and math.isfinite(size):
                self._sizes[view.leaves[node]] = size
        if self._flow is not None:
            self._report(view, self._flow, self._stuck())
            self._flow = None

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        if update.optimizer is None or self._has_reported or not self._sizes:
            return
        rates = [group.rate or 0.0 for group in self.inspector.describe_optimizer(update.optimizer).groups]
        rate = min(rates, default=0.0)
        if rate <= 0:
            return
        steps = {}
        for leaf in leaves:
            size = self._sizes.pop(leaf, None)
            # In 16 bits the rounding is the fault, and not the gradient.
            if size is not None and leaf not in self._moved and leaf.dtype not in HALF_TYPES:
                steps[leaf] = size * rate
        if steps:
            self._check_updates(steps)

    def _check_updates(self, steps: dict[Leaf, float]) -> None:
        """A step is about the most by which the update can have changed a value."""
        inspector = self.inspector
        tensors = {leaf: tensor for leaf in steps if (tensor := inspector.tensor_of(leaf))}
        precisions = {leaf: precision for leaf in tensors if (precision := inspector.precision(tensors[leaf]))}
        magnitudes = inspector.magnitudes([tensors[leaf] for leaf in precisions])
        rounded_away = []
        for (leaf, precision), magnitude in zip(precisions.items(), magnitudes, strict=True):
            # A bias in front of a normalisation has no gradient but for rounding errors, and that is harmless.
            if steps[leaf] <= precision * (magnitude or 0) and inspector.describe(tensors[leaf]).dim > 1:
                rounded_away.append(leaf)
        checksums = dict(zip(rounded_away, inspector.checksums([tensors[leaf] for leaf in rounded_away]), strict=True))
        for leaf in precisions:
            self._note_checksum(leaf, checksums.get(leaf))

    def _note_checksum(self, leaf: Leaf, checksum: int | None) -> None:
        """There is none where the step was large enough to count."""
        if checksum is not None and leaf not in self._checksums:
            self._checksums[leaf] = checksum
        elif checksum is not None and checksum == self._checksums[leaf]:
            self._unchanged.add(leaf, follow=False)
        else:
            self._moved.add(leaf)
            self._unchanged.end([leaf])

    def window_closed(self) -> None:
        self._sizes.clear()
        self._moved.clear()
        self._checksums.clear()
        self._unchanged.end_all()

    def _stuck(self) -> list[Leaf]:
        return list(filter(self._unchanged.is_confirmed, self._unchanged.counts()))

    def _report(self, view: BackwardView, flow: Flow, stuck: list[Leaf]) -> None:
        nodes = [node for node, leaf in view.reached.items() if leaf in stuck]
        if not nodes or not any(map(parameters.has_moved, view.reached.values())):
            return  # where nothing at all moves, the update is lost
        self._has_reported = True
        self._unchanged.end_all()
        lost = _orders_lost(view, flow, nodes)
        site = max(lost, key=lost.__getitem__, default=None)
        facts = FaintGradient(
            names=self.names.leaves(stuck),
            size=max(view.gradient_sizes[node] or 0 for node in nodes),
            updates=_UPDATES,
            location=self.names.place(site or view.site),
            shrinks_by=10 ** lost[site] if site else None,
        )
        diagnosis = Diagnosis(facts, severity="advice")
        diagnosis.picture = flow_picture.draw(self.evidence, view, flow, diagnosis)
        self.engine.report(diagnosis)


def _orders_lost(view: BackwardView, flow: Flow, nodes: list[int]) -> dict[Site, float]:
    """By how many powers of ten the gradient shrinks at each site on its way to the nodes."""
    on_the_way = view.graph.above(nodes)
    lost: dict[Site, float] = defaultdict(float)
    for node, entering in flow.entering.items():
        leaving = max(flow.onward(view.graph, node, on_the_way), default=0.0)
        if entering > 0 and leaving > 0 and (site := view.site_of(node)):
            lost[site] += math.log10(entering / leaving)
    return lost

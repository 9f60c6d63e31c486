"""A gradient that is not zero, but too small ever to change its parameter. This is advice of the kind zero-gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from gradsan._findings import Finding, Fix
from gradsan._model import schedule
from gradsan._model.events import Leaf, Update
from gradsan._model.sites import Site
from gradsan._rules import pictures
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.flow import Flow
from gradsan._rules.rule import Rule
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.recorder import Recorder
from gradsan._words import quoted

_UPDATES = 5


class FaintGradient(Rule):
    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._flow: Flow | None = None
        self._faint: dict[
            Leaf, tuple[int, int]
        ] = {}  # a checksum of its values, and for how many updates that has held
        self._sizes: dict[Leaf, float] = {}
        self._moved: set[Leaf] = set()
        self._faint_done = False

    def pass_starts(self, view: BackwardView) -> None:
        if self._faint and not view.run.nested and self._stuck():
            self._flow = Flow(view, view.ran - view.graph.leaves.keys())

    def pass_ended(self, view: BackwardView) -> None:
        if view.run.nested or not view.run.fills_grad or self.recorder.turn > schedule.FIRST_TURNS:
            return
        self._sizes.update(
            {view.leaves[node]: size for node, size in view.gradient_sizes.items() if size and math.isfinite(size)}
        )
        if self._flow is not None:
            self._report_faint(view, self._flow, self._stuck())
            self._flow = None

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        """Watch for parameters that an update with a gradient leaves bit for bit as they were."""
        optimizer = update.optimizer.ref() if update.optimizer else None
        if optimizer is None or self._faint_done or not self._sizes:
            return
        rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
        if not all(type(rate) is float and rate > 0 for rate in rates):
            return
        for leaf in leaves:
            size, tensor = self._sizes.pop(leaf, None), leaf.ref.get()
            if not size or leaf in self._moved or tensor is None or (values := tensors.values_of(tensor)) is None:
                continue
            if size * min(rates) > torch.finfo(values.dtype).eps * (tensors.magnitude(tensor) or 0) or values.dim() < 2:
                self._moved.add(leaf)
                continue
            checksum = tensors.checksum(values)
            known, held = self._faint.pop(leaf, (checksum, -1))
            if known == checksum:
                self._faint[leaf] = checksum, held + 1
            else:
                self._moved.add(leaf)

    def window_closed(self) -> None:
        self._sizes.clear()
        self._moved.clear()
        self._faint.clear()

    def _stuck(self) -> list[Leaf]:
        return [leaf for leaf, (_, held) in self._faint.items() if held >= _UPDATES]

    def _report_faint(self, view: BackwardView, flow: Flow, stuck: list[Leaf]) -> None:
        graph = view.graph
        nodes = [node for node, leaf in view.reached.items() if leaf in stuck]
        if not nodes:
            return
        self._faint_done, self._faint = True, {}
        on_the_way = graph.above(nodes)
        shrinking: dict[Site, float] = {}  # orders of magnitude lost, by the operation's site
        for node, entering in flow.entering.items():
            onward = [
                size
                for child, size in zip(graph.children[node], flow.leaving[node], strict=False)
                if child in on_the_way
            ]
            if entering > 0 and onward and max(onward) > 0 and (origin := view.origin(node)):
                shrinking[origin.site] = shrinking.get(origin.site, 0) + math.log10(entering / max(onward))
        site = max(shrinking, key=shrinking.__getitem__, default=None)
        names, size = self.names.leaves(stuck), max(view.gradient_sizes[node] or 0 for node in nodes)
        label = f"the gradient shrinks about {10 ** shrinking[site]:.0e} times here" if site else ""
        action = (
            "to let more through, shorten the way with skip connections or normalisation, "
            "or avoid saturating activations"
        )
        finding = Finding(
            kind="zero-gradient",
            severity="advice",
            message=f"the gradient of {quoted(names, 2) or 'a parameter'} is too small to change it",
            name=names[0] if names else None,
            location=self.names.place(site or view.run.call.site),
            label=label,
            names=tuple(names),
            notes=(f"it is at most {size:.1e}, and {_UPDATES} updates in a row have left every value as it was",),
            fix=Fix("manual", "an update smaller than the precision of the values is rounded away", action),
            measures={"gradient_size": size},
        )
        self.finding_store.add(pictures.with_flow(finding, view, flow))

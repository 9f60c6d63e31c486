"""A gradient that is not zero, but too small ever to change its parameter. This is advice of the kind zero-gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from gradsan._findings import Finding, Fix
from gradsan._rules import pictures
from gradsan._rules.docket import Docket
from gradsan._rules.flow import Flow
from gradsan._rules.rule import Rule
from gradsan._watch import schedule, tensors
from gradsan._watch.evidence import Leaf, Update
from gradsan._watch.look import Look
from gradsan._watch.recorder import Recorder
from gradsan._watch.sites import Site
from gradsan._words import quoted

_UPDATES = 5


class FaintGradient(Rule):
    def __init__(self, recorder: Recorder, docket: Docket) -> None:
        super().__init__(recorder, docket)
        self._flow: Flow | None = None
        self._faint: dict[
            Leaf, tuple[int, int]
        ] = {}  # a checksum of its values, and for how many updates that has held
        self._sizes: dict[Leaf, float] = {}
        self._moved: set[Leaf] = set()
        self._faint_done = False

    def pass_starts(self, look: Look) -> None:
        if self._faint and not look.run.nested and self._stuck():
            self._flow = Flow(look, look.ran - look.graph.leaves.keys())

    def pass_ended(self, look: Look) -> None:
        if look.run.nested or not look.run.fills_grad or self.recorder.turn > schedule.FIRST_TURNS:
            return
        self._sizes.update(
            {look.leaves[node]: size for node, size in look.gradient_sizes.items() if size and math.isfinite(size)}
        )
        if self._flow is not None:
            self._report_faint(look, self._flow, self._stuck())
            self._flow = None

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        """Watch for parameters that an update with a gradient leaves bit for bit as they were."""
        optimizer = update.trainer.ref() if update.trainer else None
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

    def _report_faint(self, look: Look, flow: Flow, stuck: list[Leaf]) -> None:
        graph = look.graph
        nodes = [node for node, leaf in look.reached.items() if leaf in stuck]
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
            if entering > 0 and onward and max(onward) > 0 and (origin := look.origin(node)):
                shrinking[origin.site] = shrinking.get(origin.site, 0) + math.log10(entering / max(onward))
        site = max(shrinking, key=shrinking.__getitem__, default=None)
        names, size = self.names.leaves(stuck), max(look.gradient_sizes[node] or 0 for node in nodes)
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
            location=self.names.place(site or look.run.loop.site),
            label=label,
            names=tuple(names),
            notes=(f"it is at most {size:.1e}, and {_UPDATES} updates in a row have left every value as it was",),
            fix=Fix("manual", "an update smaller than the precision of the values is rounded away", action),
            measures={"gradient_size": size},
        )
        self.docket.add(pictures.with_flow(finding, look, flow))

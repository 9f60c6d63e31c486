"""The gradient arrives, and is zero everywhere, or too small to change anything."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradsan._findings import Finding, Fix, Severity
from gradsan._rules import losses, pictures
from gradsan._rules.docket import Docket
from gradsan._rules.flow import Flow
from gradsan._rules.naming import events
from gradsan._rules.rule import Rule
from gradsan._watch import private, tensors
from gradsan._watch.evidence import Leaf, Loop, Update
from gradsan._watch.look import Look
from gradsan._watch.recorder import Recorder
from gradsan._watch.sites import Site
from gradsan._words import counted, quoted

_PROBE_AT, _BY_DESIGN_AT, _BY_DATA_AT = 3, 5, 14  # watched passes in a row

_STEPS = (
    "is constant between its steps, so its derivative is zero",
    "use a smooth function, or pass the gradient straight through with `x + (f(x) - x).detach()`",
)
_STRAIGHT = (
    "is straight on either side of its bend, so its second derivative is zero",
    "use a smooth activation, such as `tanh`, `softplus` or `silu`",
)
_SATURATED = (
    "is saturated: its argument is so large that the result no longer changes",
    "scale its argument down, or use a loss that takes logits",
)
_CLAMPED = (
    "holds every value at a limit, where the result does not depend on the argument",
    "widen the limits, or start inside them",
)
_BY_DESIGN = {
    **dict.fromkeys(("Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn", "Bernoulli"), _STEPS),
    **dict.fromkeys(("ThresholdBackward", "LeakyReluBackward", "HardtanhBackward"), _STRAIGHT),
}
_BY_DATA = {
    **dict.fromkeys(("Sigmoid", "Tanh", "Softmax", "Exp", "Hardsigmoid"), _SATURATED),
    **dict.fromkeys(("Clamp", "ClampMin", "ClampMax", "Hardtanh"), _CLAMPED),
    **dict.fromkeys(
        ("Relu", "Threshold"),
        (
            "gets only negative values, so every unit is off",
            "lower the learning rate, check the layer's initial values, or use `leaky_relu`",
        ),
    ),
}
_ONE_LOGIT = "is taken over a single value, so its result never changes", "use `sigmoid` for one output, or check `dim`"


@dataclass
class _Dead:
    """What gets a zero gradient from one call of backward or grad. A non-leaf target counts by its position."""

    streaks: dict[Leaf | int, int] = field(default_factory=dict)
    verdict: Finding | None = None
    due: int = 0
    probes: int = 0
    done: set[Leaf | int] = field(default_factory=set)


class ZeroGradient(Rule):
    def __init__(self, recorder: Recorder, docket: Docket) -> None:
        super().__init__(recorder, docket)
        self._loops: dict[Loop, _Dead] = {}
        self._flow: Flow | None = None
        self._faint: dict[
            Leaf, tuple[int, int]
        ] = {}  # a checksum of its values, and for how many updates that has held
        self._sizes: dict[Leaf, float] = {}
        self._moved: set[Leaf] = set()
        self._faint_done = False

    def pass_starts(self, look: Look) -> None:
        if look.run.nested:
            return
        dead, self._flow = self._loops.get(look.run.loop), None
        probing = dead is not None and dead.probes < 8 and _PROBE_AT in dead.streaks.values()
        if probing or self._stuck():
            self._flow = Flow(look, look.ran - look.graph.leaves.keys())

    def pass_ended(self, look: Look) -> None:
        run, sizes = look.run, look.gradient_sizes
        if run.internal or run.nested or tensors.is_bad(look.loss_size):
            return
        keys: dict[int, Leaf | int] = {node: self._key(look, node) for node in sizes}
        dead = self._loops.setdefault(run.loop, _Dead())
        zero = [node for node, size in sizes.items() if size == 0 and keys[node] not in dead.done]
        zero = [node for node in zero if not run.fills_grad or look.leaves[node].trainers or look.leaves[node].update]
        dead.streaks = {keys[node]: dead.streaks.get(keys[node], 0) + 1 for node in zero}
        if run.fills_grad:
            self._sizes.update({look.leaves[node]: size for node, size in sizes.items() if size})
        lasting = [node for node in zero if dead.streaks[keys[node]] > _PROBE_AT]
        if not lasting:
            dead.verdict = None
        elif self._flow is not None and dead.verdict is None:
            dead.probes += 1
            dead.verdict, dead.due = self._judge(look, self._flow, lasting)
            if dead.verdict is None:
                dead.done.update(keys[node] for node in lasting)
        if dead.verdict is not None and max(dead.streaks.values()) >= dead.due:
            self._report(dead)
        elif zero and dead.probes < 8:
            self.recorder.watch_on()
        if self._flow is not None and (stuck := self._stuck()):
            self._report_faint(look, self._flow, stuck)
        self._flow = None

    def concluded(self, error: BaseException | None) -> None:
        for loop, dead in self._loops.items():
            if dead.verdict is not None and max(dead.streaks.values()) >= loop.iteration - 1:
                self._report(dead)

    def _key(self, look: Look, node: int) -> Leaf | int:
        """What `grad` differentiates for may be a new tensor in every iteration."""
        return look.leaves[node] if look.run.fills_grad else look.targets.index(node)

    def _report(self, dead: _Dead) -> None:
        if dead.verdict is not None and not self.docket.has("zero-gradient", "nan-gradient"):
            count = max(dead.streaks.values())
            notes = (*dead.verdict.notes, f"it was zero in each of the last {counted(count, 'watched iteration')}")
            self.docket.add(replace(dead.verdict, notes=notes))
        dead.done.update(dead.streaks)
        dead.verdict = None

    def _judge(self, look: Look, flow: Flow, zero: list[int]) -> tuple[Finding | None, int]:
        """Find the operation at which the gradient dies. Whether that is a fault depends on the operation."""
        graph = look.graph
        on_the_way = graph.above(zero)
        killers = [
            node
            for node, entering in flow.entering.items()
            if entering > 0
            for child, size in zip(graph.children[node], flow.leaving[node], strict=False)
            if size == 0 and child in on_the_way and not flow.entering.get(child)
        ]
        if not killers:
            return None, 0
        killer = next((node for node in killers if graph.operation(node) in _BY_DESIGN), killers[0])
        operation, behind = graph.operation(killer), graph.below([killer])
        victims = [node for node in sorted(zero, key=graph.seq.__getitem__) if node in behind]
        weights = [node for node in look.gradient_sizes if node in graph.leaves and graph.leaves[node].dim() > 1]
        everything = set(weights or look.gradient_sizes) <= set(zero) and bool(look.loss_size)
        severity: Severity = "warning"
        if operation in _BY_DESIGN:
            why, due = _BY_DESIGN[operation], _BY_DESIGN_AT
        elif operation in ("Softmax", "LogSoftmax") and private.softmax_width(graph.raw[killer]) == 1:
            why, due = _ONE_LOGIT, _BY_DESIGN_AT
        elif killer in losses.terms(graph) and not (
            everything and operation in _BY_DATA and len(graph.roots) == 1 and operation != "Relu"
        ):
            return None, 0  # a term of the loss that is satisfied, or weighs nothing
        elif operation in _BY_DATA:
            why, due = _BY_DATA[operation], _BY_DATA_AT
        elif everything and look.run.fills_grad:
            why, due = (
                (
                    "passes no gradient on, as when it multiplies by zeros",
                    "check the initial values and masks that it uses",
                ),
                _BY_DATA_AT,
            )
        else:
            return None, 0  # a mask, a gate or an adapter that starts at zero
        if (
            all(node in graph.leaves and graph.leaves[node].dim() == 1 for node in victims)
            and len(victims) == 1
            and not everything
        ):
            severity = "advice" if look.run.fills_grad and operation not in _BY_DESIGN else severity
        return pictures.with_flow(self._finding(look, killer, victims, why, severity), look, flow), due

    def _finding(self, look: Look, node: int, victims: list[int], why: tuple[str, str], severity: Severity) -> Finding:
        graph, origin = look.graph, look.origin(node)
        operation = graph.operation(node)
        if operation.endswith("Backward"):  # a derivative's node: blame the forward operation that it stems from
            operation = "relu" if operation == "ThresholdBackward" else operation.removesuffix("Backward")
        leaves = [look.leaves[victim] for victim in victims if victim in look.leaves]
        for leaf in leaves:
            leaf.explained = True
        starved = self.names.leaves(leaves)
        named = self.names.assigned(origin.site if origin else None)
        hidden = (
            origin is not None
            and named.store is not None
            and origin.name.strip("_") not in ((named.place and named.place.source) or "")
        )
        own = [named.name] if named.name and named.store else []
        names = [*starved, *own] if hidden and starved and look.run.fills_grad else [*own, *starved]
        location = self.names.place(origin.site) if origin else None
        needed = self.names.place(look.run.loop.site)
        return Finding(
            kind="zero-gradient",
            severity=severity,
            message=f"the gradient of {quoted(starved, 2) or 'the input'} is zero everywhere: `{operation.lower()}` {why[0].split(':')[0].split(', ')[0]}",
            name=names[0] if names else None,
            location=location or needed,
            names=tuple(names),
            events=events(
                ("zeroed", location, look.run.iteration, "the gradient becomes zero here"),
                ("needed", needed, look.run.iteration, "delivers only zeros"),
            ),
            notes=(f"`{operation.lower()}` {why[0]}",),
            fix=Fix(
                "manual",
                "which of these fits depends on what the model is meant to do",
                f"to let a gradient through, {why[1]}",
            ),
        )

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        """Watch for parameters that an update with a gradient leaves bit for bit as they were."""
        optimizer = update.trainer.ref() if update.trainer else None
        if optimizer is None or self._faint_done or self.recorder.turn > 40:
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
        return [leaf for leaf, (_, held) in self._faint.items() if held >= _BY_DESIGN_AT]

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
        action = "to let more through, shorten the way with skip connections or normalisation, or avoid saturating activations"
        self.docket.add(
            Finding(
                kind="zero-gradient",
                severity="advice",
                message=f"the gradient of {quoted(names, 2) or 'a parameter'} is too small to change it",
                name=names[0] if names else None,
                location=self.names.place(site or look.run.loop.site),
                label=label,
                names=tuple(names),
                notes=(
                    f"it is at most {size:.1e}, and {_BY_DESIGN_AT} updates in a row have left every value as it was",
                ),
                fix=Fix("manual", "an update smaller than the precision of the values is rounded away", action),
                measures={"gradient_size": size},
            )
        )

"""The gradient arrives, and is zero everywhere."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gradsan._findings import Finding, Fix, Severity
from gradsan._model.events import BackwardSite, Leaf
from gradsan._rules import losses, pictures
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.flow import Flow
from gradsan._rules.rule import Rule
from gradsan._source.naming import events
from gradsan._torch import private
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.recorder import Recorder
from gradsan._words import counted, quoted

_PROBE_AT, _BY_DESIGN_AT, _BY_DATA_AT = 3, 5, 14  # watched passes in a row


class _Why(NamedTuple):
    cause: str
    effect: str
    remedy: str


_STEPS = _Why(
    "is constant between its steps",
    "its derivative is zero wherever it has one",
    "use a smooth function, or pass the gradient straight through with `x + (f(x) - x).detach()`",
)
_STRAIGHT = _Why(
    "is straight on either side of its bend",
    "its second derivative is zero",
    "use a smooth activation, such as `tanh`, `softplus` or `silu`",
)
_ONE_LOGIT = _Why(
    "is taken over a single value", "its result never changes", "use `sigmoid` for one output, or check `dim`"
)
_SATURATED = _Why(
    "is saturated",
    "its argument is so large that the result no longer changes",
    "scale its argument down, or use a loss that takes logits",
)
_CLAMPED = _Why(
    "holds every value at a limit",
    "its result does not depend on its argument",
    "widen the limits, or start inside them",
)
_OFF = _Why(
    "gets only negative values",
    "every one of its units is off",
    "lower the learning rate, check the layer's initial values, or use `leaky_relu`",
)
_DEADLOCK = _Why(
    "multiplies zeros by zeros",
    "each factor's gradient is the other factor, so neither ever moves",
    "start at most one factor of a product at zero",
)
_BLOCKED = _Why(
    "passes no gradient on", "it may be multiplying by zeros", "check the initial values and masks that it uses"
)
_NOTHING = _Why("gives a loss of exactly zero from the start", "there is nothing to learn from", "check its arguments")
_BY_DESIGN = {
    **dict.fromkeys(("Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn", "Bernoulli"), _STEPS),
    **dict.fromkeys(("ThresholdBackward", "LeakyReluBackward", "HardtanhBackward"), _STRAIGHT),
}
_BY_DATA = {
    **dict.fromkeys(("Sigmoid", "Tanh", "Softmax", "Exp", "Hardsigmoid"), _SATURATED),
    **dict.fromkeys(("Clamp", "ClampMin", "ClampMax", "Hardtanh"), _CLAMPED),
    **dict.fromkeys(("Relu", "Threshold"), _OFF),
}


def _is_trained(view: BackwardView, node: int) -> bool:
    return not view.run.fills_grad or bool(view.leaves[node].optimizers or view.leaves[node].update)


def _why(view: BackwardView, killer: int, zero: list[int], everything: bool) -> _Why | None:
    """None where a zero is in order: a satisfied margin, a mask, a gate, an adapter that starts at zero."""
    graph, operation = view.graph, view.graph.operation(killer)
    if operation in _BY_DESIGN:
        return _BY_DESIGN[operation]
    if operation in ("Softmax", "LogSoftmax") and private.softmax_width(graph.raw[killer]) == 1:
        return _ONE_LOGIT
    near = {*graph.children[killer], *(node for child in graph.children[killer] for node in graph.children[child])}
    factors = [graph.leaves[node] for node in zero if node in near and node in graph.leaves]
    if operation in ("Mm", "Addmm", "Bmm", "Convolution") and any(tensors.magnitude(factor) == 0 for factor in factors):
        behind = [graph.leaves[node] for node in zero if node in graph.leaves and graph.leaves[node].dim() > 1]
        if sum(tensors.magnitude(weight) == 0 for weight in behind) > 1:
            return _DEADLOCK
    if killer in losses.terms(graph):
        trains = view.run.fills_grad and not view.run.creates
        if (
            operation in ("Mul", "MseLoss", "Sub")
            and everything
            and trains
            and not view.loss_size
            and view.run.iteration < 8
        ):
            return _NOTHING
        return _BY_DATA.get(operation) if everything and view.loss_size and operation != "Relu" else None
    return _BY_DATA.get(operation) or (_BLOCKED if everything and view.loss_size and view.run.fills_grad else None)


@dataclass
class _Dead:
    """What gets a zero gradient from one call of backward or grad. A non-leaf target counts by its position."""

    streaks: dict[Leaf | int, int] = field(default_factory=dict)
    verdict: Finding | None = None
    victims: list[Leaf] = field(default_factory=list)
    due: int = 0
    probes: int = 0
    alive: set[Leaf | int] = field(
        default_factory=set
    )  # those that have had a gradient, and so may have reached a limit
    done: set[Leaf | int] = field(default_factory=set)


class ZeroGradient(Rule):
    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._calls: dict[BackwardSite, _Dead] = {}
        self._flow: Flow | None = None

    def pass_starts(self, view: BackwardView) -> None:
        if view.run.nested:
            return
        dead, self._flow = self._calls.get(view.run.call), None
        if dead is not None and dead.probes < 8 and _PROBE_AT in dead.streaks.values():
            self._flow = Flow(view, view.ran - view.graph.leaves.keys())

    def pass_ended(self, view: BackwardView) -> None:
        run, sizes = view.run, view.gradient_sizes
        if run.internal or run.nested or tensors.is_bad(view.loss_size):
            return
        dead = self._calls.get(run.call) or self._calls.setdefault(run.call, _Dead())
        if view.flows and run.fills_grad and not dead.streaks and dead.alive.issuperset(view.reached.values()):
            return
        keys: dict[int, Leaf | int] = {node: self._key(view, node) for node in sizes}
        zero = [node for node, size in sizes.items() if size == 0 and keys[node] not in dead.done]
        zero = [node for node in zero if _is_trained(view, node)]
        dead.streaks = {keys[node]: dead.streaks.get(keys[node], 0) + 1 for node in zero}
        dead.alive.update(keys[node] for node, size in sizes.items() if size and _is_trained(view, node))
        lasting = [node for node in zero if dead.streaks[keys[node]] > _PROBE_AT]
        if not lasting:
            dead.verdict = None
        elif self._flow is not None and dead.verdict is None:
            dead.probes += 1
            dead.verdict, dead.due = self._judge(view, self._flow, lasting)
            if run.fills_grad:
                dead.victims = [view.leaves[node] for node in lasting]
            else:  # a zero derivative for an input is about the weights that it would have trained
                dead.victims = list(view.leaves.values())
            if dead.verdict is None:
                dead.done.update(keys[node] for node in lasting)
        if dead.verdict is not None and max(dead.streaks.values()) >= dead.due:
            self._report(dead)
        elif zero and dead.probes < 8:
            self.recorder.watch_on()
        self._flow = None

    def concluded(self, error: BaseException | None) -> None:
        for call, dead in self._calls.items():
            if dead.verdict is not None and max(dead.streaks.values()) >= call.iteration - 1:
                self._report(dead)

    def _key(self, view: BackwardView, node: int) -> Leaf | int:
        """What `grad` differentiates for may be a new tensor in every iteration."""
        return view.leaves[node] if view.run.fills_grad else view.targets.index(node)

    def _report(self, dead: _Dead) -> None:
        if dead.verdict is not None:
            count = max(dead.streaks.values())
            notes = (*dead.verdict.notes, f"it was zero in each of the last {counted(count, 'watched iteration')}")
            self.finding_store.add(replace(dead.verdict, notes=notes), dead.victims)
        dead.done.update(dead.streaks)
        dead.verdict = None

    def _judge(self, view: BackwardView, flow: Flow, zero: list[int]) -> tuple[Finding | None, int]:
        """Find the operation at which the gradient dies. Whether that is a fault depends on the operation."""
        graph = view.graph
        on_the_way = graph.above(zero)
        killers = [
            node
            for node, entering in flow.entering.items()
            if entering > 0
            for child, size in zip(graph.children[node], flow.leaving[node], strict=False)
            if size == 0 and child in on_the_way and not flow.entering.get(child)
        ]
        weights = [node for node in view.gradient_sizes if node in graph.leaves and graph.leaves[node].dim() > 1]
        alive = self._calls[view.run.call].alive
        everything = set(weights or view.gradient_sizes) <= set(zero) and (bool(view.loss_size) or not alive)
        for killer in dict.fromkeys(killers):
            if (why := _why(view, killer, zero, everything)) is None:
                continue
            behind = graph.below([killer])
            victims = [node for node in zero if node in behind]
            lone_bias = len(victims) == 1 and view.run.fills_grad and graph.leaves[victims[0]].dim() == 1
            arrived = why in (_CLAMPED, _SATURATED) and any(self._key(view, node) in alive for node in victims)
            harmless = arrived or (lone_bias and not everything and why in (_SATURATED, _OFF))
            severity: Severity = "advice" if harmless else "warning"
            finding = pictures.with_flow(self._finding(view, killer, victims, why, severity), view, flow)
            return finding, _BY_DESIGN_AT if why in (_STEPS, _STRAIGHT, _ONE_LOGIT) else _BY_DATA_AT
        return None, 0

    def _finding(self, view: BackwardView, node: int, victims: list[int], why: _Why, severity: Severity) -> Finding:
        graph, origin = view.graph, view.origin(node)
        operation = origin.name.strip("_") if origin and origin.source is None else graph.operation(node)
        if operation.endswith("Backward"):  # a derivative's node: blame the forward operation that it stems from
            operation = "relu" if operation == "ThresholdBackward" else operation.removesuffix("Backward")
        leaves = [view.leaves[victim] for victim in victims if victim in view.leaves]
        starved = self.names.leaves(leaves)
        named = self.names.assigned(origin.site if origin else None)
        # Inside a model, or as a small part of a longer expression, the assigned name says little.
        hidden = why in (_OFF, _DEADLOCK) or self.names.is_passed_on(origin.site if origin else None)
        own = [named.name] if named.name and named.store else []
        names = [*starved, *own] if hidden and starved and view.run.fills_grad else [*own, *starved]
        location = self.names.place(origin.site) if origin else None
        needed = self.names.place(view.run.call.site)
        return Finding(
            kind="zero-gradient",
            severity=severity,
            message=(
                f"the gradient of {quoted(starved, 2) or 'the input'} is zero everywhere: "
                f"`{operation.lower()}` {why.cause}"
            ),
            name=names[0] if names else None,
            location=location or needed,
            names=tuple(names),
            events=events(
                ("zeroed", location, view.run.iteration, "the gradient becomes zero here"),
                ("needed", needed, view.run.iteration, "delivers only zeros"),
            ),
            notes=(why.effect,),
            fix=Fix(
                "manual",
                "the right change depends on what the model is meant to do",
                f"to let a gradient through, {why.remedy}",
            ),
        )

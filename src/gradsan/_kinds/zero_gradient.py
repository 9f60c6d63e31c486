"""The gradient arrives, and is zero everywhere, or too small ever to change its parameter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, event
from gradsan._findings import Finding, Fix, Place
from gradsan._model.operations.nodes import Flatness
from gradsan._words import counted, quoted

KIND = Kind(
    "zero-gradient",
    "the gradient arrives, and is zero everywhere",
    rank=100,
    follows_from=("zero-gradient", "nan-gradient"),
)


class _Why(NamedTuple):
    cause: str
    effect: str
    remedy: str


_WHY = {
    Flatness.STEPS: _Why(
        "is constant between its steps",
        "its derivative is zero wherever it has one",
        "use a smooth function, or pass the gradient straight through with `x + (f(x) - x).detach()`",
    ),
    Flatness.STRAIGHT: _Why(
        "is straight on either side of its bend",
        "its second derivative is zero",
        "use a smooth activation, such as `tanh`, `softplus` or `silu`",
    ),
    Flatness.ONE_LOGIT: _Why(
        "is taken over a single value",
        "its result never changes",
        "use `sigmoid` for one output, or check `dim`",
    ),
    Flatness.SATURATED: _Why(
        "is saturated",
        "its argument is so large that the result no longer changes",
        "scale its argument down, or use a loss that takes logits",
    ),
    Flatness.CLAMPED: _Why(
        "holds every value at a limit",
        "its result does not depend on its argument",
        "widen the limits, or start inside them",
    ),
    Flatness.OFF: _Why(
        "gets only negative values",
        "every one of its units is off",
        "lower the learning rate, check the layer's initial values, or use `leaky_relu`",
    ),
    Flatness.ZERO_FACTORS: _Why(
        "multiplies zeros by zeros",
        "each factor's gradient is the other factor, so neither ever moves",
        "start at most one factor of a product at zero",
    ),
    Flatness.ZERO_LOSS: _Why(
        "gives a loss of exactly zero from the start",
        "there is nothing to learn from",
        "check its arguments",
    ),
    Flatness.CANCELS: _Why(
        "sends opposite gradients along two ways, which cancel",
        "both of its arguments are computed from the same tensors, and both have a graph",
        "detach the argument that is meant as a fixed reference, or compute it with a copy of the model",
    ),
    Flatness.UNKNOWN: _Why(
        "passes no gradient on",
        "it may be multiplying by zeros",
        "check the initial values and masks that it uses",
    ),
}


@dataclass(frozen=True, kw_only=True)
class ZeroGradient(Facts):
    kind = KIND

    starved: Sequence[str]
    operation: str  # at which the gradient dies
    flatness: Flatness
    result: str | None  # the name of what that made
    result_is_telling: bool  # whether that name says more than those of the starved
    lists_starved: bool = True  # whether those count among the finding's names
    location: Place | None
    needed: Place | None
    iteration: int | None = None
    iterations: int | None = 0  # for how many watched ones it has been so; None where nothing was watched

    def worded(self, words: Vocabulary) -> Finding:
        why = _WHY[self.flatness]
        starved = self.starved if self.lists_starved else ()
        names = [self.result, *starved] if self.result_is_telling else [*starved, self.result]
        notes = [why.effect]
        if self.iterations is not None:
            notes.append(f"it was zero in each of the last {counted(self.iterations, 'watched iteration')}")
        subject = quoted(self.starved, 2) or ("the input" if self.lists_starved else "the weights")
        depends = "the right change depends on what the model is meant to do"
        return self.finding(
            f"the gradient of {subject} is zero everywhere: `{self.operation}` {why.cause}",
            names,
            self.location or self.needed,
            events=[
                event("zeroed", self.location, self.iteration, "the gradient becomes zero here"),
                event("needed", self.needed, self.iteration, "delivers only zeros"),
            ],
            notes=notes,
            fixes=[Fix("manual", depends, f"to let a gradient through, {why.remedy}")],
        )


@dataclass(frozen=True, kw_only=True)
class MaskedGradient(Facts):
    """Backward has delivered a gradient, and the program has made zeros of it."""

    kind = KIND

    names: Sequence[str]
    tensors: int
    location: Place | None
    step: Place | None
    delivered: float  # the size of the largest
    updates: int

    def worded(self, words: Vocabulary) -> Finding:
        why = f"backward delivers a gradient of the size {self.delivered:.2g}, and the program changes it afterwards"
        return self.finding(
            f"the gradient of {quoted(self.names, 2) or 'the parameters'} is masked to zero before the update",
            self.names,
            self.location,
            label="leaves only zeros in `.grad`",
            events=[event("applied", self.step, None, "applies them")],
            notes=[
                f"at least {self.updates} updates in a row were given only zeros, for {counted(self.tensors, 'tensor')}"
            ],
            fixes=[Fix("manual", why, "to let a gradient through, check the mask or factor that goes into this line")],
            measures={"gradient_size": self.delivered},
        )


@dataclass(frozen=True, kw_only=True)
class FaintGradient(Facts):
    kind = KIND

    names: Sequence[str]
    size: float
    updates: int  # in a row that have changed nothing
    location: Place | None
    shrinks_by: float | None  # the factor lost there, if that is where the most is lost

    def worded(self, words: Vocabulary) -> Finding:
        action = (
            "to let more through, shorten the way with skip connections or normalisation, "
            "or avoid saturating activations"
        )
        return self.finding(
            f"the gradient of {quoted(self.names, 2) or 'a parameter'} is too small to change it",
            self.names,
            self.location,
            label=f"the gradient shrinks about {self.shrinks_by:.0e} times here" if self.shrinks_by else "",
            notes=[
                f"it is at most {self.size:.1e}, and {self.updates} updates in a row have left every value as it was"
            ],
            fixes=[Fix("manual", "an update smaller than the precision of the values is rounded away", action)],
            measures={"gradient_size": self.size},
        )

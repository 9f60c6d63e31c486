"""The gradient, or the loss, stops being finite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, event, named
from gradsan._findings import Finding, Fix, Place
from gradsan._model.events import Reason, Trouble
from gradsan._model.operations.nodes import Singularity
from gradsan._words import quoted

KIND = Kind("nan-gradient", "the gradient, or the loss, stops being finite", rank=70)
_AWAY_FROM_ZERO = "keep its argument away from 0, with `.clamp_min(1e-12)` or a small added constant"
# Where the derivative is infinite, and what to do.
_SINGULARITIES = {
    Singularity.ZERO: ("at 0", _AWAY_FROM_ZERO),
    Singularity.ORIGIN: ("at the origin", _AWAY_FROM_ZERO),
    Singularity.ENDS_OF_RANGE: (
        "at the ends of its range",
        "keep its argument inside the range, with `.clamp(-1 + 1e-6, 1 - 1e-6)`",
    ),
    Singularity.EQUAL_VALUES: ("where all values are equal", "use `(x.var() + 1e-12).sqrt()`"),
    Singularity.EQUAL_EIGENVALUES: ("where two eigenvalues are equal", "separate them slightly"),
    Singularity.ZERO_DIVISOR: ("where the divisor is 0", "add a small constant to the divisor"),
}


@dataclass(frozen=True, kw_only=True)
class _SpoiledPass(Facts):
    kind = KIND

    operation: str | None  # the first that gave a value which is not finite, if it is known
    result: str | None  # the name of what that made
    location: Place | None
    spoiled: Sequence[str]  # the leaves whose gradient is not finite
    needed: Place | None
    iteration: int

    def story(self, words: Vocabulary, message: str, label: str, why: str, action: str) -> Finding:
        if self.location is None:
            needed = words.dated("needed", self.needed, self.iteration, "backpropagated")
        else:
            needed = event("needed", self.needed, self.iteration, "backpropagated")
        if self.spoiled:
            harm = f"the gradient of {quoted(self.spoiled, 2)} is not finite, and an update spreads that"
        elif self.needed is None:
            harm = "the program ended before any backward of this loss"
        else:
            harm = "in this iteration the gradients are still finite, but the loss tells nothing"
        return self.finding(
            message,
            [self.result, *self.spoiled],
            self.location or self.needed,
            events=[words.dated("spoiled", self.location, self.iteration, label), needed],
            notes=[harm],
            fixes=[Fix("manual", why, action)],
        )


@dataclass(frozen=True, kw_only=True)
class SpoiledLoss(_SpoiledPass):
    is_nan: bool
    trouble: Trouble | None  # of the operation, if that made it out of usable values
    rerun: range | None  # None if the forward pass was watched

    def steps(self) -> range | None:
        return self.rerun if self.trouble is None else None

    def worded(self, words: Vocabulary) -> Finding:
        symptom = "the loss is NaN" if self.is_nan else "the loss is infinite"
        again = f"run again with {words.closer_look(self.rerun)}"
        if self.operation is None:
            return self.story(words, symptom, "", "the operations that made it were not watched", again)
        if self.trouble is not None:
            return self._made(words, symptom, self.trouble)
        if self.rerun is None:
            why = "no watched operation before it made them, so they come from the data or from an overflow"
            action = (
                "check what enters here with `torch.isfinite(x).all()`; if the loss grew first, lower the learning rate"
            )
        else:
            why = "this forward pass was not watched"
            action = f"to find the operation, {again}"
        message = f"{symptom}: values that are not finite first show at `{self.operation}`"
        return self.story(words, message, "not finite here", why, action)

    def _made(self, words: Vocabulary, symptom: str, trouble: Trouble) -> Finding:
        made = "NaN" if trouble.nan else "infinity"
        message = f"{symptom}, because `{self.operation}` makes {made}"
        if trouble.reason is not None:
            message += f": {_reason(trouble)}"
        if trouble.reason is Reason.OVERFLOW:
            action = "to keep the values small, lower the learning rate, clip the gradient, or work with logarithms"
        else:
            action = "to keep it finite, mend what this operation is given; `nan_to_num` would only hide it"
        return self.story(words, message, f"first {made}", "the values on the way to it were still usable", action)


@dataclass(frozen=True, kw_only=True)
class SpoiledGradient(_SpoiledPass):
    """The loss is finite."""

    is_nan: bool = True
    is_masked: bool = False  # whether the forward pass had a value here that was not finite
    trouble: Trouble | None = None  # of the operation itself, in the forward pass
    singularity: Singularity | None = None
    is_compiled: bool = False

    def worded(self, words: Vocabulary) -> Finding:
        name = f"`{self.operation}`"
        if self.is_compiled:
            message = "the gradient stops being finite in backward"
            why = "compiled autograd runs the whole pass as one operation"
            action = "to find the operation, run once without compiled autograd"
        elif self.operation is None:
            message = "the gradient overflows in backward"
            why = "the loss is finite, and no operation with an infinite derivative was involved"
            action = "clip the gradient, or scale the loss down"
        elif self.is_masked:
            message = f"{name} makes the gradient NaN, from a value that is not finite and was masked afterwards"
            why = "a branch that `torch.where` or a mask discards is still differentiated, and 0 times infinity is NaN"
            if self.trouble is not None and self.trouble.reason is not None:
                why += f"; in the forward pass {_reason(self.trouble)}"
            action = "make the argument safe before the operation, not the result after it"
        elif self.singularity is not None:
            where, action = _SINGULARITIES[self.singularity]
            message = f"{name} makes the gradient {'NaN' if self.is_nan else 'infinite'}: it has no derivative {where}"
            why = (
                "the loss is finite, and so is the gradient that enters this operation; "
                "masking its result does not help"
            )
        else:
            message = f"the backward of {name} makes the gradient stop being finite"
            why = "the gradient that enters it is finite"
            action = "check the values that this operation gets"
        return self.story(words, message, "the gradient stops being finite here", why, action)


@dataclass(frozen=True, kw_only=True)
class SpoiledWeights(Facts):
    """Only the outcome was seen."""

    kind = KIND

    names: Sequence[str]
    location: Place | None
    first: int  # the earliest iteration of the run in which it can have happened
    found_in: int

    def steps(self) -> range | None:
        return range(self.first, self.found_in + 1)

    def worded(self, words: Vocabulary) -> Finding:
        when = f"between iterations {self.first:,} and {self.found_in:,}, which were not watched closely"
        action = f"to find the operation, run again with {words.closer_look(self.steps())}"
        why = f"they were still finite at the start of iteration {min(self.first, self.found_in):,}"
        return self.finding(
            f"{quoted(self.names, 2) or 'trained tensors'} became NaN {when}",
            self.names,
            self.location,
            label=f"found to be NaN in iteration {self.found_in:,}",
            fixes=[Fix("manual", why, action)],
        )


@dataclass(frozen=True, kw_only=True)
class SpoiledByStep(Facts):
    """An optimizer's step has made values that are not finite out of finite weights and gradients."""

    kind = KIND

    names: Sequence[str]
    optimizer: str | None
    made: Place | None
    step: Place | None
    iteration: int | None
    dtype: str
    lost_eps: float | None  # the optimizer's, if the type cannot hold it

    def worded(self, words: Vocabulary) -> Finding:
        subject = quoted(self.names, 2) or "the weights"
        why = "the loss and the gradients were finite, and so were the weights before this step"
        action = "check the optimizer's settings, such as `lr` and `eps`"
        if self.lost_eps is not None:
            why = f"`eps` is {self.lost_eps:g}, which is 0 in {self.dtype}, so a small gradient is divided by 0"
            action = (
                "to keep the step finite, hold the weights in float32, and compute in 16 bits under `torch.autocast`"
            )
        return self.finding(
            f"the step of {named(self.optimizer, 'the optimizer')} makes {subject} stop being finite",
            [self.optimizer, *self.names],
            self.step,
            events=[
                event("optimizer", self.made, None, "made here"),
                words.dated("spoiled", self.step, self.iteration, "spoils the weights"),
            ],
            fixes=[Fix("manual", why, action)],
        )


def _reason(trouble: Trouble) -> str:
    value = trouble.value
    match trouble.reason:
        case Reason.MASKED_ROW:
            return "a whole row of its argument is infinite, as when a mask hides every entry"
        case Reason.INFINITY_TIMES_ZERO:
            return "it multiplies infinity by 0"
        case Reason.INFINITIES:
            return "it combines infinities"
        case Reason.EMPTY:
            return f"it averages over an empty argument, of shape {list(trouble.shape)}"
        case Reason.NOT_POSITIVE:
            return f"its argument is {value:.3g}, which is negative" if value < 0 else f"its argument is {value:.3g}"
        case Reason.ZERO_DIVISOR:
            return "it divides 0 by 0" if trouble.nan else "it divides by 0"
        case Reason.OUTSIDE_UNIT_RANGE:
            return f"its argument reaches {value:.8g}, and must stay between -1 and 1"
        case Reason.POWER:
            return (
                "it takes a fractional power of a negative number" if trouble.nan else "it takes a negative power of 0"
            )
        case Reason.SINGLE_VALUE:
            return "it estimates a spread from a single value"
        case Reason.NO_TARGET:
            return "no target counts (all are ignored or weigh nothing), so it divides 0 by 0"
        case Reason.OVERFLOW:
            return f"it overflows {trouble.dtype}: its argument reaches {value:.3g}"
        case None:
            return ""

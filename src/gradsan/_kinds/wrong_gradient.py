"""A hand-written backward disagrees with the slope of its own forward."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, event
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.recompute_mismatch import Change, Generator, changed
from gradsan._words import counted, listed, percent, quoted

KIND = Kind("wrong-gradient", "a hand-written backward disagrees with the slope of its own forward", rank=275)


class Reason(Enum):
    """What the test of one input, in one call, has shown."""

    AGREES = auto()
    ZERO = auto()

    # The gradient is wrong.
    REDRAWS = auto()
    IGNORES_INCOMING = auto()
    STATE_CHANGED = auto()
    NONE = auto()
    NOT_AN_INPUT = auto()
    SIGN = auto()
    FACTOR = auto()
    DIFFERS = auto()

    # It is not the slope, on purpose.
    SURROGATE = auto()
    FLAT = auto()
    REVERSAL = auto()
    IDENTITY = auto()
    CLIPPED = auto()

    # It is not the slope, and that may be meant.
    PASSES_FLATS = auto()
    JUMPS = auto()
    STEERED = auto()
    STOPS_INSIDE = auto()
    SOLVER = auto()
    BESIDE_SURROGATE = auto()
    COMPRESSED = auto()
    RANDOM_BACKWARD = auto()
    LIBRARY = auto()
    SMALL = auto()
    LEFT_OUT = auto()
    SPECIAL_POINT = auto()

    # The slope could not be measured.
    UNSTEADY = auto()
    NOT_REPEATABLE = auto()
    RAISES = auto()
    NOT_FINITE = auto()


def _between(first: Reason, last: Reason) -> tuple[Reason, ...]:
    return tuple(reason for reason in Reason if first.value <= reason.value <= last.value)


WRONG = _between(Reason.REDRAWS, Reason.DIFFERS)
ON_PURPOSE = _between(Reason.SURROGATE, Reason.CLIPPED)
PERHAPS_MEANT = _between(Reason.PASSES_FLATS, Reason.SPECIAL_POINT)

# Why a gradient that is not shown to be right is no fault, or may be none.
EXCUSES = {
    Reason.SURROGATE: "its forward is a step function, and its backward a surrogate or straight-through estimator",
    Reason.FLAT: "its forward does not move with the input, so its backward is a surrogate",
    Reason.REVERSAL: "its forward is the identity, and its backward reverses the gradient",
    Reason.IDENTITY: "its forward is the identity, and its backward changes the gradient",
    Reason.CLIPPED: "its backward clips, and is right without that limit",
    Reason.PASSES_FLATS: "it passes a gradient where its forward is flat, as a straight-through estimator does",
    Reason.JUMPS: "its forward has jumps, so its backward may be a surrogate",
    Reason.STEERED: "its backward depends on an argument that its forward does not use",
    Reason.STOPS_INSIDE: "its backward differentiates code that detaches a value, or has a backward of its own",
    Reason.LIBRARY: "a library may mean that, as for a natural gradient or an approximation",
    Reason.SMALL: "that is little enough for an approximation",
    Reason.SOLVER: "its forward iterates as a solver does, whose backward is often approximate",
    Reason.BESIDE_SURROGATE: "its forward is a step function of another input, so its backward may be an estimate",
    Reason.COMPRESSED: "its forward turns values into 8 bits, so its backward may be approximate",
    Reason.RANDOM_BACKWARD: "its backward draws random numbers, so it may be right on average",
    Reason.LEFT_OUT: "its forward reads a tensor that is no input, and its backward gives that no gradient",
    Reason.SPECIAL_POINT: "it is right at values nearby, so the cause may be a kink, a tie or rounding",
    Reason.UNSTEADY: "its forward has no steady slope at these values",
    Reason.NOT_REPEATABLE: "its forward gives other values when it is run again",
    Reason.RAISES: "its forward raises when it is run again",
    Reason.NOT_FINITE: "its result or its gradient is not finite; `gradsan run` looks for the cause",
}


@dataclass(frozen=True)
class Verdict:
    reason: Reason
    error: float = 0.0  # as a share of the slope
    tolerance: float = 0.0
    factor: float | None = None  # the gradient, over the slope
    detail: str = ""

    @property
    def holds(self) -> bool:
        return self.reason in (Reason.AGREES, Reason.ZERO)


@dataclass(frozen=True, kw_only=True)
class WrongGradient(Facts):
    kind = KIND

    function: str
    inputs: tuple[str, ...]  # The verdict is about the first.
    verdict: Verdict
    right_inputs: tuple[str, ...]
    backward: Place | None  # None for a library's function
    package: str | None  # the library's
    called: Place | None
    iteration: int
    wrong_calls: int
    checked_calls: int
    draws: tuple[Generator, ...] = ()
    changes: tuple[Change, ...] = ()

    def worded(self, words: Vocabulary) -> Finding:
        verdict = self.verdict
        size = f"off by about {percent(verdict.error)}" if math.isfinite(verdict.error) else "not the slope"
        label = "gives no gradient" if verdict.reason in (Reason.NONE, Reason.NOT_AN_INPUT) else size
        called = event("built", self.called, self.iteration, f"called{words.in_iteration(self.iteration)}")
        measures = {"tolerance": verdict.tolerance}
        if math.isfinite(verdict.error):
            measures["relative_error"] = verdict.error
        return self.finding(
            self._message(size),
            [self.function, *self.inputs],
            self.backward or self.called,
            label=f"{label} for `{self.inputs[0]}`",
            events=[called] if self.backward else [],
            notes=self._notes(),
            fixes=self._fixes(),
            measures=measures,
        )

    def _message(self, size: str) -> str:
        backward = f"the backward of `{self.function}`"
        name = f"`{self.inputs[0]}`"
        match self.verdict.reason:
            case Reason.REDRAWS:
                return f"{backward} draws other random numbers than its forward, so its gradient is {size}"
            case Reason.IGNORES_INCOMING:
                return f"{backward} ignores the incoming gradient"
            case Reason.STATE_CHANGED:
                return f"{backward} uses something that has changed since its forward, so its gradient is {size}"
            case Reason.NONE:
                return f"{backward} returns None for {name}, on which the result depends"
            case Reason.NOT_AN_INPUT:
                return f"{name} gets no gradient, because `{self.function}` uses it without taking it as an input"
            case Reason.SIGN:
                return f"{backward} gives {name} a gradient with the wrong sign"
            case Reason.FACTOR:
                return f"{backward} gives {name} {self.verdict.factor:.3g} times the right gradient"
            case Reason.DIFFERS:
                return f"{backward} gives {name} a gradient that is {size}"
        return f"{backward} gives {name} a gradient that is {size}, perhaps on purpose"

    def _notes(self) -> list[str]:
        reason = self.verdict.reason
        calls = f"{self.wrong_calls} of {counted(self.checked_calls, 'call')}"
        notes = [f"compared with the slope of its own forward, on the program's values: it differs in {calls} tested"]
        if reason is Reason.REDRAWS:
            sources = listed([generator.worded() for generator in self.draws])
            notes.append(f"it is right if {sources} is put back first; as written, only without dropout or noise")
        elif reason is Reason.IGNORES_INCOMING:
            notes.append("it returns the same values whatever gradient it is given")
        elif reason is Reason.STATE_CHANGED:
            notes.append("it is right when it runs straight after its forward")
            if self.changes:
                notes.append(f"between the two, {changed(self.changes)}")
        elif reason in EXCUSES:
            notes.append(EXCUSES[reason])
        if len(self.inputs) > 1:
            notes.append(f"the gradient differs for {quoted(self.inputs[1:])} too")
        if self.right_inputs:
            notes.append(f"the gradient is right for {quoted(self.right_inputs)}")
        if self.package:
            notes.append(f"`{self.function}` belongs to the package `{self.package}`")
        return notes

    def _fixes(self) -> list[Fix]:
        name = f"`{self.inputs[0]}`"
        actions = {
            Reason.REDRAWS: "keep the random state or the numbers on `ctx` in forward, and use them in backward",
            Reason.IGNORES_INCOMING: "apply the chain rule: multiply by the gradient that backward is given",
            Reason.STATE_CHANGED: "keep on `ctx` a copy, for this call alone, of all that backward needs",
            Reason.NONE: f"return a gradient for {name}; if it is meant to get none, detach it in the call",
            Reason.NOT_AN_INPUT: f"pass {name} to `apply`, and return its gradient from backward",
            Reason.SIGN: f"negate the gradient for {name}",
            Reason.FACTOR: f"look for a missing or extra factor in the gradient for {name}",
        }
        action = actions.get(
            self.verdict.reason, f"derive the gradient for {name} again, from forward as it is written"
        )
        fixes = [Fix("manual", "", action)]
        if self.package:
            fixes = [Fix("manual", "", f"report this to the makers of `{self.package}`, who would {action}")]
        if self.verdict.reason in (Reason.REDRAWS, Reason.FACTOR, Reason.DIFFERS, *PERHAPS_MEANT):
            fixes.append(Fix("manual", "", f"if it is meant so, add `# gradsan: ignore[{KIND.name}]` to the line"))
        return fixes

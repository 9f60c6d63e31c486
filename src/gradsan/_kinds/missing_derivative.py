"""A gradient must pass through an operation whose derivative torch lacks."""

from __future__ import annotations

from dataclasses import dataclass

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, event, line_of, named
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.failed_backward import FailedBackward
from gradsan._kinds.refusals import ONCE_UNEXPLAINED, Refusal

KIND = Kind("missing-derivative", "a gradient must pass through an operation whose derivative torch lacks", rank=260)
_WITHOUT_CUDNN = "`with torch.backends.cudnn.flags(enabled=False):`"
# Kernels that have a slower twin with every derivative, by a part of their name, and the block that chooses the twin.
_TWINS = {
    "attention": "`with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):`",
    "cudnn": _WITHOUT_CUDNN,
}


@dataclass(frozen=True, kw_only=True)
class Underived(Refusal):
    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    built: Place | None  # the forward call

    @property
    def is_traced(self) -> bool:
        return self.built is not None

    @property
    def call(self) -> str:
        return self.line(self.built) if self.built else "its forward call"

    def told_of_call(self, message: str, name: str | None, fixes: list[Fix]) -> Finding:
        events = [event("built", self.built, None, "called here")]
        return self.told(message, "needs the derivative", fixes, names=[name], location=self.built, events=events)


@dataclass(frozen=True, kw_only=True)
class NoDerivative(Underived):
    operation: str
    kernel: str  # as PyTorch's message has it
    is_second: bool
    in_forward_mode: bool

    def worded(self, words: Vocabulary) -> Finding:
        which = "second derivative" if self.is_second else "derivative"
        if self.in_forward_mode:
            which = "derivative in forward mode"
        return self.told_of_call(f"torch has no {which} for `{self.operation}`", self.operation, self._fixes())

    def _fixes(self) -> list[Fix]:
        for part, block in _TWINS.items():
            if part in self.kernel:
                why = "only the fused kernel lacks it; the other computes the same, more slowly"
                return [Fix("manual", why, f"run {self.call} inside {block}")]
        constant = Fix("detach", "", f"if no gradient should flow there, `.detach()` the arguments in {self.call}")
        if self.kernel == "floor_divide":
            why = "a rounded quotient is constant between its steps, so its gradient would be zero"
            return [Fix("manual", why, "if a gradient should flow there, divide with `/`"), constant]
        by_hand = Fix("manual", "", f"if a gradient should flow there, write {self.call} out in simpler operations")
        if self.in_forward_mode:
            return [Fix("manual", "", "use reverse mode, such as `jacrev` for `jacfwd`"), by_hand]
        return [by_hand, constant]


@dataclass(frozen=True, kw_only=True)
class OnceDifferentiable(Underived):
    function: str | None

    def worded(self, words: Vocabulary) -> Finding:
        subject = named(self.function, "a custom Function")
        action = "write its `backward` with torch's operations on saved inputs, and remove `once_differentiable`"
        return self.told_of_call(
            f"{subject} is marked `once_differentiable`, and its gradient is differentiated again",
            self.function,
            [
                Fix("manual", "", f"compute {self.call} with torch's own operations instead"),
                Fix("manual", "", action),
            ],
        )


@dataclass(frozen=True)
class UnwrittenBackward(Facts):
    """The `backward` of a custom Function raises in place of computing anything."""

    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    failed: FailedBackward

    def worded(self, words: Vocabulary) -> Finding:
        failed = self.failed
        which = "second derivative" if failed.is_second else "derivative"
        call = "the custom Function's part of the forward pass"
        if len(failed.applied) == 1:
            call = line_of(failed.applied[0], failed.location)
        return self.finding(
            f"a {which} is needed, and the `backward` of the custom Function `{failed.function}` does not implement it",
            [failed.function],
            failed.location or failed.needed,
            label="raises instead",
            events=failed.events(words),
            notes=failed.notes(),
            fixes=[
                Fix("manual", "", f"to get the {which}, compute {call} with torch's own operations instead"),
                Fix("manual", "", f"write the derivative in the `backward` of `{failed.function}`"),
            ],
        )


@dataclass(frozen=True, kw_only=True)
class CompiledTwice(Underived):
    def worded(self, words: Vocabulary) -> Finding:
        action = f"call the model or function that was given to `torch.compile` itself in {self.call}"
        return self.told_of_call(
            "a gradient of compiled code is differentiated again, and compiled code has no second derivative",
            None,
            [Fix("manual", "it shares its weights with the compiled one, which other calls can go on using", action)],
        )


@dataclass(frozen=True, kw_only=True)
class CudnnInEval(Underived):
    is_optimised: bool  # whether an optimizer holds the layer's weights

    def worded(self, words: Vocabulary) -> Finding:
        train = "if this is training, call `.train()` on the model again after evaluating it"
        avoid = f"if eval mode is meant, run {self.call} inside {_WITHOUT_CUDNN}"
        fixes = [Fix("manual", "torch's own kernel has a backward in either mode", avoid), Fix("manual", "", train)]
        if self.is_optimised:
            fixes = [Fix("manual", "an optimizer holds the layer's weights", train), Fix("manual", "", avoid)]
        return self.told_of_call(
            "a recurrent layer ran in eval mode, in which cuDNN keeps nothing for backward", None, fixes
        )

"""A tensor that was made under inference mode is used in training."""

from __future__ import annotations

from dataclasses import dataclass

from gradsan._engine.diagnosis import Kind
from gradsan._engine.vocabulary import Vocabulary, event
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.refusals import TensorRefusal
from gradsan._model.errors import Error

KIND = Kind("inference-tensor", "a tensor that was made under inference mode is used in training", rank=210)
_USES = {
    Error.INFERENCE_SAVED: ("backward would have to save it", "needed for backward"),
    Error.INFERENCE_WRITTEN: ("is changed in place outside it", "changed in place"),
    Error.INFERENCE_TRACKED: ("autograd is asked to track it", "tracked here"),
}


@dataclass(frozen=True, kw_only=True)
class InferenceTensor(TensorRefusal):
    kind = KIND

    error: Error
    switch: Place | None  # the user's own `inference_mode`, as a block or a decorator
    is_made_by_user: bool
    has_trained_source: bool  # whether it was computed from a tensor that requires a gradient

    def worded(self, words: Vocabulary) -> Finding:
        use, refused = _USES[self.error]
        return self.told_of_tensor(
            f"was made under inference mode, and {use}",
            refused,
            self._fixes(),
            made="made under inference mode",
            location=self.switch or self.culprit.made,
            events=[event("cut", self.switch, None, "inference mode is turned on here")],
        )

    def _fixes(self) -> list[Fix]:
        copy = self._copy()
        if self.switch is not None:
            why = "that records no graph either, and makes ordinary tensors"
            fixes = [Fix("manual", why, f"use `torch.no_grad()` instead of inference mode in {self.line(self.switch)}")]
            if self.has_trained_source:
                action = "if the tensors that it is computed from should learn through it, use neither"
                fixes.append(Fix("reconnect", "", action))
            return [*fixes, Fix("copy", "", copy)]
        if self.is_made_by_user:
            block = "`with torch.inference_mode(False), torch.no_grad():`"
            action = f"to make an ordinary tensor, put {self.line(self.culprit.made)} inside {block}"
            return [Fix("manual", "", action), Fix("copy", "", copy)]
        return [Fix("copy", "a copy that is made outside inference mode is an ordinary tensor", copy)]

    def _copy(self) -> str:
        code = self.culprit.code
        if self.error is Error.INFERENCE_SAVED:
            return f"to use a copy, {self.applied('clone()')}"
        if code is None:
            return "replace it by a `.clone()` that is made outside inference mode"
        return f"to replace it by a copy, put `{code} = {code}.clone()` before {self.line(self.raised)}"

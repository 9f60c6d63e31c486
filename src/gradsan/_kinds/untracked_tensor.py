"""A gradient is asked of something that autograd does not track."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Kind
from gradsan._engine.vocabulary import Vocabulary, agree, event, named
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.refusals import ONCE_UNEXPLAINED, Refusal, TensorRefusal
from gradsan._words import quoted

KIND = Kind("untracked-tensor", "a gradient is asked of a tensor that requires none, or of a plain number", rank=230)
_CONTAINERS = ("tuple", "list", "dict")


@dataclass(frozen=True, kw_only=True)
class InputUntracked(TensorRefusal):
    """It is among the `inputs` of `grad` or `backward`."""

    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    first_use: Place | None

    @property
    def is_traced(self) -> bool:
        return self.first_use is not None

    def worded(self, words: Vocabulary) -> Finding:
        code = self.culprit.code
        call = "`requires_grad_()` on it" if code is None else f"`{code}.requires_grad_()`"
        when = f"before {self.line(self.first_use)}" if self.first_use else "before the output is computed from it"
        action = f"to have its uses recorded, call {call} {when}"
        if not self.culprit.dtype.startswith(("float", "bfloat", "complex")):
            action = "differentiate for the first floating-point tensor that is computed from it, such as its embedding"
        return self.told_of_tensor(
            "does not require a gradient, and is differentiated for",
            "its gradient is asked for",
            [Fix("make-leaf", "", action)],
            events=[event("used", self.first_use, None, "first used here")],
        )


@dataclass(frozen=True, kw_only=True)
class FrozenInputs(Refusal):
    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    names: Sequence[str]

    def worded(self, words: Vocabulary) -> Finding:
        subject = quoted(self.names) or "a parameter"
        verb, them = agree(self.names, "is", "are"), agree(self.names, "it", "them")
        return self.told(
            f"{subject} {verb} frozen, and {verb} differentiated for",
            "the gradients are asked for",
            [
                Fix("manual", "", "to leave frozen ones out, pass `[p for p in ... if p.requires_grad]`"),
                Fix("make-leaf", "", f"to get a gradient for {them}, call `requires_grad_()` before the forward pass"),
            ],
            names=self.names,
        )


@dataclass(frozen=True, kw_only=True)
class GradientWatched(TensorRefusal):
    """By a hook, or by `retain_grad`."""

    kind = KIND

    method: str
    is_frozen: bool
    gradients_were_off: bool
    switch: Place | None  # where they were turned off

    def worded(self, words: Vocabulary) -> Finding:
        code = self.culprit.code or "tensor"
        guard = f"call `{self.method}` only `if {code}.requires_grad:`"
        if self.gradients_were_off:
            why = "gradients are off here, so no backward will reach it"
            fixes = [
                Fix("manual", why, f"to pass over such calls, {guard}"),
                Fix("reconnect", "", "if its gradient is needed, compute it inside `with torch.enable_grad():`"),
            ]
        elif self.is_frozen:
            fixes = [Fix("manual", "it is a frozen parameter", f"to pass over those, {guard}")]
        else:
            fixes = [
                Fix("make-leaf", "", f"to get its gradient, call `{code}.requires_grad_()` before this line"),
                Fix("manual", "", f"if none is needed here, {guard}"),
            ]
        return self.told_of_tensor(
            f"does not require a gradient, so `{self.method}` has none to work with",
            "its gradient is asked for",
            fixes,
            events=[event("cut", self.switch, None, "gradients are turned off here")],
        )


@dataclass(frozen=True, kw_only=True)
class NotFloating(TensorRefusal):
    kind = KIND

    is_discrete_result: bool  # of a tensor that requires a gradient

    @property
    def is_traced(self) -> bool:
        return self.culprit.name is None or self.culprit.maker is not None

    def worded(self, words: Vocabulary) -> Finding:
        culprit = self.culprit
        if self.is_discrete_result:
            why = f"`{culprit.maker}` passes no gradient back, so with `.float()` nothing before it would learn"
            fixes = [Fix("reconnect", why, f"use the values that `{culprit.maker}` is given, or a softmax of them")]
        else:
            how = self.applied("float()") if culprit.code else "give it a floating-point type, such as `torch.float32`"
            fixes = [
                Fix("manual", "", f"if it is data or a starting value, {how}"),
                Fix("manual", "", "if it holds indices or counts, it needs no gradient: in a module, make it a buffer"),
            ]
        has_type = f"is of type {culprit.dtype}" if culprit.dtype else "holds whole numbers or truth values"
        return self.told_of_tensor(
            f"{has_type}, and only floating-point tensors can require a gradient", "asked to require one", fixes
        )


@dataclass(frozen=True, kw_only=True)
class NotATensor(Refusal):
    kind = KIND

    name: str | None
    class_name: str
    converted: Place | None  # where a tensor's value was taken out for it
    converter: str | None
    constant: Place | None  # where it is set to a number

    @property
    def is_traced(self) -> bool:
        return self.class_name != "float" or self.converted is not None

    def worded(self, words: Vocabulary) -> Finding:
        what = "None" if self.class_name == "NoneType" else f"of class `{self.class_name}`"
        return self.told(
            f"{named(self.name, 'the loss')} is {what}, and only a tensor has `backward`",
            "called here",
            [self._fix()],
            names=[self.name],
            location=self.converted,
            events=[
                event("cut", self.converted, None, f"`{self.converter}` leaves the graph behind"),
                event("built", self.constant, None, "set to a number here"),
            ],
        )

    def _fix(self) -> Fix:
        if self.converted is not None:
            action = f"keep the loss a tensor in {self.line(self.converted)}, and convert it only to log it"
            return Fix("reconnect", "a tensor that is made from the number would have no graph", action)
        if self.class_name in _CONTAINERS:
            return Fix("manual", "", "call `backward` on the item that is the loss, or on the sum of several")
        if self.constant is not None:
            action = "see why no tensor was added to it, and skip backward where there is rightly none"
            return Fix("manual", "", action)
        return Fix("reconnect", "", "compute the loss as a tensor, with torch's operations from the model's output on")

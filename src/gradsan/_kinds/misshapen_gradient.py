"""A loss or a gradient has a shape or a type that backward cannot take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Kind
from gradsan._engine.vocabulary import Vocabulary, event, named
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.refusals import ONCE_UNEXPLAINED, Culprit, Refusal, TensorRefusal

KIND = Kind("misshapen-gradient", "a loss or a gradient has a shape or a type that backward cannot take", rank=240)


@dataclass(frozen=True, kw_only=True)
class NotScalar(TensorRefusal):
    kind = KIND

    fills_grad: bool  # backward, and not grad

    @property
    def is_traced(self) -> bool:
        return True

    def worded(self, words: Vocabulary) -> Finding:
        shape = list(self.culprit.shape or ())
        if 0 in shape:
            fixes = [Fix("manual", "the mean of nothing is NaN", "see why it is empty, and skip such a batch")]
        elif self.fills_grad:
            fixes = [
                Fix("manual", "", f"to train on the average, {self.applied('mean()')}"),
                Fix("manual", "", "to weigh its elements yourself, pass a tensor of that shape as `gradient`"),
            ]
        else:
            why = "where each element depends on its own sample alone, that gives each sample's derivative"
            fixes = [
                Fix("manual", why, f"to differentiate the sum, {self.applied('sum()')}"),
                Fix("manual", "", "for the derivative of each element by each input, use `torch.func.jacrev`"),
            ]
        return self.told(
            f"{named(self.culprit.name, 'the loss')} has shape {shape}, and backward must start from a single number",
            "differentiated here",
            fixes,
            names=[self.culprit.name],
            events=self.culprit.events("made here"),
        )


@dataclass(frozen=True, kw_only=True)
class NotReal(TensorRefusal):
    kind = KIND

    def worded(self, words: Vocabulary) -> Finding:
        return self.told_of_tensor(
            "is complex, and only a real number can be minimised",
            "differentiated here",
            [
                Fix("manual", "", f"to minimise its size, {self.applied('abs()')}"),
                Fix("manual", "", "if its imaginary part is only rounding, use its `.real`"),
            ],
        )


@dataclass(frozen=True, kw_only=True)
class SeedMismatch(TensorRefusal):
    """The gradient that backward is to start from."""

    kind = KIND

    seed: Culprit

    @property
    def is_traced(self) -> bool:
        return True

    def worded(self, words: Vocabulary) -> Finding:
        output, seed = self.culprit, self.seed
        shape = list(output.shape or ())
        action = f"give it shape {shape}; to weigh all elements alike, pass `torch.ones_like({output.code or '...'})`"
        if not shape:
            action = "pass no gradient: backward needs none for a single number"
        return self.told(
            f"{named(seed.name, 'the gradient that is passed in')} has shape {list(seed.shape or ())}, "
            f"and {named(output.name, 'the output')} has shape {shape}",
            "differentiated here",
            [Fix("manual", "it holds one weight for each element of the output, and not of the input", action)],
            names=[output.name, seed.name],
        )


@dataclass(frozen=True, kw_only=True)
class GradAssigned(Refusal):
    kind = KIND

    owner: Culprit
    value: Culprit
    has_other_shape: bool
    class_name: str  # of the value, if that is no tensor

    def worded(self, words: Vocabulary) -> Finding:
        owner = self.owner.code or "tensor"
        if self.class_name:
            differs = "is not a tensor"
            action = f"convert it with `torch.as_tensor(...).to({owner})`"
        elif self.has_other_shape:
            differs = "has another shape"
            action = f"assign the gradient that belongs to it; a flat one needs `.view_as({owner})`"
        else:
            differs = "has another type or device"
            action = f"convert it with `.to({owner})`"
        notes = [
            f"{called} has shape {list(tensor.shape)} and type {tensor.dtype}, and is on {tensor.device}"
            for called, tensor in ((self.owner.subject, self.owner), ("the value", self.value))
            if tensor.shape is not None
        ]
        return self.told(
            f"the value that is assigned to `.grad` of {self.owner.subject} {differs}",
            "assigned here",
            [Fix("manual", "", action)],
            names=[self.owner.name],
            notes=notes,
        )


@dataclass(frozen=True, kw_only=True)
class MixedTypes(TensorRefusal):
    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    other_dtype: str
    used: Place | None  # the operation that is given both, if it is its derivative that raises

    @property
    def is_traced(self) -> bool:
        return self.culprit.name is not None

    def worded(self, words: Vocabulary) -> Finding:
        culprit = self.culprit
        conversion = f"to(torch.{self.other_dtype})"
        action = self.applied(conversion)
        if self.used is not None:
            action = f"apply `.{conversion}` to {named(culprit.name, 'it')} before {self.line(self.used)} uses it"
        return self.told_of_tensor(
            f"is of type {culprit.dtype}, and is used with a tensor of type {self.other_dtype}",
            "refused here",
            [Fix("manual", "", f"to give both one type, {action}")],
            location=self.used,
            events=[event("used", self.used, None, "accepted here, but not by its derivative")],
        )


@dataclass(frozen=True, kw_only=True)
class ReshapedLeaf(Refusal):
    """Its `.data` has been replaced while a graph still knew it by its old shape."""

    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    name: str | None
    former_shape: Sequence[int]
    shape: Sequence[int]
    replaced: Place | None

    @property
    def is_traced(self) -> bool:
        return self.replaced is not None

    def worded(self, words: Vocabulary) -> Finding:
        shapes = f"from {list(self.former_shape)} to {list(self.shape)}"
        action = "assign a new `nn.Parameter` instead of setting `.data`, and then make the optimizer again"
        return self.told(
            f"{named(self.name, 'a trained tensor')} has changed its shape {shapes}, and autograd expects the old one",
            "raised",
            [Fix("make-leaf", "a new tensor has no old shape, and no optimizer's state of that shape", action)],
            names=[self.name],
            location=self.replaced,
            events=[event("overwritten", self.replaced, None, "given other data")],
            notes=["autograd remembers a leaf's shape for as long as any graph that uses it is alive"],
        )

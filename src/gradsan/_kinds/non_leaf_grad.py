"""`.grad` is read where there is none, or an optimizer is given a tensor that never receives one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, event, line_of, named
from gradsan._findings import Event, Finding, Fix, Place
from gradsan._words import quoted

KIND = Kind(
    "non-leaf-grad",
    ".grad is read where there is none, or an optimizer is given a tensor that never receives one",
    rank=80,
    follows_from=("cut-graph",),
    shows_late=True,
)


def as_leaf(line: str | None) -> str:
    """How to make a leaf of the tensor with which this line ends."""
    if line is None:
        return "call `.detach().requires_grad_()` on the finished value"
    return f"end {line} with `.detach().requires_grad_()`"


@dataclass(frozen=True, kw_only=True)
class _NonLeaf(Facts):
    kind = KIND

    name: str | None
    location: Place | None
    built: Place | None
    needed: Place | None
    iteration: int | None = None
    ends_line: bool = True  # whether the tensor is known to be the last thing that its line computes
    is_temporary: bool = False  # whether it is computed on the spot, so that nothing else uses it

    @property
    def subject(self) -> str:
        return named(self.name)

    def story(self, message: str, needed: Event | None, fixes: list[Fix]) -> Finding:
        return self.finding(
            message,
            [self.name],
            self.location or self.needed,
            events=[event("built", self.built, None, "computed here, so not a leaf"), needed],
            notes=["backward fills `.grad` only on leaves: tensors that were made directly, not computed from others"],
            fixes=fixes,
        )

    def make_leaf(self) -> Fix:
        line = line_of(self.location, self.location) if self.ends_line else None
        why = "any operation after `requires_grad=True`, even `.to()`, gives a new tensor that is no leaf"
        return Fix("make-leaf", why, f"to train {self.subject} itself, {as_leaf(line)}")


@dataclass(frozen=True, kw_only=True)
class GradRead(_NonLeaf):
    meant_as_leaf: bool  # whether nothing else can reach the leaf that it was made from

    def worded(self, words: Vocabulary) -> Finding:
        why = "it is an intermediate result, whose gradient backward computes and then drops"
        action = f"to keep its gradient, call `{self.name or 'tensor'}.retain_grad()` before backward"
        fix = self.make_leaf() if self.meant_as_leaf else Fix("retain-grad", why, action)
        if self.is_temporary:
            why = "this expression makes a new tensor, which no backward has seen"
            action = "to see the gradient, read `.grad` of the original first, and index or convert that"
            fix = Fix("manual", why, action)
        return self.story(
            f"`.grad` is read from {self.subject}, which is not a leaf, so it is None",
            words.dated("needed", self.needed, self.iteration, "read"),
            [fix],
        )


@dataclass(frozen=True, kw_only=True)
class GivenToOptimizer(_NonLeaf):
    def worded(self, words: Vocabulary) -> Finding:
        subject = self.subject
        other = (
            f"if {subject} must stay a function of the original, "
            f"give the optimizer the original, and compute {subject} in the loop"
        )
        fixes = [self.make_leaf(), Fix("recompute", "", other)]
        if self.is_temporary:
            why = "a tensor that is made only for the optimizer is in no forward pass, and would get no gradient"
            fixes = [Fix("make-leaf", why, "to train, give the optimizer the very leaf that the forward pass uses")]
        return self.story(
            f"the optimizer is given {subject}, which is computed from another tensor and is not a leaf",
            event("needed", self.needed, None, "given to the optimizer"),
            fixes,
        )


@dataclass(frozen=True, kw_only=True)
class LostParameter(_NonLeaf):
    """A parameter was cast as it was assigned, so gradients pile up on a tensor that nothing can reach."""

    def worded(self, words: Vocabulary) -> Finding:
        line = line_of(self.location, self.location)
        why = "a module registers only a Parameter itself, so no optimizer was given this one"
        action = f"to train it, finish the tensor first and wrap it last: `nn.Parameter(...)` outermost in {line}"
        return self.story(
            f"{self.subject} is computed from a Parameter and is not one itself, so it never trains",
            event("needed", self.needed, self.iteration, "its gradient goes to the lost original"),
            [Fix("make-leaf", why, action)],
        )


@dataclass(frozen=True, kw_only=True)
class ReadAfterClearing(Facts):
    kind = KIND

    expression: str | None  # as the line spells the tensor
    names: Sequence[str]
    read: Place | None
    cleared: Place | None
    iterations: int

    def worded(self, words: Vocabulary) -> Finding:
        why = f"this line found None in each of {self.iterations} iterations, though backward had filled `.grad`"
        return self.finding(
            f"`.grad` of {quoted(self.names, 2) or 'a parameter'} is read only after the clearing, so it is None",
            [self.expression, *self.names],
            self.read,
            label="always None",
            events=[event("cleared", self.cleared, None, "cleared here")],
            fixes=[Fix("reorder", why, "to see the gradient, read it between backward and the clearing")],
        )

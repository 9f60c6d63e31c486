"""The program has used a `.grad` that is None, and Python has raised. Why it is None decides the kind."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Facts
from gradsan._engine.vocabulary import Vocabulary, event, line_of, named
from gradsan._findings import Event, Finding, Fix, Place
from gradsan._kinds import cut_graph, non_leaf_grad, rebound_leaf


@dataclass(frozen=True, kw_only=True)
class _NoneGrad(Facts):
    kind = non_leaf_grad.KIND

    name: str | None
    expression: str | None  # as the line that reads `.grad` spells the tensor
    read: Place | None
    only_clears: bool  # whether that line wants no values, and only sets them to zero
    in_loop: bool  # whether it reads from each of several tensors

    @property
    def subject(self) -> str:
        return named(self.name)

    def skip(self, goal: str) -> Fix:
        test = f"`if {self.expression or 'tensor'}.grad is not None:`"
        return Fix("manual", "a tensor without a gradient has None, not zeros", f"{goal}, put that use under {test}")

    def told(
        self, cause: str, location: Place | None, label: str, fixes: list[Fix], events: Sequence[Event | None] = ()
    ) -> Finding:
        if self.only_clears:
            fixes = [self.skip("to clear the gradient only where there is one")]
        return self.finding(
            f"`.grad` of {self.subject} is None: {cause}",
            [self.name, self.expression],
            location or self.read,
            label=label if location else "None",
            events=[*events, event("read", self.read, None, "None") if location else None],
            fixes=fixes,
        )


@dataclass(frozen=True, kw_only=True)
class ReadBeforeBackward(_NoneGrad):
    is_leaf: bool

    def worded(self, words: Vocabulary) -> Finding:
        action = "to have a gradient, call `backward()` on the loss before this line"
        if not self.is_leaf:
            action += f", and `retain_grad()` on {self.subject} before that"
        fix = Fix("reorder", "`.grad` is None until a backward pass fills it", action)
        return self.told("no backward has run since it was made", None, "", [fix])


@dataclass(frozen=True, kw_only=True)
class ClearedToNone(_NoneGrad):
    cleared: Place | None

    def worded(self, words: Vocabulary) -> Finding:
        why = "backward had filled `.grad`, and the clearing sets it to None"
        fix = Fix("reorder", why, "to use the gradient, do so between backward and the clearing")
        return self.told("it has been cleared", None, "", [fix], [event("cleared", self.cleared, None, "cleared here")])


@dataclass(frozen=True, kw_only=True)
class OnlyReturned(_NoneGrad):
    taken: Place | None

    def worded(self, words: Vocabulary) -> Finding:
        action = "to use the gradient, take it from the tuple that `autograd.grad` returns"
        fix = Fix("manual", "only `backward()` writes into `.grad`", action)
        return self.told("`autograd.grad` does not fill it", self.taken, "returns the gradient", [fix])


@dataclass(frozen=True, kw_only=True)
class NotRequired(_NoneGrad):
    is_parameter: bool
    made: Place | None
    frozen: Place | None

    def worded(self, words: Vocabulary) -> Finding:
        action = f"to get its gradient, call `requires_grad_()` on {self.subject} before the forward pass"
        fixes = [Fix("make-leaf", "backward fills `.grad` only where `requires_grad` is True", action)]
        if self.is_parameter and self.in_loop:
            fixes.insert(0, self.skip("to pass over frozen parameters"))
        label = "frozen here" if self.frozen else "made without `requires_grad`"
        return self.told("it requires no gradient", self.frozen or self.made, label, fixes)


@dataclass(frozen=True, kw_only=True)
class RequiredTooLate(_NoneGrad):
    kind = cut_graph.KIND

    switched_on: Place | None
    used: Place | None

    def worded(self, words: Vocabulary) -> Finding:
        line = line_of(self.used, self.switched_on)
        why = "an operation records only the tensors that require a gradient as it runs"
        fix = Fix("reorder", why, f"to get its gradient, turn `requires_grad` on before {line} runs")
        cause = "it was made to require a gradient only after it was used"
        return self.told(cause, self.switched_on, "too late", [fix], [event("used", self.used, None, "used here")])


@dataclass(frozen=True, kw_only=True)
class ReadFromCopy(_NoneGrad):
    original: str | None
    made: Place | None
    is_state_dict: bool

    def worded(self, words: Vocabulary) -> Finding:
        action = f"to see the gradient, read `.grad` of {named(self.original, 'the original')} itself"
        if self.is_state_dict:
            action = "to see the gradients, use `named_parameters()` in place of `state_dict()`"
        fix = Fix("manual", "a detached tensor has the values of the original, and not its `.grad`", action)
        return self.told("it is a detached copy", self.made, "detached here", [fix])


@dataclass(frozen=True, kw_only=True)
class ReplacedByUpdate(_NoneGrad):
    kind = rebound_leaf.KIND

    rebound: Place | None

    def worded(self, words: Vocabulary) -> Finding:
        code = f"`{self.name or 'tensor'}.copy_(...)`"
        action = f"to keep the same leaf, update it in place, with {code} under `torch.no_grad()`"
        return self.finding(
            f"{self.subject} is replaced by the result of its own update, whose `.grad` is None",
            [self.name],
            self.rebound or self.read,
            label="rebound to a tensor that requires no gradient",
            events=[event("read", self.read, None, "None")],
            fixes=[Fix("update-in-place", "an assignment gives the name to a new tensor", action)],
        )


@dataclass(frozen=True, kw_only=True)
class NotInTheLoss(_NoneGrad):
    kind = cut_graph.KIND

    needed: Place | None

    def worded(self, words: Vocabulary) -> Finding:
        action = f"to get its gradient, compute the loss from {self.subject} itself"
        fixes = [Fix("reconnect", "backward fills `.grad` only on the leaves that the loss's graph leads to", action)]
        if self.in_loop:
            fixes.insert(0, self.skip("to pass over what the loss does not use"))
        needed = event("needed", self.needed, None, "never reaches it")
        return self.told("the loss's graph does not lead to it", None, "", fixes, [needed])

"""A custom Function, or a backward hook, does not keep to what autograd asks of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Kind
from gradsan._engine.vocabulary import Vocabulary, event, named
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.refusals import ONCE_UNEXPLAINED, Refusal
from gradsan._model.errors import Error
from gradsan._words import counted, quoted

KIND = Kind("malformed-function", "a custom Function or a hook does not keep to what autograd asks of it", rank=250)


@dataclass(frozen=True, kw_only=True)
class FunctionFault(Refusal):
    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    function: str | None
    at: Place | None  # the line of the Function's that must change
    applied: Place | None = None

    @property
    def backward(self) -> str:
        return f"`{self.function}.backward`" if self.function else "the `backward` of a custom Function"

    def told_of_function(self, message: str, label: str, fixes: Sequence[Fix]) -> Finding:
        events = [event("defined", self.at, None, label), event("built", self.applied, None, "applied here")]
        location = self.at or self.applied
        return self.told(message, "raised", fixes, names=[self.function], location=location, events=events)


@dataclass(frozen=True, kw_only=True)
class GradientCount(FunctionFault):
    given: int
    expected: int
    arguments: Sequence[str]  # of `forward`, if it names as many as are expected

    def worded(self, words: Vocabulary) -> Finding:
        each = f"for {quoted(self.arguments, most=8)}" if self.arguments else "for each argument of `apply`"
        action = f"return {counted(self.expected, 'value')}: the gradient {each}, or None where there is none"
        return self.told_of_function(
            f"{self.backward} returns {counted(self.given, 'gradient')}, "
            f"and `apply` was given {counted(self.expected, 'argument')}",
            "returned here",
            [Fix("manual", "an argument that is no tensor counts too", action)],
        )


@dataclass(frozen=True, kw_only=True)
class WrongGradient(FunctionFault):
    error: Error
    position: int | None  # among the arguments of `forward`, from 0
    argument: str | None
    given: str
    expected: str

    def worded(self, words: Vocabulary) -> Finding:
        argument = "an argument" if self.position is None else f"argument {self.position + 1}"
        argument = named(self.argument, argument)
        if self.error is Error.GRADIENT_OF_CONSTANT:
            returns = f"a gradient for {argument}, which is not a tensor"
            action = f"return None for {argument}, and see that the gradients are in the order of the arguments"
        elif self.error is Error.GRADIENT_NOT_TENSOR:
            returns = f"a value of class `{self.given}`, and a gradient must be a tensor or None"
            action = "return a tensor of the argument's shape, type and device; `torch.as_tensor` converts an array"
        elif self.given.startswith("["):
            returns = f"a gradient of shape {self.given} for {argument}, which has shape {self.expected}"
            action = f"give it shape {self.expected}, and see that the gradients are in the order of the arguments"
        else:
            returns = f"a gradient for {argument} that has {self.given} where {self.expected} is expected"
            action = "convert it to the argument's type and device"
        return self.told_of_function(f"{self.backward} returns {returns}", "returned here", [Fix("manual", "", action)])


@dataclass(frozen=True, kw_only=True)
class BackwardArguments(FunctionFault):
    outputs: int

    def worded(self, words: Vocabulary) -> Finding:
        action = f"after `ctx`, let it take {counted(self.outputs, 'gradient')}: one for each result, used or not"
        return self.told_of_function(
            f"{self.backward} does not take a gradient for each of the results of `forward`",
            "defined here",
            [Fix("manual", "", action)],
        )


_MISSING = {
    Error.NO_BACKWARD: (
        "has no `backward`, and a gradient must pass through it",
        "give it a static method `backward(ctx, grad)` that returns a gradient for each argument of `forward`",
    ),
    Error.NO_JVP: (
        "has no `jvp`, and is differentiated in forward mode",
        "give it a static method `jvp(ctx, *tangents)` that returns the tangent of each result",
    ),
    Error.NO_SETUP_CONTEXT: (
        "has no `setup_context`, and is called inside a transform of `torch.func`",
        "take `ctx` out of `forward`, and save what is needed in a static method `setup_context(ctx, inputs, output)`",
    ),
    Error.LEGACY_FUNCTION: (
        "is called as an object, which torch no longer allows",
        "call `apply` on the class, with `forward` and `backward` as static methods that take `ctx` for `self`",
    ),
    Error.SAVED_NOT_TENSOR: (
        "gives `save_for_backward` something that is not a tensor",
        "keep what is no tensor as an attribute, such as `ctx.factor = factor`, and pass a list as `*tensors`",
    ),
}


@dataclass(frozen=True, kw_only=True)
class MissingPart(FunctionFault):
    error: Error

    def worded(self, words: Vocabulary) -> Finding:
        predicate, action = _MISSING[self.error]
        subject = named(self.function, "a custom Function")
        return self.told_of_function(f"{subject} {predicate}", "defined here", [Fix("manual", "", action)])


@dataclass(frozen=True, kw_only=True)
class HookResult(Refusal):
    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    hook: str | None
    registered: Place | None
    changed: str  # "size" or "type", if it has returned a tensor
    class_name: str  # of what it has returned, if that is no tensor
    counts: tuple[int, int] | None  # of the gradients that it has returned, and that it was given

    def worded(self, words: Vocabulary) -> Finding:
        if self.changed:
            returns = f"a gradient of another {'shape' if self.changed == 'size' else 'type'} than it was given"
        elif self.class_name:
            returns = f"a value of class `{self.class_name}`"
        elif self.counts:
            returns = f"{counted(self.counts[0], 'gradient')}, and was given {self.counts[1]}"
        else:
            returns = "a value, and a hook that runs after accumulation must return None"
        fixes = [Fix("manual", "what a hook returns replaces the gradient", "if it only looks, let it return None")]
        if self.changed or self.class_name or self.counts:
            action = "if it is meant to change gradients, return as many as it is given, each in its shape and type"
            fixes.append(Fix("manual", "", action))
        return self.told(
            f"{'the hook ' + named(self.hook) if self.hook else 'a backward hook'} returns {returns}",
            "raised",
            fixes,
            names=[self.hook],
            location=self.registered,
            events=[event("defined", self.registered, None, "no other hook in your code fits the message")],
        )

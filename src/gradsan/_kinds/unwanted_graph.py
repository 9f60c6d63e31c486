"""A tensor that has a graph, or requires a gradient, is taken where no graph can follow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Kind
from gradsan._engine.vocabulary import Vocabulary, named
from gradsan._findings import Finding, Fix
from gradsan._kinds.refusals import TensorRefusal
from gradsan._words import quoted

KIND = Kind("unwanted-graph", "a tensor with a graph is converted, copied or sent where no graph can follow", rank=220)
_GIVEN_GRAPH = "computed with a graph"


@dataclass(frozen=True, kw_only=True)
class GivenToNumpy(TensorRefusal):
    kind = KIND

    container: str | None  # the list or dict that NumPy is given, if it is one of the items

    def worded(self, words: Vocabulary) -> Finding:
        culprit = self.culprit
        method = "detach()" if culprit.device in ("cpu", "") else "detach().cpu()"
        action = f"to hand over its values alone, {self.applied(method)}"
        predicate = "requires a gradient, and NumPy can take only values"
        if self.container is not None:
            predicate = "holds tensors that require a gradient, and NumPy can take only values"
            method = "item()" if culprit.shape == () else method
            action = f"to hand over values alone, apply `.{method}` to each tensor as it is put into `{self.container}`"
        other = "if the result is part of a loss, compute it with torch: no gradient flows back through NumPy"
        return self.told_of_tensor(
            predicate, "converted here", [Fix("detach", "", action), Fix("reconnect", "", other)]
        )


@dataclass(frozen=True, kw_only=True)
class DeepCopied(TensorRefusal):
    kind = KIND

    owner: str | None  # what is copied, if that is not the tensor itself
    holders: Sequence[str]  # each tensor with a graph that the owner holds, or the list that it is in
    are_all_tensors: bool  # whether none of those is a list

    def worded(self, words: Vocabulary) -> Finding:
        culprit = self.culprit
        if culprit.code is not None and self.owner is None:
            fix = Fix("detach", "", f"to copy its values, use `{culprit.code}.detach().clone()` instead")
            return self.told_of_tensor("has a graph, which cannot be copied", "copied here", [fix], made=_GIVEN_GRAPH)
        notes = []
        if len(self.holders) > 1:
            notes.append(f"each of {quoted(self.holders)} holds a graph, and would raise in turn")
        other = "if only the weights are needed, as for the best model so far, copy the model's `state_dict()`"
        return self.told_of_tensor(
            f"holds a graph, so {named(self.owner, 'what holds it')} cannot be copied",
            "copied here",
            [Fix("detach", "", self._detaching()), Fix("copy", "", other)],
            made=_GIVEN_GRAPH,
            location=culprit.stored or culprit.made,
            notes=notes,
        )

    def _detaching(self) -> str:
        when = "before the copy, once no loss is still to be computed from"
        if len(self.holders) == 1 and self.are_all_tensors:
            (holder,) = self.holders
            return f"put `{holder} = {holder}.detach()` {when} it"
        if not self.holders:
            return f"replace it by its `.detach()` {when} it"
        return f"replace each tensor in {quoted(self.holders)} by its `.detach()` {when} them"


@dataclass(frozen=True, kw_only=True)
class Serialized(TensorRefusal):
    kind = KIND

    def worded(self, words: Vocabulary) -> Finding:
        return self.told_of_tensor(
            "has a graph, which cannot be sent to another process",
            "sent here",
            [Fix("detach", "no gradient can come back from there", f"to send its values, {self.applied('detach()')}")],
            made=_GIVEN_GRAPH,
        )


@dataclass(frozen=True, kw_only=True)
class FlagChanged(TensorRefusal):
    kind = KIND

    to: bool

    def worded(self, words: Vocabulary) -> Finding:
        code = self.culprit.code
        if self.to:
            fixes = [
                Fix("remove", "it requires a gradient already", "remove this line"),
                Fix("retain-grad", "", "to read its `.grad` after backward, call `retain_grad()` on it"),
                Fix("make-leaf", "", "to optimise it as a new tensor, use its `.detach().requires_grad_()`"),
            ]
        else:
            detached = "its `.detach()`" if code is None else f"`{code}.detach()`"
            fixes = [
                Fix("detach", "", f"to stop gradients here, use {detached} from this line on, and set no flag"),
                Fix("manual", "", "to freeze the weights that it is computed from, set the flag on those"),
            ]
        return self.told_of_tensor(
            "is a computed result, and `requires_grad` can be set only on a leaf", "set here", fixes, made=_GIVEN_GRAPH
        )


@dataclass(frozen=True, kw_only=True)
class ConstantArgument(TensorRefusal):
    kind = KIND

    function: str
    argument: str
    is_optimised: bool  # whether an optimizer holds it

    def worded(self, words: Vocabulary) -> Finding:
        constant = f"to treat it as a constant, {self.applied('detach()')}"
        by_hand = "to train it, write the formula out with elementary operations"
        if self.argument == "weight":
            by_hand = 'to train it, pass `reduction="none"` and no `weight`, and multiply by the weights yourself'
        fixes = [Fix("detach", "", constant), Fix("manual", "", by_hand)]
        if self.is_optimised:
            fixes = [Fix("manual", "an optimizer holds it", by_hand), fixes[0]]
        return self.told_of_tensor(
            f"requires a gradient, and `{self.function}` has no derivative for its argument `{self.argument}`",
            f"given as `{self.argument}`",
            fixes,
        )

"""One real call of a custom Function, kept so that it can be run again with other values."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradsan._kinds.recompute_mismatch import Change, Generator
from gradsan._model.sites import Site
from gradsan._torch import functions, private
from gradsan._verify.habits import Habits
from gradsan._verify.state import Snapshot
from gradsan._watch import tensors


class NotReplayable(Exception):
    """The program's code has raised when it was run again."""


@dataclass(eq=False)
class Operand:
    """A tensor that the forward reads. One without `positions` is no argument."""

    name: str
    value: Tensor
    positions: list[int]
    needs_gradient: bool
    # The program's own tensor, where the forward can reach it by another way than as an argument.
    original: Tensor | None


Around = Callable[[], contextlib.AbstractContextManager[Any]]
Values = Mapping[Operand, Tensor]
Gradients = dict[Operand, Tensor | None]


@dataclass(eq=False)
class Call:
    function: Any
    site: Site
    args: list[Any]  # with None in place of each operand
    kwargs: dict[str, Any]
    operands: list[Operand]
    state: Snapshot
    autocast: dict[str, torch.dtype]  # by type of device
    habits: Habits = field(default_factory=Habits)
    outputs: dict[int, Tensor] = field(default_factory=dict)  # those that can be differentiated, by position
    forward_draws: list[Generator] = field(default_factory=list)
    # These are known after its backward.
    iteration: int = 0
    incoming: list[Tensor | None] = field(default_factory=list)
    gradients: Gradients = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)  # from its forward to its backward
    backward_draws: list[Generator] = field(default_factory=list)

    @property
    def inputs(self) -> list[Operand]:
        return [operand for operand in self.operands if operand.needs_gradient]

    def gradients_of(self, backward: Callable[[], Any]) -> tuple[Any, Gradients]:
        """Run a backward. What it adds to an input's `.grad` counts as what it returns for that input does."""
        leaves = {one: one.original for one in self.inputs if one.original is not None and one.original.is_leaf}
        before = {operand: copy_of(leaf.grad) for operand, leaf in leaves.items()}
        result = backward()
        returned = result if isinstance(result, tuple) else (result,)
        gradients: Gradients = {}
        for operand in self.inputs:
            parts = [copy_of(returned[position]) for position in operand.positions if position < len(returned)]
            if operand in leaves:
                parts.append(_added(before[operand], copy_of(leaves[operand].grad)))
            shaped = [_fitted(part, operand.value) for part in parts if part is not None]
            gradients[operand] = sum(shaped[1:], shaped[0]) if shaped else None
        return result, gradients


class Replay:
    """Runs the call again, as it was or with all its numbers in a wider type."""

    def __init__(self, call: Call, dtype: torch.dtype | None = None) -> None:
        self.call = call
        self.dtype = dtype

    def value_of(self, operand: Operand) -> Tensor:
        value = operand.value
        is_narrower = self.dtype is not None and value.is_floating_point() and value.itemsize < self.dtype.itemsize
        return value.to(self.dtype) if is_narrower else value

    def outputs(self, values: Values, mode: Callable[[list[Tensor]], Any] | None = None) -> dict[int, Tensor]:
        """`mode` is given the arguments, and makes a context for the forward."""
        with self._as_it_was(values) as args:
            with mode(tensors.tensors_in(args)) if mode else contextlib.nullcontext():
                results = self._forward(args)
            outputs = {position: results[position].detach().clone() for position in self.call.outputs}
            if any(output.shape != self.call.outputs[position].shape for position, output in outputs.items()):
                raise ValueError("the shape of its result depends on the values")
            return outputs

    def gradients(
        self,
        values: Values,
        incoming: Sequence[Tensor | None] | None = None,
        around: Around = contextlib.nullcontext,
    ) -> Gradients:
        """Run the forward, and straight after it the backward, in the context that `around` makes."""
        with self._as_it_was(values) as args:
            results = self._forward(args)
            given = [copy_of(one) for one in (self.call.incoming if incoming is None else incoming)]
            for position in self.call.outputs:
                if (gradient := given[position]) is not None:
                    given[position] = gradient.to(results[position].dtype)
            node = results[next(iter(self.call.outputs))].grad_fn
            with torch.no_grad(), around():
                return self.call.gradients_of(lambda: node.apply(*given))[1]

    def _forward(self, args: list[Any]) -> tuple[Any, ...]:
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(torch.enable_grad())
            for device, dtype in self.call.autocast.items():
                # The cache of cast weights would hide a change to them.
                contexts.enter_context(torch.autocast(device, dtype, enabled=self.dtype is None, cache_enabled=False))
            result = functions.plain_apply(self.call.function, tuple(args), self.call.kwargs)
        return result if isinstance(result, tuple) else (result,)

    @contextlib.contextmanager
    def _as_it_was(self, values: Values) -> Iterator[list[Any]]:
        """Gives the arguments. Whatever the program's code then writes goes to copies."""
        args = list(self.call.args)
        try:
            with contextlib.ExitStack() as undo:
                undo.enter_context(warnings.catch_warnings(action="ignore"))
                undo.enter_context(self.call.state.restored())
                for operand in self.call.operands:
                    stand_in = _stand_in(
                        operand, values[operand] if operand in values else self.value_of(operand), undo
                    )
                    for position in operand.positions:
                        args[position] = stand_in
                yield args
        except Exception as error:
            raise NotReplayable(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}") from None


def _stand_in(operand: Operand, value: Tensor, undo: contextlib.ExitStack) -> Tensor:
    original = operand.original
    if original is None:
        with torch.enable_grad():  # The copy is no leaf, so that the forward may overwrite it.
            return value.detach().requires_grad_(operand.needs_gradient).clone()
    if original.is_leaf:
        undo.callback(setattr, original, "grad", original.grad)
        original.grad = None
    undo.callback(setattr, original, "data", original.data)
    original.data = value.clone()
    return original


def is_plain(tensor: Tensor) -> bool:
    """Whether it can be copied, and given other values."""
    return tensors.is_readable(tensor) and tensor.layout is torch.strided and not tensor.is_quantized


def copy_of(value: object) -> Tensor | None:
    if not isinstance(value, Tensor):
        return None
    with private.unobserved():
        return value.detach().clone() if value.layout is torch.strided else value.detach().to_dense()


def _added(before: Tensor | None, after: Tensor | None) -> Tensor | None:
    if before is None or after is None:
        return after
    return None if torch.equal(before, after) else after - before


def _fitted(gradient: Tensor, value: Tensor) -> Tensor:
    """As the engine fits a gradient to its input. One that cannot be fitted makes the engine raise."""
    if gradient.is_complex() and not value.is_complex():
        gradient = gradient.real
    with contextlib.suppress(RuntimeError):
        gradient = gradient.sum_to_size(value.shape)
    return gradient.to(value.device)

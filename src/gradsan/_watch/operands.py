"""Describe the tensors that a call was given when it raised. The program may go on, so nothing is changed."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradsan._model.errors import Error, error_in
from gradsan._model.operands import CustomFunction, Operand, Operands
from gradsan._ownership.code import is_ours, is_torch
from gradsan._torch import private, raising
from gradsan._watch import tensors
from gradsan._watch.heap_search import variables
from gradsan._watch.record import Record


class _Refusal(NamedTuple):
    error: int  # its id, since an exception has no weak reference
    text: str
    given: list[Operand]


class OperandReader:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._latest: _Refusal | None = None

    def note_refusal(self, error: BaseException, arguments: tuple[Any, ...]) -> None:
        """A watched call has raised. A temporary among its arguments will be gone before anyone asks about it."""
        text = text_of(error)
        if error_in(text) is not None:
            self._latest = _Refusal(id(error), text, list(map(self.describe, tensors.tensors_in(arguments))))

    def describe(self, tensor: Tensor) -> Operand:
        tape = self._record.tape
        base = private.base(tensor)
        has_graph = tensor.requires_grad and not tensors.is_leaf(tensor)
        return Operand(
            handle=tensors.Ref(tensor),
            shape=None if tensor.is_nested else tuple(tensor.shape),
            dtype=str(tensor.dtype).removeprefix("torch."),
            device=str(tensor.device),
            requires_grad=tensor.requires_grad,
            has_graph=has_graph,
            is_inference=tensor.is_inference(),
            maker=tape.op_of(tensor),
            leaf=tape.leaf(tensor) if tensor.requires_grad and not has_graph else None,
            base=None if base is None else self.describe(base),
        )

    def operands_of(self, error: BaseException) -> Operands:
        operands = Operands()
        text = text_of(error)
        if self._latest is not None and (self._latest.error, self._latest.text) == (id(error), text):
            operands.given = self._latest.given
        held: dict[str, Any] = {}  # of two variables with one name, the inner is kept
        for frame in _torchs_frames(error):
            own = variables(frame)
            held.update(own)
            operands.held = list(map(self.describe, filter(tensors.is_tensor, own.values())))
            for value in own.values():
                if issubclass(type(value), Optimizer):
                    operands.optimizer = self._record.optimizer_record(value)
            if frame.f_code.co_name == "forward" and issubclass(type(own.get("self")), Module):
                operands.layer = type(own["self"]).__name__
        operands.refused = self._if_tensor(held.get(raising.refused_variable(text)))
        operands.gradient = self._if_tensor(held.get(raising.GRADIENT_VARIABLE))
        return operands

    def _if_tensor(self, value: Any) -> Operand | None:
        return self.describe(value) if tensors.is_tensor(value) else None


def _torchs_frames(error: BaseException) -> list[FrameType]:
    """Those beneath the last frame that is not torch's or ours, the outermost first."""
    frames: list[FrameType] = []
    for frame, _ in walk_tb(error.__traceback__):
        if is_torch(frame.f_code.co_filename):
            frames.append(frame)
        elif not is_ours(frame.f_code):
            frames.clear()
    return frames


def text_of(error: BaseException) -> str:
    """`str(error)` could run the program's code."""
    return next((argument for argument in error.args if type(argument) is str), "")


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """The exception, and those during whose handling it was raised."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def first_of_torchs(error: BaseException) -> BaseException:
    """A library may wrap torch's error in one of its own. The original knows where it was raised."""
    known = [cause for cause in with_causes(error) if error_in(text_of(cause)) not in (None, Error.NONE_USED)]
    return known[-1] if known else error


def custom_function(node: private.RawNode) -> CustomFunction | None:
    function = private.function_of(node)
    if function is None:
        return None
    backward = inspect.getattr_static(function, "backward")
    return CustomFunction(
        name=function.__name__,
        forward=_own_code(inspect.getattr_static(function, "forward")),
        backward=_own_code(backward),
        takes_context=_own_code(inspect.getattr_static(function, "setup_context")) is None,
        is_once_differentiable=raising.is_once_differentiable(getattr(backward, "__func__", backward)),
    )


def _own_code(method: Any) -> CodeType | None:
    code: CodeType | None = getattr(inspect.unwrap(method), "__code__", None)
    return None if code is None or is_torch(code.co_filename) else code

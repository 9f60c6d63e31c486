"""What a call that raised was given, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CodeType

from gradsan._model.events import Handle, Leaf, Op, OptimizerRecord


@dataclass(eq=False)
class Operand:
    """A tensor, which may have died since."""

    handle: Handle
    shape: tuple[int, ...] | None  # None for a nested tensor
    dtype: str
    device: str
    requires_grad: bool
    has_graph: bool
    is_inference: bool
    maker: Op | None  # the watched operation that last gave it its contents
    leaf: Leaf | None
    base: Operand | None  # of a view


@dataclass
class Operands:
    """`given` is known if the call was watched closely. The rest is what torch's own code held as it raised."""

    given: list[Operand] = field(default_factory=list)
    refused: Operand | None = None
    gradient: Operand | None = None  # that was offered for the refused tensor
    held: list[Operand] = field(default_factory=list)  # by the innermost function, these two included
    optimizer: OptimizerRecord | None = None
    layer: str | None = None  # the class of the innermost of torch's modules that was running


@dataclass(frozen=True)
class CustomFunction:
    """A subclass of `torch.autograd.Function`, as one node uses it. A method that it does not define is None."""

    name: str
    forward: CodeType | None
    backward: CodeType | None
    takes_context: bool  # as the first argument of `forward`
    is_once_differentiable: bool

"""The graph nodes of a linearized function. They save no tensors, so they serve any number of passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradsan._primitives import graphs, nests, tangents
from gradsan._primitives.stamps import Stamp
from gradsan._primitives.tables import Stack, joined
from gradsan._torch import engine, private

_GUARD = "gradsan.linearize"  # Under this key, the node of an input's leaf holds its `_Guard`.


class Link:
    """How one tensor depends on its `inputs`."""

    def __init__(self, value: Tensor, inputs: Sequence[Tensor], jacobian: Stack) -> None:
        self.inputs = inputs
        self.jacobian = jacobian
        self.second_order_pass: int | None = None
        self._shape, self._dtype, self._device = value.shape, value.dtype, value.device
        self._stamps = [Stamp(tensor) for tensor in inputs]
        self._table_dtype = jacobian.tables[0].values.dtype
        same_dtypes = inputs[0].dtype == self._dtype == self._table_dtype
        self._simple = len(inputs) == 1 and same_dtypes and inputs[0].device == self._device

    def check(self) -> None:
        for stamp in self._stamps:
            if change := stamp.change():
                raise RuntimeError(
                    f"gradsan.linearize: an input, {nests.described(stamp.tensor)}, was {change} after its Jacobian "
                    "was computed. Recompute the features at the new input: linearize suits inputs that stay fixed"
                )

    # These two run for each sample in each step, so the usual case is spared every call that it can be.

    def pull(self, gradient: Tensor) -> tuple[Tensor, ...]:
        """The gradients of the inputs. None is a view, which a program could not change in place."""
        if self._simple:
            return (self.jacobian.transposed_times(gradient, self.inputs[0].shape),)
        sizes = [tensor.numel() for tensor in self.inputs]
        whole = self.jacobian.transposed_times(gradient.to(self._table_dtype), [sum(sizes)])
        parts = whole.split_with_sizes(sizes)
        return tuple(part.view(x.shape).to(x, copy=True) for part, x in zip(parts, self.inputs, strict=True))

    def push(self, vectors: Sequence[Tensor]) -> Tensor:
        """The change in the features if each input changes by its vector."""
        if self._simple:
            result = self.jacobian.times(vectors[0].reshape(-1))
        else:
            parts = [vector.reshape(-1).to(self._device, self._table_dtype) for vector in vectors]
            result = self.jacobian.times(joined(parts)).to(self._dtype)
        return result if result.shape == self._shape else result.view(self._shape)


def attached(value: Tensor, inputs: Sequence[Tensor], jacobian: Stack) -> Tensor:
    """`value`, which has no history, made to depend on `inputs` through `jacobian`."""
    if not torch.is_grad_enabled():
        with torch.inference_mode(False), torch.enable_grad():
            return attached(value, inputs, jacobian)
    return LinearValue.apply(Link(value, inputs, jacobian), value, *inputs)  # type: ignore[no-any-return, no-untyped-call]


def link_of(tensor: Tensor) -> Link | None:
    node: Any = tensor.grad_fn
    return node.link if type(node).__name__ == f"{LinearValue.__name__}Backward" else None


class _Guard:
    """A pre-hook on an input's leaf that drops its gradient in one pass, whatever path that came by."""

    dropped_pass: int | None = None

    def __call__(self, gradients: tuple[Tensor | None, ...]) -> tuple[None] | None:
        return (None,) if private.current_pass() == self.dropped_pass else None


def _withhold_second_derivative(link: Link, edges: Sequence[tuple[Any, int]]) -> None:
    """The running pass differentiates a derivative, so its gradient for the inputs would lack a term."""
    link.second_order_pass = private.current_pass()
    for tensor, (node, _) in zip(link.inputs, edges, strict=True):
        if node is None or not engine.fate(node):
            continue
        if engine.pass_has_targets() or not tensor.is_leaf or isinstance(tensor, torch.nn.Parameter):
            raise RuntimeError(
                "gradsan.linearize stores first derivatives only, and this pass needs the second derivative with "
                f"respect to an input, {nests.described(tensor)}. If only the model is to be trained, call "
                "`loss.backward(inputs=list(model.parameters()))`. For that derivative, use gradsan.keep or recompute"
            )
        if _GUARD not in node.metadata:
            node.metadata[_GUARD] = _Guard()
            node.register_prehook(node.metadata[_GUARD])
        node.metadata[_GUARD].dropped_pass = link.second_order_pass


def _pull(link: Link, gradient: Tensor) -> tuple[Tensor, ...]:
    if tangents.of(gradient) is not None:
        # The product is linear, so its tangent is the same product with the tangent.
        primal, tangent = forward_ad.unpack_dual(gradient)
        return tuple(map(forward_ad.make_dual, _pull(link, primal), _pull(link, tangent)))
    if not torch.is_grad_enabled():
        return link.pull(gradient)
    graphs.refuse_batched("linearize", [gradient])
    return LinearPull.apply(link, gradient, *link.inputs)  # type: ignore[no-any-return, no-untyped-call]


def _push(link: Link, vectors: Sequence[Tensor]) -> Tensor:
    if tangents.on_any(vectors):
        duals = [forward_ad.unpack_dual(vector) for vector in vectors]
        primal = _push(link, [dual.primal for dual in duals])
        tangent = _push(
            link, [torch.zeros_like(dual.primal) if dual.tangent is None else dual.tangent for dual in duals]
        )
        return forward_ad.make_dual(primal, tangent)  # type: ignore[no-any-return]
    if not torch.is_grad_enabled():
        return link.push(vectors)
    graphs.refuse_batched("linearize", vectors)
    return LinearPush.apply(link, *vectors, *link.inputs)  # type: ignore[no-any-return, no-untyped-call]


class LinearValue(torch.autograd.Function):
    """The features. Their backward is the product with the transposed Jacobian."""

    @staticmethod
    def forward(ctx: Any, link: Link, value: Tensor, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.link = link
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        link: Link = ctx.link
        if gradient is None or link.second_order_pass == private.current_pass():
            return (None,) * (2 + len(link.inputs))
        link.check()
        return None, None, *_pull(link, gradient)


class LinearPull(torch.autograd.Function):
    """The transposed Jacobian times a vector. It takes the inputs too, to learn of passes that want them."""

    @staticmethod
    def forward(ctx: Any, link: Link, gradient: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.link = link
        return link.pull(gradient)

    @staticmethod
    def backward(ctx: Any, *vectors: Tensor) -> Any:
        link: Link = ctx.link
        _withhold_second_derivative(link, ctx.next_functions[1:])
        result = _push(link, vectors) if ctx.needs_input_grad[1] else None
        return None, result, *(None for _ in link.inputs)


class LinearPush(torch.autograd.Function):
    """The Jacobian times a vector: takes a vector for each input, then the inputs."""

    @staticmethod
    def forward(ctx: Any, link: Link, *tensors: Tensor) -> Tensor:
        ctx.link = link
        return link.push(tensors[: len(link.inputs)]).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        link: Link = ctx.link
        _withhold_second_derivative(link, ctx.next_functions[len(link.inputs) :])
        return None, *_pull(link, gradient), *(None for _ in link.inputs)

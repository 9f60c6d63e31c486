"""A backward pass run node by node, which measures the gradient and leaves no trace."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from gradsan._inspect import engine
from gradsan._inspect.history import FREED, History, edges_of, function_name
from gradsan._model.errors import Error, error_in
from gradsan._model.magnitudes import largest
from gradsan._torch import private, random_state
from gradsan._watch import tensors

# These custom Functions hand the gradient on as it is, and their `backward` only sets other machinery going.
_PASSING = (f".{private.DDP_SINK}", ".RegisterPostBackwardFunction")
# The backward of these Functions waits for other processes.
_COLLECTIVE = ("torch.distributed.", private.SYNC_BATCH_NORM)
_LONGEST_ERROR = 200  # This many characters of an error fit into a reason.
INNER_BACKWARD = "runs a backward of its own, which would fill `.grad`; give a checkpoint use_reentrant=False"


@dataclass(frozen=True)
class Stop:
    """Why nothing is known behind `node`: a real backward is `blocked` there too, or only this one is."""

    node: int
    status: Literal["blocked", "unknown"]
    words: str


class _Refused(Exception):
    """The node could be run, but not without a trace."""


class _NoInnerBackward(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.autograd.backward or func is Tensor.backward:
            raise _Refused(INNER_BACKWARD)
        return func(*args, **(kwargs or {}))


class Walk:
    """Takes `seed` from the root to the `wanted` results, each a node and a slot. Sizes are by node."""

    def __init__(self, history: History, slot: int, seed: Tensor, wanted: Collection[tuple[int, int]]) -> None:
        self.history = history
        self.graph = history.graph
        self.entering: dict[int, float | None] = {}  # None where the values cannot be read
        self.feeder: dict[int, tuple[int, float | None]] = {}  # the node that sent the most, and how much
        self.stops: dict[int, Stop] = {}
        self.results: dict[tuple[int, int], Tensor | None] = {}
        self._wanted = wanted
        self._on_the_way = self.graph.above(node for node, _ in wanted)
        self._waiting: dict[int, dict[int, Tensor]] = {self.graph.roots[0]: {slot: seed}}
        with _undisturbed():
            engine.inside_a_pass(self._walk)

    def cancels_at(self, node: int) -> bool:
        """Whether gradients that are not zero were sent to the node, and their sum is zero."""
        _, largest_sent = self.feeder[node]
        return bool(largest_sent) and not self.entering.get(node)

    def _walk(self) -> None:
        for node in filter(self._on_the_way.__contains__, self.history.order):
            gradients = self._waiting.pop(node, {})
            onward = [child for child in self.graph.children[node] if child in self._on_the_way]
            stop = self.stops.get(node)
            if stop is None:
                self.results.update(
                    {(node, at): value for at, value in gradients.items() if (node, at) in self._wanted}
                )
                if gradients:
                    self.entering[node] = _size(gradients.values())
                if gradients and onward:
                    stop = self._step(node, gradients)
            for child in onward:
                self.feeder.setdefault(child, (node, 0.0))
                if stop is not None:
                    self.stops.setdefault(child, stop)

    def _step(self, node: int, gradients: dict[int, Tensor]) -> Stop | None:
        obstacle = self.history.obstacle(node)
        if obstacle is not None and obstacle.kind != "hidden":
            return Stop(node, "blocked", obstacle.words)
        raw = self.graph.raw[node]
        try:
            results = self._run(node, [gradients.get(slot) for slot in range(engine.result_count(raw))])
            for (target, slot), result in zip(edges_of(raw), results, strict=False):
                child = self.graph.index.get(target)
                if child is None or child not in self._on_the_way:
                    continue
                if result is not None:
                    self._send(node, child, slot, engine.fitted(result, target, slot))
                elif function_name(raw).startswith("gradsan."):
                    self.stops.setdefault(child, Stop(node, "unknown", "stores first derivatives only"))
        except _Refused as refusal:
            return Stop(node, "unknown", str(refusal))
        except Exception as error:
            lines = str(error).splitlines() or [type(error).__name__]
            said = lines[0][:_LONGEST_ERROR]
            known = error_in(str(error))
            if known is Error.FREED:
                return Stop(node, "blocked", FREED.words)
            return Stop(node, "blocked" if known is Error.OVERWRITTEN else "unknown", f"raised: {said}")
        return None

    def _run(self, node: int, gradients: list[Tensor | None]) -> list[Tensor | None]:
        raw = self.graph.raw[node]
        history = self.history
        function = function_name(raw)
        if node in history.kept or function.endswith(_PASSING):
            return gradients
        if function.startswith(_COLLECTIVE):
            raise _Refused("would wait for other processes")
        if function.startswith("gradsan.") and ".Keep" in function:
            raise _Refused("is a derivative taken through `gradsan.keep`, which only a real backward can follow")
        if function == "torch.utils.checkpoint.CheckpointFunction":
            raise _Refused(INNER_BACKWARD)
        if private.serves_once(raw) or (history.is_packed(node) and self._selective):
            raise _Refused("may serve one backward only, which is left to the program")
        if any(map(_is_released, history.held(node))):
            raise _Refused("needs a tensor whose memory is released until a real backward begins")
        if not function:
            return engine.run(raw, gradients)
        with _NoInnerBackward():
            return engine.run(raw, gradients)

    def _send(self, node: int, child: int, slot: int, gradient: Tensor) -> None:
        slots = self._waiting.setdefault(child, {})
        known = slots.get(slot)
        if known is None:
            slots[slot] = gradient
        elif known.is_sparse:
            slots[slot] = gradient + known  # PyTorch adds a sparse tensor to a dense one, but not the other way round.
        else:
            slots[slot] = known + gradient
        offer = node, _size([gradient])
        self.feeder[child] = max(self.feeder.get(child, offer), offer, key=self._weight)

    def _weight(self, offer: tuple[int, float | None]) -> tuple[bool, float, bool]:
        """NaN outweighs all. Among zeros, one that was made here tells more than one that was handed on."""
        node, size = offer
        is_nan = size is not None and math.isnan(size)
        amount = 0.0 if size is None or is_nan else size
        return is_nan, amount, bool(self.entering.get(node))

    @cached_property
    def _selective(self) -> bool:
        return engine.selective_checkpoint_lives()


def size_of(gradient: Tensor) -> float | None:
    return tensors.magnitude(gradient.coalesce() if gradient.is_sparse else gradient)


def _size(gradients: Collection[Tensor]) -> float | None:
    sizes = [size for size in map(size_of, gradients) if size is not None]
    return largest(sizes) if sizes else None


def _is_released(tensor: Tensor) -> bool:
    """Sharded training empties a parameter's memory between forward and backward."""
    return bool(tensors.address(tensor) and tensor.numel() and not tensors.stored_bytes(tensor))


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Custom Functions and checkpoints run the program's code. Keep it from the random streams and from buffers."""
    with contextlib.ExitStack() as undo:
        seen: set[int] = set()

        def set_aside(module: torch.nn.Module, arguments: object) -> None:
            if not torch.compiler.is_compiling() and private.inside_backward() and id(module) not in seen:
                seen.add(id(module))
                buffers = private.buffers_of(module)
                undo.callback(buffers.update, dict(buffers))
                buffers.update({name: _copy(buffer) for name, buffer in buffers.items() if buffer is not None})

        undo.enter_context(register_module_forward_pre_hook(set_aside))
        streams = random_state.host_streams() + random_state.cuda_streams()
        undo.enter_context(random_state.preserved(streams, even_if_unused=False))
        yield


def _copy(buffer: Tensor) -> Tensor:
    return buffer.detach().clone().requires_grad_(buffer.requires_grad)

"""Running a piece of a sequence again as it first ran: with the same random numbers and the same buffers."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from gradsan._torch import private, random_state
from gradsan._torch.random_state import Stream

Step = Callable[[Any, Any], tuple[Any, Any]]

_LARGE_BUFFER = 2**16  # From this many elements on, a buffer that seems unchanged is not stored with every piece.


def run(step: Step, inputs: Any, state: Any) -> tuple[Any, Any]:
    result = step(inputs, state)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"`step` must return (outputs, state), and returned a {type(result).__name__}")
    return result[0], result[1]


def _streams(devices: Iterable[torch.device]) -> list[Stream]:
    streams = random_state.host_streams()
    others = {device for device in devices if device.type not in ("cpu", "meta")}
    if torch.cuda.is_initialized():
        others.add(torch.device("cuda", torch.cuda.current_device()))
    for device in others:
        stream = random_state.device_stream(device)
        # cuDNN reseeds a recurrent layer's dropout when the state is set, as it will be in a replay.
        stream.set(stream.get())
        streams.append(stream)
    return streams


@contextlib.contextmanager
def _visiting(step: object, visit: Callable[[nn.Module], None]) -> Iterator[None]:
    """Call `visit` once for each module of `step`, before that module runs."""
    seen: set[nn.Module] = set()
    thread = threading.get_ident()

    def hook(module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling() and module not in seen and threading.get_ident() == thread:
            for inner in module.modules():
                if inner not in seen:
                    seen.add(inner)
                    visit(inner)

    owner = getattr(step, "__self__", step)
    if isinstance(owner, nn.Module):
        hook(owner, ())
    # A function does not say which modules it calls.
    with contextlib.nullcontext() if isinstance(step, nn.Module) else register_module_forward_pre_hook(hook):
        yield


@contextlib.contextmanager
def spare_buffers(step: object) -> Iterator[None]:
    """Let a DistributedDataParallel model in `step` work on copies of its buffers, and then take over their values.

    Its next forward overwrites the buffers, which in older torch spoils the graph of this one.
    """
    spares = []

    def visit(model: nn.Module) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            for module in model.modules():
                for name, buffer in list(module.named_buffers(recurse=False)):
                    spare = buffer.clone()
                    setattr(module, name, spare)
                    spares.append((module, name, buffer, spare))

    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    try:
        with _visiting(step, visit) if distributed else contextlib.nullcontext():
            yield
    finally:
        for module, name, buffer, spare in spares:
            if getattr(module, name) is spare and spare.shape == buffer.shape:
                buffer.data.copy_(spare)
                setattr(module, name, buffer)


@contextlib.contextmanager
def without_graph() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    finally:
        # Autocast would reuse the weights that it cast here, and in some versions of torch those have no history.
        torch.clear_autocast_cache()


@contextlib.contextmanager
def rehearsal(step: object, devices: Iterable[torch.device], evaluate_layers: bool = False) -> Iterator[None]:
    """Let `step` run without a graph, and then put back the random generators and the buffers.

    With `evaluate_layers`, PyTorch's own layers leave training mode, so that neither dropout masks nor batch
    statistics depend on the length of the chunk. The program's modules keep their mode.
    """
    with contextlib.ExitStack() as undo:

        def visit(module: nn.Module) -> None:
            if evaluate_layers and type(module).__module__.startswith("torch.nn.modules."):
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if not nn.parameter.is_lazy(buffer):
                    undo.callback(setattr, module, name, buffer)
                    setattr(module, name, buffer.clone())

        undo.enter_context(random_state.preserved(_streams(devices), even_if_unused=True))
        with without_graph(), _visiting(step, visit):
            yield


class Conditions:
    """What a piece of a sequence started from, apart from its state and the weights."""

    def __init__(self) -> None:
        self.batch_first = False  # Whether a recurrent layer that ran takes the batch first.
        self._random: list[tuple[Stream, Any]] = []
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []

    def matter(self) -> bool:
        """Whether there are any. If so, other cuts may give another result: other masks, other batch statistics."""
        return bool(self._random or self._buffers)

    def are_random(self) -> bool:
        """Whether the piece drew random numbers."""
        return bool(self._random)

    @contextlib.contextmanager
    def recording(self, step: object, devices: Iterable[torch.device]) -> Iterator[None]:
        buffers = []

        def visit(module: nn.Module) -> None:
            self.batch_first |= isinstance(module, nn.RNNBase) and module.batch_first
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if not nn.parameter.is_lazy(buffer):
                    buffers.append((module, name, buffer, private.version(buffer), buffer.detach().clone()))

        before = [(stream, stream.get()) for stream in _streams(devices)]
        with _visiting(step, visit):
            yield
        self._random = [(stream, state) for stream, state in before if stream.has_left(state)]
        # BatchNorm writes without raising the version, so only a large buffer is taken at its word.
        self._buffers = [
            (module, name, copy)
            for module, name, buffer, version, copy in buffers
            if copy.numel() < _LARGE_BUFFER or getattr(module, name) is not buffer or private.version(buffer) != version
        ]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Go back to these conditions for a while. The program's own buffers are set aside, never written."""
        with contextlib.ExitStack() as undo:
            streams = [stream for stream, _ in self._random]
            undo.enter_context(random_state.preserved(streams, even_if_unused=True))
            for stream, state in self._random:
                stream.set(state)
            for module, name, copy in self._buffers:
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, copy.clone())
            yield

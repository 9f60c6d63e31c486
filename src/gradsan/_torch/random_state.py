"""The global random generators, which must end up as they were when we run the program's code an extra time."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch


class Stream(NamedTuple):
    """How to read, set and compare the state of a global random generator."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    same: Callable[[Any, Any], bool]

    def has_left(self, state: Any) -> bool:
        return not self.same(state, self.get())

    def rewind(self, state: Any) -> None:
        if self.has_left(state):
            self.set(state)


def host_streams() -> list[Stream]:
    """Those of torch on the CPU, of Python and, if the program has imported it, of NumPy."""
    streams = [_of_generator(torch.default_generator), Stream(random.getstate, random.setstate, tuple.__eq__)]
    if numpy := sys.modules.get("numpy.random"):
        streams.append(Stream(functools.partial(numpy.get_state, legacy=False), numpy.set_state, same_numpy_state))
    return streams


def cuda_streams() -> list[Stream]:
    """One for each CUDA device, or none if the program has not started CUDA."""
    if not torch.cuda.is_initialized():
        return []
    return [_of_generator(generator) for generator in torch.cuda.default_generators]


def device_stream(device: torch.device) -> Stream:
    backend = torch.get_device_module(device)
    get = functools.partial(backend.get_rng_state, device=device)
    put = functools.partial(backend.set_rng_state, device=device)
    return Stream(get, put, torch.equal)


@contextlib.contextmanager
def preserved(streams: Iterable[Stream], *, even_if_unused: bool) -> Iterator[None]:
    """Put the streams back afterwards.

    Merely setting a device's state makes cuDNN reseed the dropout of recurrent layers. So the caller says whether a
    stream from which nothing was drawn is set too.
    """
    with contextlib.ExitStack() as undo:
        for stream in streams:
            put_back = stream.set if even_if_unused else stream.rewind
            undo.callback(put_back, stream.get())
        yield


def _of_generator(generator: torch.Generator) -> Stream:
    return Stream(generator.get_state, generator.set_state, torch.equal)


def same_numpy_state(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return all(
        same_numpy_state(value, new[key]) if isinstance(value, dict) else _as_bytes(value) == _as_bytes(new[key])
        for key, value in old.items()
    )


def _as_bytes(value: Any) -> Any:
    return value.tobytes() if hasattr(value, "tobytes") else value

"""tbptt: backward every k1 steps, through the last k2."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradsan._primitives import engine, nests
from gradsan._primitives.replay import Conditions, spare_buffers
from gradsan._primitives.stamps import Stamp

Step = Callable[[Any, Any], tuple[Any, Any]]


def tbptt(step: Step, k2: int, state: Any = None, *, batch_first: bool | None = None) -> Truncation:
    """Truncated backpropagation through time that looks further back than one chunk.

        run = gradsan.tbptt(lstm, k2=40)
        for x, y in chunks:                 # k1 is the chunk's length
            loss_fn(run(x), y).backward()   # through the last 40 steps
            optimizer.step()

    `step(chunk, state)` returns `(outputs, state)`, as nn.LSTM and nn.GRU do; each may be a nest. Time is the
    first dimension, or the second if `batch_first`, which is read from a recurrent layer given as `step`.
    Each call runs the last `k2` steps at the current weights, from a stored state, with their original
    random numbers and buffers.
    """
    engine.require()
    if not callable(step):
        raise TypeError(f"gradsan.tbptt takes a module or function first, not a {type(step).__name__}")
    if isinstance(k2, bool) or not hasattr(k2, "__index__") or k2 < 1:
        raise ValueError(f"k2 is a number of steps, at least 1, not {k2!r}")
    layer = step.module if isinstance(step, nn.parallel.DistributedDataParallel) else step
    if isinstance(layer, nn.RNNCellBase):
        raise TypeError(
            f"gradsan.tbptt gives `step` several time steps at once, and {type(layer).__name__} takes one: pass a "
            "function that loops over the chunk and returns (outputs, state)"
        )
    if isinstance(layer, nn.RNNBase):
        if layer.bidirectional:
            raise ValueError("a bidirectional layer needs the whole sequence, so it cannot be run in chunks")
        if batch_first not in (None, layer.batch_first):
            raise ValueError(f"batch_first={batch_first}, but the layer has batch_first={layer.batch_first}")
        batch_first = layer.batch_first
    return Truncation(step, operator.index(k2), state, batch_first, isinstance(layer, nn.RNNBase))


@dataclasses.dataclass
class _Piece:
    """The steps that one call of `step` covers."""

    start: int
    stop: int
    inputs: Any
    state: Any  # at `start`
    conditions: Conditions


def _copy(nest: Any) -> Any:
    """A copy that neither `step` nor the program can overwrite. It has the history that `nest` has."""
    return nests.mapped(nest, Tensor.clone)


def _stored(nest: Any) -> Any:
    return nests.mapped(nest, lambda tensor: tensor.detach().clone())


def _held(nest: Any) -> Any:
    """Like `_stored`, for what the program supplies: a tensor that wants a gradient must stay itself."""
    return nests.mapped(nest, lambda tensor: tensor if tensor.requires_grad else tensor.clone())


class Truncation:
    """What `gradsan.tbptt` returns. Call it with each chunk of a sequence, and `reset` it between sequences."""

    def __init__(self, step: Step, k2: int, state: Any, batch_first: bool | None, is_layer: bool) -> None:
        self._step = step
        self._k2 = k2
        self._batch_first = batch_first
        self._is_layer = is_layer
        self._initial = _held(state)
        self._plain_mode: tuple[bool, float] | None = None
        self.reset()

    @property
    def state(self) -> Any:
        """The state after the last chunk, detached."""
        return _stored(self._state)

    def reset(self, state: Any = None) -> None:
        """Start a new sequence from `state`, or else from the state first given to `tbptt`."""
        self._state = self._initial if state is None else _held(state)
        self._time = 0
        self._k1 = 0  # the longest chunk so far
        self._pieces: list[_Piece] = []
        self._chunks: list[tuple[int, Stamp]] = []  # chunks that require grad, and where they stop

    def __call__(self, chunk: Any) -> Any:
        """The outputs of `chunk`, with a graph that reaches `k2` steps back from its end."""
        dim, length = self._measure(chunk)
        start, stop, k1 = self._time, self._time + length, max(self._k1, length)
        fresh = [(stop, Stamp(tensor)) for tensor in nests.tensors(chunk) if tensor.requires_grad]
        pieces = [piece for piece in self._pieces if piece.stop > stop - self._k2]
        inputs, before = chunk, self._state
        if not pieces or not torch.is_grad_enabled():
            state = _copy(before)
        else:
            self._check_history(pieces, stop - self._k2)
            if pieces[0].start < stop - self._k2:
                pieces[0] = self._shortened(pieces[0], stop - self._k2, dim)
            if self._is_plain() and not (fresh or self._chunks or any(p.conditions.matter() for p in pieces)):
                # The layer takes the whole window as one chunk, in fewer calls.
                inputs = torch.cat([*(piece.inputs for piece in pieces), chunk], dim)
                start, before, pieces = pieces[0].start, pieces[0].state, []
                state = _copy(before)
            else:
                state = self._replayed(pieces)
                before = _stored(state)

        # Cut where a later window will start, if chunks keep their length.
        steps = stop - start
        cut = (steps - self._k2) % k1 or k1
        outputs = []
        for first, last in [(0, cut), (cut, steps)] if cut < steps else [(0, steps)]:
            part = _sliced(inputs, dim, first, last) if cut < steps else inputs
            piece = _Piece(start + first, start + last, _held(part), before, Conditions())
            with spare_buffers(self._step) if last < steps else contextlib.nullcontext():
                output, state = self._record(piece, _copy(part) if cut < steps else part, state)
            before = _stored(state)
            pieces.append(piece)
            outputs.append(output)
        result = outputs[0] if len(outputs) == 1 else _concatenated(outputs, dim, cut)
        if steps > length:
            result = result.narrow(dim, steps - length, length).clone()

        self._chunks = [entry for entry in self._chunks if entry[0] > pieces[0].start] + fresh
        self._pieces, self._state, self._time, self._k1 = pieces, before, stop, k1
        return result

    def _replayed(self, pieces: list[_Piece]) -> Any:
        """The state after running `pieces` again. The later ones keep the newer state that they start from."""
        state = _copy(pieces[0].state)
        for index, piece in enumerate(pieces):
            if index:
                piece.state = _stored(state)
            with piece.conditions.restored():
                _, state = self._run(_copy(piece.inputs), state)
        return state

    def _mode(self) -> tuple[bool, float] | None:
        step = self._step
        return (step.training, step.dropout) if type(step) is nn.LSTM or type(step) is nn.GRU else None

    def _is_plain(self) -> bool:
        """Whether `step` is one of PyTorch's layers, and has been seen to use no random numbers or buffers."""
        return self._plain_mode is not None and self._plain_mode == self._mode()

    def _measure(self, chunk: Any) -> tuple[int, int]:
        """The chunk's dimension of time, and its length."""
        if isinstance(chunk, nn.utils.rnn.PackedSequence):
            raise TypeError("gradsan.tbptt cannot cut a PackedSequence: pass padded chunks, and mask the loss")
        tensors = nests.tensors(chunk)
        if not tensors:
            raise TypeError(f"a chunk is a tensor or a nest of tensors, and this {type(chunk).__name__} holds none")
        dim = int(bool(self._batch_first) and not (self._is_layer and tensors[0].dim() == 2))
        lengths = {tensor.shape[dim] if tensor.dim() > dim else 0 for tensor in tensors}
        if len(lengths) > 1 or 0 in lengths:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise ValueError(f"a chunk's tensors need the same number of steps in dimension {dim}, and have {shapes}")
        length = lengths.pop()
        if length > self._k2 and torch.is_grad_enabled():
            raise ValueError(
                f"this chunk has {length} steps in dimension {dim}, more than k2={self._k2}, so its first outputs "
                "would get no gradient: use shorter chunks or a larger k2"
            )
        return dim, length

    def _check_history(self, pieces: list[_Piece], start: int) -> None:
        """Refuse to run again what hangs on an earlier step's graph."""
        for stamp in (stamp for stop, stamp in self._chunks if stop > start):
            if not stamp.tensor.is_leaf:
                raise RuntimeError(
                    "gradsan.tbptt must run an earlier chunk again, but that chunk was computed with a graph, which "
                    "serves one backward pass. Move the embedding or encoder into `step`, or detach the chunk"
                )
            if change := stamp.change():
                raise RuntimeError(f"gradsan.tbptt must run an earlier chunk again, but that chunk was {change}")
        if pieces[0].start == 0 >= start and not all(tensor.is_leaf for tensor in nests.tensors(pieces[0].state)):
            raise RuntimeError(
                "gradsan.tbptt must start again from the initial state, but that was computed with a graph, which "
                "serves one backward pass. Compute it inside `step` when the state is None, or detach it"
            )

    def _run(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        result = self._step(inputs, state)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"`step` must return (outputs, state), and returned a {type(result).__name__}")
        return result[0], result[1]

    def _record(self, piece: _Piece, inputs: Any, state: Any) -> tuple[Any, Any]:
        if self._is_plain():
            return self._run(inputs, state)
        with piece.conditions.recording(self._step, (tensor.device for tensor in nests.tensors((inputs, state)))):
            result = self._run(inputs, state)
        if piece.conditions.batch_first and self._batch_first is None:
            raise ValueError(
                "`step` calls a batch_first layer, so gradsan.tbptt cannot tell which dimension of a chunk is time: "
                "pass batch_first=True if it is the second, or batch_first=False if it is the first"
            )
        if not piece.conditions.matter():
            self._plain_mode = self._mode()
        return result

    def _shortened(self, piece: _Piece, start: int, dim: int) -> _Piece:
        """`piece` from `start` on, for a window that starts where none was foreseen.

        A piece that would give another result in two parts stays whole, and the window is that much longer.
        """
        cut, length = start - piece.start, piece.stop - piece.start
        tail = _Piece(start, piece.stop, _sliced(piece.inputs, dim, cut, length), None, Conditions())
        doubtful = piece.conditions.matter()
        with torch.no_grad():
            try:
                with piece.conditions.restored():
                    _, state = self._run(_copy(_sliced(piece.inputs, dim, 0, cut)), _copy(piece.state))
                    tail.state = _stored(state)
                    if not doubtful:
                        return tail
                    _, in_parts = self._record(tail, _copy(tail.inputs), state)
            except ValueError:
                if not doubtful:
                    raise
                return piece  # BatchNorm refuses a part with a single value
            with piece.conditions.restored():
                _, whole = self._run(_copy(piece.inputs), _copy(piece.state))
        return tail if all(map(_same, nests.tensors(in_parts), nests.tensors(whole))) else piece


def _same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    return bool((first - second).abs().max() <= 16 * torch.finfo(first.dtype).eps * second.abs().max())


def _sliced(nest: Any, dim: int, start: int, stop: int) -> Any:
    with torch.enable_grad():  # a later window may want the gradient of what is stored now
        return nests.mapped(nest, functools.partial(Tensor.narrow, dim=dim, start=start, length=stop - start))


def _concatenated(outputs: list[Any], dim: int, cut: int) -> Any:
    heads, tails = map(nests.tensors, outputs)
    if len(heads) != len(tails) or any(head.dim() <= dim or head.shape[dim] != cut for head in heads):
        shapes = ", ".join(str(tuple(head.shape)) for head in heads)
        raise ValueError(
            f"gradsan.tbptt runs this chunk in two parts, so each output of `step` must have time as dimension {dim}, "
            f"but {cut} steps gave {shapes}. Return an output for each step, or make k2 a multiple of k1"
        )
    return nests.replaced(outputs[0], heads, [torch.cat(pair, dim) for pair in zip(heads, tails, strict=True)])

"""tbptt: backward every k1 steps, through the last k2."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor, nn

from gradsan._primitives import chunks, nests, replay
from gradsan._primitives.chunks import Cut
from gradsan._primitives.planner import Planner
from gradsan._primitives.replay import Conditions, Step
from gradsan._primitives.snapshots import Snapshot
from gradsan._primitives.stamps import Stamp
from gradsan._torch import engine, private

_ROUNDINGS = 16  # A piece run in two parts counts as unchanged if its state is within this many roundings.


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
    inputs: Snapshot
    state: Snapshot  # The state at `start`.
    conditions: Conditions


def _detached(state: Any) -> Snapshot:
    return Snapshot(state, lambda tensor: tensor.detach().clone())


def _held(nest: Any) -> Snapshot:
    """Like `_detached`, for what the program supplies: a tensor that wants a gradient must stay itself."""
    return Snapshot(nest, lambda tensor: tensor if tensor.requires_grad else tensor.clone())


def _for_step(snapshot: Snapshot) -> Any:
    """The nest in a form that `step` may overwrite."""
    return nests.cloned(snapshot.restored())


def _is_differentiating() -> bool:
    """Forward mode goes on under `torch.no_grad`, and its tangents must come through the whole window too."""
    return torch.is_grad_enabled() or engine.in_forward_mode()


class Truncation:
    """What `gradsan.tbptt` returns. Call it with each chunk of a sequence, and `reset` it between sequences."""

    def __init__(self, step: Step, k2: int, state: Any, batch_first: bool | None, is_layer: bool) -> None:
        self._step = step
        self._k2 = k2
        self._batch_first = batch_first
        self._is_layer = is_layer
        self._initial = _held(state)
        self._planner = Planner(step)
        self._plain_mode: tuple[bool, float] | None = None
        self.reset()

    @property
    def state(self) -> Any:
        """The state after the last chunk, detached."""
        earlier = self._pieces[-1].state if self._pieces else self._state
        state = self._state.copied(except_ids=earlier.constants())
        return nests.mapped(state, lambda tensor: tensor.detach().clone())

    def reset(self, state: Any = None) -> None:
        """Start a new sequence from `state`, or else from the state first given to `tbptt`."""
        given = self._initial if state is None else _held(state)
        self._state = _held(given.copied(except_ids=given.constants()))
        self._time = 0
        self._k1 = 0  # The length of the longest chunk so far.
        self._pieces: list[_Piece] = []
        self._stamps: list[tuple[int, Stamp]] = []  # Each tensor of a chunk that requires grad, and where that stops.

    def __call__(self, chunk: Any) -> Any:
        """The outputs of `chunk`, with a graph that reaches `k2` steps back from its end."""
        dim, length = self._measure(chunk)
        start = self._time
        stop = start + length
        window_start = stop - self._k2
        k1 = max(self._k1, length)
        # The graph that a torch.func transform builds is not freed on the way, so a chunk may have a history there.
        has_backward = torch.is_grad_enabled() and not private.transforming()
        stamps = []
        if not private.transforming():
            stamps = [(stop, Stamp(tensor)) for tensor in nests.tensors(chunk) if tensor.requires_grad]

        pieces = [piece for piece in self._pieces if piece.stop > window_start]
        before = self._state
        if not pieces or not _is_differentiating():
            state = _for_step(before)
        else:
            if has_backward:
                self._check_history(pieces, window_start)
            for piece in pieces:
                piece.inputs.require_repeatable()
                piece.state.require_repeatable()
            if pieces[0].start < window_start:
                pieces[0] = self._shortened(pieces[0], window_start, dim)
            are_plain = self._is_plain() and not any(piece.conditions.matter() for piece in pieces)
            if are_plain and not stamps and not self._stamps:
                # The layer takes the whole window as one chunk, in fewer calls.
                chunk = torch.cat([*(piece.inputs.restored() for piece in pieces), chunk], dim)
                start = pieces[0].start
                before = pieces[0].state
                pieces = []
                state = _for_step(before)
            else:
                state = self._replayed(pieces)
                before = _detached(state)

        # Cut where a later window will start, if chunks keep their length.
        steps = stop - start
        cut = Cut(dim, head=(steps - self._k2) % k1 or k1, steps=steps)
        # To cut more than tensors takes trials, which can wait until a gradient is wanted.
        if cut.head < steps and (_is_differentiating() or not chunks.needs_plan(chunk, cut)):
            outputs, state, new_pieces = self._run_in_two(chunk, state, before, start, cut)
        else:
            piece = _Piece(start, stop, _held(chunk), before, Conditions())
            outputs, state = self._record(piece, chunk, state)
            new_pieces = [piece]
        if steps > length:
            outputs = outputs.narrow(dim, steps - length, length).clone()

        self._pieces = pieces + new_pieces
        self._stamps = [(end, stamp) for end, stamp in self._stamps if end > self._pieces[0].start] + stamps
        self._state = _detached(state)
        self._time = stop
        self._k1 = k1
        return outputs

    def _run_in_two(
        self, chunk: Any, state: Any, before: Snapshot, start: int, cut: Cut
    ) -> tuple[Any, Any, list[_Piece]]:
        """The joined outputs, the new state, and the two pieces. `before` is a snapshot of `state`."""
        uncut = Snapshot(chunk, lambda tensor: tensor)  # `step` is given clones, so the tensors stay as they are.
        plan = self._planner.plan(uncut, before, cut)

        parts = chunks.head(chunk, cut, plan), chunks.tail(chunk, cut, plan)
        clones = [nests.cloned(part) for part in parts]

        head = _Piece(start, start + cut.head, _held(parts[0]), before, Conditions())
        with replay.spare_buffers(self._step):
            first, state = self._record(head, clones[0], state)
        # The tail is stored only now, since the head may have advanced something that they share, like a generator.
        tail = _Piece(head.stop, start + cut.steps, _held(parts[1]), _detached(state), Conditions())
        second, state = self._record(tail, clones[1], state)

        if chunks.can_concatenate(first, second, cut):
            return chunks.concatenated(first, second, cut), state, [head, tail]
        # The outputs hold more than tensors, and only the uncut chunk shows what those should be.
        uncut.require_repeatable()
        before.require_repeatable()
        devices = [tensor.device for tensor in uncut.tensors() + before.tensors()]
        with head.conditions.restored(), replay.rehearsal(self._step, devices):
            whole, _ = replay.run(self._step, nests.cloned(uncut.copied()), nests.cloned(before.copied()))
        is_random = head.conditions.are_random() or tail.conditions.are_random()
        return chunks.joined(first, second, whole, cut, is_random), state, [head, tail]

    def _replayed(self, pieces: list[_Piece]) -> Any:
        """The state after running `pieces` again. The later ones keep the newer state that they start from."""
        state = _for_step(pieces[0].state)
        for piece in pieces:
            if piece is not pieces[0]:
                piece.state = _detached(state)
            with piece.conditions.restored():
                _, state = replay.run(self._step, _for_step(piece.inputs), state)
        return state

    def _mode(self) -> tuple[bool, float] | None:
        """The settings that decide whether `step` draws random numbers, if it is one of PyTorch's layers."""
        step = self._step
        if type(step) is nn.LSTM or type(step) is nn.GRU:
            return step.training, step.dropout
        return None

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
        is_unbatched = self._is_layer and tensors[0].dim() == 2  # A layer then ignores its batch_first.
        dim = 1 if self._batch_first and not is_unbatched else 0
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
        for stamp in (stamp for stop, stamp in self._stamps if stop > start):
            if not stamp.tensor.is_leaf:
                raise RuntimeError(
                    "gradsan.tbptt must run an earlier chunk again, but that chunk was computed with a graph, which "
                    "serves one backward pass. Move the embedding or encoder into `step`, or detach the chunk"
                )
            if change := stamp.change():
                raise RuntimeError(f"gradsan.tbptt must run an earlier chunk again, but that chunk was {change}")
        starts_from_initial_state = pieces[0].start == 0 and start <= 0
        if starts_from_initial_state and not all(tensor.is_leaf for tensor in pieces[0].state.tensors()):
            raise RuntimeError(
                "gradsan.tbptt must start again from the initial state, but that was computed with a graph, which "
                "serves one backward pass. Compute it inside `step` when the state is None, or detach it"
            )

    def _record(self, piece: _Piece, inputs: Any, state: Any) -> tuple[Any, Any]:
        """Run `piece` for the first time, and note what is needed to run it again."""
        if self._is_plain():
            return replay.run(self._step, inputs, state)
        devices = [tensor.device for tensor in nests.tensors((inputs, state))]
        with piece.conditions.recording(self._step, devices):
            result = replay.run(self._step, inputs, state)
        piece.inputs.note_changes()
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

        A piece whose random numbers or batch statistics would differ in two parts stays whole, and the window is that
        much longer.
        """
        cut = Cut(dim, head=start - piece.start, steps=piece.stop - piece.start)
        with piece.conditions.restored():
            plan = self._planner.plan(piece.inputs, piece.state, cut)
        chunk = piece.inputs.restored()
        may_differ = piece.conditions.matter()
        with replay.without_graph():
            try:
                with piece.conditions.restored():
                    _, state = replay.run(
                        self._step, nests.cloned(chunks.head(chunk, cut, plan)), _for_step(piece.state)
                    )
                    inputs = chunks.tail(chunk, cut, plan)
                    tail = _Piece(start, piece.stop, _held(inputs), _detached(state), Conditions())
                    if not may_differ:
                        return tail
                    _, in_parts = self._record(tail, nests.cloned(inputs), state)
            except ValueError:
                if not may_differ:
                    raise
                return piece  # BatchNorm refuses a part with a single value.
            with piece.conditions.restored():
                _, whole = replay.run(self._step, _for_step(piece.inputs), _for_step(piece.state))
        return tail if all(map(_same, nests.tensors(in_parts), nests.tensors(whole))) else piece


def _same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    return bool((first - second).abs().max() <= _ROUNDINGS * torch.finfo(first.dtype).eps * second.abs().max())

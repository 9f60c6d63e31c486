"""`gradsan.trace`: the gradient's way from an output to some tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from gradsan._inspect import history as histories
from gradsan._inspect.cuts import Cuts
from gradsan._inspect.history import History
from gradsan._inspect.names import Names
from gradsan._inspect.targets import Wrt, named_targets
from gradsan._inspect.traces import Gradient, Status, Step, Trace
from gradsan._inspect.walk import Walk, size_of
from gradsan._torch import private
from gradsan._torch.private import RawNode
from gradsan._watch import tensors
from gradsan._words import quoted

# The gradient starts at about 1. It counts as vanishing or exploding once it is a million times smaller or larger.
_FAINT = 1e-6
_HUGE = 1e6


def trace(output: Tensor, wrt: Wrt) -> Trace:
    """Follow the gradient from `output` to `wrt`, and say where it is cut, vanishes or blows up.

    `wrt` is a tensor, a module, or a list or dict of them. Call it before `backward`: it frees nothing,
    fills no `.grad` and fires no backward hook. The result is plain data, which holds no tensor or graph.
    """
    if not tensors.is_tensor(output):
        raise TypeError(f"gradsan.trace takes one tensor as `output`, not {type(output).__name__}")
    if private.transforming():
        raise RuntimeError("gradsan.trace cannot run inside a torch.func transform: call it on what that returns")
    modes = private.modes()
    private.set_modes([])  # A watcher must not take this for the program's own work.
    try:
        with torch.inference_mode(False), torch.no_grad():
            names = Names()
            return _Tracer(output, named_targets(wrt, names), names).result()
    finally:
        private.set_modes(modes)


class _Tracer:
    def __init__(self, output: Tensor, targets: dict[str, Tensor], names: Names) -> None:
        self.output = output
        self.targets = targets
        self.name = names.of(output)
        self.subject = f"`{self.name}`" if self.name else "the output"
        self.source = _measured(output)
        root, self.slot = histories.edge_of(self.source)
        self.history = History(root, names)
        self.cuts = Cuts(self.history, self.subject)
        self._steps: dict[int, Step] = {}

    def result(self) -> Trace:
        measured = {name: _measured(tensor) for name, tensor in self.targets.items()}
        edges = {name: histories.edge_of(tensor) for name, tensor in measured.items()}
        index = self.history.graph.index
        inside = set(self.history.order)
        wanted = {name: (index[raw], slot) for name, (raw, slot) in edges.items() if index.get(raw) in inside}
        walk = Walk(self.history, self.slot, self._seed(), set(wanted.values())) if wanted else None
        gradients = tuple(
            self._reached(name, walk, *wanted[name]) if walk and name in wanted else self._missed(name, edges[name][0])
            for name in self.targets
        )
        notes = []
        if wanted and not _is_number(self.output):
            notes.append(
                f"{self.subject} is not one real number, so its elements are summed with fixed random weights; "
                "a plain sum would hide the gradient of a softmax or a normalisation"
            )
        views = [name for name in wanted if measured[name] is not self.targets[name]]
        if views:
            notes.append(f"measured at the base, as a view of memory that was written in place: {quoted(views)}")
        return Trace(self.name, gradients, tuple(notes))

    def _seed(self) -> Tensor:
        """The gradient that the walk starts from, laid out like the base if the output is measured there."""
        output = self.output
        source = self.source
        if _is_number(output) or output.is_nested:
            seed = torch.ones_like(output)
        else:
            weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
            seed = weights.to(output.device, output.dtype)
        if source is output:
            return seed
        spread = torch.zeros(_places(source).max().item() + 1, dtype=seed.dtype, device=seed.device)  # type: ignore[arg-type]
        return spread.index_add_(0, _places(output).flatten(), seed.flatten())[_places(source)]

    def _missed(self, name: str, node: RawNode | None) -> Gradient:
        tensor = self.targets[name]
        if torch.nn.parameter.is_lazy(tensor):
            return Gradient(name, "cut", None, "it belongs to a lazy module that has never been called")
        if node is None:
            return Gradient(name, "frozen", None, "it does not require a gradient")
        if self._is_sharded or type(tensor).__module__.startswith("torch.distributed."):
            return Gradient(name, "unknown", None, "it is not in the graph, but sharding may have put a copy there")
        if self._inner_backward is not None:
            words = "runs a backward of its own, and may hide it; give a checkpoint use_reentrant=False"
            return Gradient(name, "unknown", None, f"{self.history.title(self._inner_backward)} {words}")
        reason = self.cuts.explain(tensor, node)
        return Gradient(name, "cut", None, reason if self.history.order else f"{self.subject} has no graph; {reason}")

    @cached_property
    def _is_sharded(self) -> bool:
        return any(type(leaf).__name__ == "FlatParameter" for leaf in self.history.graph.tensors.values())

    @cached_property
    def _inner_backward(self) -> int | None:
        """A node that runs a backward of its own, whose leaves cannot be seen from outside."""
        return next(filter(self.history.runs_backward_inside, self.history.order), None)

    def _reached(self, name: str, walk: Walk, node: int, slot: int) -> Gradient:
        history = self.history
        stop = walk.stops.get(node)
        nodes = [node if stop is None else stop.node]
        while nodes[-1] in walk.feeder:
            nodes.append(walk.feeder[nodes[-1]][0])
        nodes.reverse()
        way = [self._step(walk, at) for at in nodes]
        if stop is not None:
            reason = f"{history.title(stop.node)} {stop.words}"
            return Gradient(name, stop.status, None, reason, tuple(way), len(way) - 1)
        gradient = walk.results.get((node, slot))
        tensor = self.targets[name]
        source = _measured(tensor)
        if gradient is not None and source is not tensor:
            spread = gradient.new_zeros(int(_places(source).max()) + 1)
            gradient = spread.index_put_((_places(source),), gradient)[_places(tensor)]
        size = None if gradient is None else size_of(gradient)
        way[-1] = Step(way[-1].operation, name, None if tensor.is_nested else tuple(tensor.shape), size)
        if gradient is None:
            at = max((index for index, step in enumerate(way) if step.size is not None), default=0)
            return Gradient(name, "cut", None, f"{history.title(nodes[at])} hands no gradient on to it", tuple(way), at)
        if size is None:
            return Gradient(name, "unknown", None, "a gradient arrives, but its values cannot be read", tuple(way))
        return self._judged(name, size, walk, way, nodes)

    def _judged(self, name: str, size: float, walk: Walk, way: list[Step], nodes: list[int]) -> Gradient:
        """A gradient of this size has arrived. If it is not sound, find the last step at which it was different."""
        history = self.history
        status = _status(size)
        if status == "ok":
            return Gradient(name, status, size, "", tuple(way))
        sound = (index for index, step in enumerate(way) if step.size is not None and _status(step.size) != status)
        at = max(sound, default=0)
        if status in ("vanishing", "exploding"):
            reason, worst = self._drift(way, nodes, status == "exploding")
            if worst is not None:
                return Gradient(name, status, size, reason, tuple(way), worst)
            mark = "falls below 1e-6 here" if status == "vanishing" else "passes 1e6 here"
            return Gradient(name, status, size, reason, tuple(way), at, mark)
        if status == "nan":
            reason = f"it stops being finite in the backward of {history.title(nodes[at])}"
        elif at + 1 < len(nodes) and walk.cancels_at(nodes[at + 1]):
            reason = "the parts of the gradient cancel each other"
        else:
            reason = f"it becomes zero in the backward of {history.title(nodes[at])}"
        return Gradient(name, status, size, reason, tuple(way), at)

    def _drift(self, way: Sequence[Step], nodes: Sequence[int], grows: bool) -> tuple[str, int | None]:
        """Blame one step if it accounts for half of the change, and otherwise the kind of operation that does most."""
        sizes = [step.size for step in way]
        changes = {
            index: (math.log10(after) - math.log10(before)) * (1 if grows else -1)
            for index, (before, after) in enumerate(pairwise(sizes))
            if before and after and math.isfinite(before) and math.isfinite(after)
        }
        verb = "grows" if grows else "shrinks"
        total = sum(changes.values())
        worst = max(changes, key=changes.__getitem__, default=None)
        if worst is None:
            return f"it {verb} on its way", None
        if changes[worst] >= total / 2:
            culprit = self.history.title(nodes[worst])
            return f"it {verb} about 1e{round(changes[worst])} times in the backward of {culprit}", worst
        shares: dict[str, float] = {}
        for index, change in changes.items():
            shares[way[index].operation] = shares.get(way[index].operation, 0) + change
        kind = max(shares, key=shares.__getitem__)
        return f"it {verb} step by step, most of all in the {kind} operations", None

    def _step(self, walk: Walk, node: int) -> Step:
        if node not in self._steps:
            history = self.history
            name = history.name(node)
            self._steps[node] = Step(history.operation(node), name, history.shape(node), walk.entering.get(node))
        return self._steps[node]


def _status(size: float) -> Status:
    if not math.isfinite(size):
        return "nan"
    if size == 0:
        return "zero"
    if size < _FAINT:
        return "vanishing"
    if size > _HUGE:
        return "exploding"
    return "ok"


def _is_number(tensor: Tensor) -> bool:
    return not tensor.is_nested and tensor.numel() == 1 and not tensor.is_complex()


def _measured(tensor: Tensor) -> Tensor:
    """The tensor whose node stands for this one's. A base serves only if its elements are the view's."""
    source = histories.stand_in(tensor)
    if source is tensor:
        return tensor
    alike = source.dtype == tensor.dtype and not source.is_nested and not tensor.is_nested and source.numel()
    return source if alike else tensor


def _places(tensor: Tensor) -> Tensor:
    """Where each element lies in the tensor's memory."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return torch.arange(count, device=tensor.device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

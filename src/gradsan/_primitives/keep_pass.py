"""What happens when a backward pass reaches a kept tensor. `keep` describes the arrangement.

Every reference here points upstream, or is weak, so dropping the kept tensors frees their graph
without the garbage collector.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge, Node
from torch.utils.weak import TensorWeakRef

from gradsan._model.errors import Error, error_in
from gradsan._primitives import graphs, nests, tangents
from gradsan._primitives.replicas import Replica
from gradsan._primitives.stamps import Stamp
from gradsan._torch import engine, private

Gradients = list[Tensor | None]

_OWNERS = "gradsan.keep"  # Under this key, a node's metadata lists the calls of `keep` that hold it.
_BYPASSED = (
    "gradsan.keep: this backward pass reaches a tensor inside a kept graph directly, where it would miss the "
    "gradient through the kept tensors or free their graph. Keep that tensor in the same call and use the "
    "results from then on, as in `features, positions = gradsan.keep(features, positions)`"
)

# Hooks are muted for all threads, so only one may be inside a kept graph.
_lock = threading.RLock()


def _refuse_target(gradient: Tensor | None) -> None:
    """Runs when an outer pass comes to a kept node. If the pass stops here, it wants this gradient."""
    node = engine.current_node()
    onward = [child for child, _ in node.next_functions if child is not None]
    if any(owner() for owner in engine.metadata(node)[_OWNERS]) and not any(map(engine.fate, onward)):
        raise RuntimeError(_BYPASSED)


_tripwire = engine.SharedHook(_refuse_target)


class Kept:
    """What the tensors of one call of `keep` share."""

    def __init__(self, has_custom_functions: bool) -> None:
        self.has_custom_functions = has_custom_functions
        self._passes: weakref.WeakValueDictionary[int, Pass] = weakref.WeakValueDictionary()

    def guard(self, nodes: list[Node]) -> None:
        for node in nodes:
            metadata = engine.metadata(node)
            if _OWNERS not in metadata:
                _tripwire.attach(node)
            metadata[_OWNERS] = (weakref.ref(self), *(owner for owner in metadata.get(_OWNERS, ()) if owner()))

    def current_pass(self) -> Pass:
        with _lock:
            state = self._passes.get(private.current_pass())
            if state is None:
                state = self._passes[private.current_pass()] = Pass()
                engine.hold_during_pass(state)
            return state


@dataclasses.dataclass(eq=False)
class End:
    """Where gradients leave a kept graph: a leaf, which has a `stamp`, or a kept tensor, which has a `root`."""

    edge: GradientEdge
    inner: Tensor
    outer: Tensor
    stamp: Stamp | None = None
    root: Root | None = None
    replica: Replica | None = None

    def __post_init__(self) -> None:
        self._outer_node = self.outer.grad_fn or self.edge.node

    def fate(self) -> engine.Fate:
        return engine.fate(self._outer_node)


@dataclasses.dataclass(eq=False)
class Gate:
    """Ends that the same kept tensors lead to, and that one node of the outer graph serves."""

    kept: Kept
    ends: list[End]
    blank: Tensor  # An empty tensor, which is a token's value and its gradient.


class Root:
    """A kept tensor, as it is inside the kept graph."""

    def __init__(self, kept: Kept, tensor: Tensor) -> None:
        self.kept = kept
        # A view keeps its history even if the program calls `detach_` on the original.
        self.tensor = tensor.view_as(tensor) if tensor.layout == torch.strided else tensor
        self.stamp = Stamp(tensor)
        self.gates: dict[Gate, Tensor] = {}  # Each gate comes with its token.
        self.nodes: list[list[Node]] = []
        self._output: TensorWeakRef | None = None

    def output(self) -> Tensor:
        """The tensor that stands for this one outside, made anew if it is gone."""
        output: Tensor | None = self._output() if self._output else None
        if output is None or getattr(output.grad_fn, "root", None) is not self:
            output = KeepOutput.apply(self, self._dual(), *self.gates.values())  # type: ignore[no-untyped-call]
            self._output = TensorWeakRef(output)
        assert output is not None
        return output

    def _dual(self) -> Tensor | None:
        """Some tensor with a tangent, if this one has a tangent: only then does torch call a Function's `jvp`."""
        if tangents.of(self.tensor) is None:
            return None
        dual: Tensor = forward_ad.make_dual(torch.zeros((), device="cpu"), torch.zeros((), device="cpu"))
        return dual


class Job(NamedTuple):
    """Gradients on their way into a kept graph, or into a graph of its derivatives."""

    roots: list[Root]
    outputs: list[Tensor]
    gradients: list[Tensor]
    proxies: list[tuple[Tensor, Tensor]]  # Leaves of a graph of derivatives, each with the outer tensor it stands for.


class Pass:
    """The work of one outer backward pass on the tensors of one call of `keep`."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self._results: dict[End, Tensor] = {}
        self._checked: set[object] = set()
        self._wanted: dict[Gate, list[End]] = {}

    def wanted(self, roots: Sequence[Root]) -> list[End]:
        """The ends of `roots` whose gradients this pass needs."""
        ends = []
        for gate, token in _gates(roots).items():
            if gate not in self._wanted:
                self._wanted[gate] = _wanted_ends(gate, token)
            ends += self._wanted[gate]
        return ends

    def check(self, roots: Sequence[Root]) -> None:
        """Raise unless everything upstream of `roots` can give this pass an exact gradient."""
        stack = list(roots)
        while stack:
            root = stack.pop()
            if not self._first(root):
                continue
            for group in root.nodes:
                if self._first(id(group)):
                    _refuse_direct_use(group)
            for gate in filter(self._first, root.gates):
                for end in gate.ends:
                    if end.root:
                        stack.append(end.root)
                    elif end.stamp and (change := end.stamp.change()):
                        raise RuntimeError(_stale(end, change, bool(end.fate())))
                    elif end.replica and end.fate() is engine.Fate.REACHED:
                        end.replica.admit()
            if change := root.stamp.change():
                raise RuntimeError(
                    f"gradsan.keep: {nests.described(root.tensor)} was {change} after it was kept. Change a "
                    "clone of it, or recompute it and keep the new one"
                )

    def _first(self, thing: object) -> bool:
        """Whether this pass has not checked `thing` before. From now on it has."""
        new = thing not in self._checked
        self._checked.add(thing)
        return new

    def collect(self, gate: Gate) -> Gradients:
        """The gradients of a gate's ends, after taking all waiting jobs through the kept graph."""
        jobs, self.jobs = self.jobs, []
        ends = self.wanted([root for job in jobs for root in job.roots])
        if ends:
            with _stopping_at(ends):
                gradients = _differentiate(jobs, [end.edge for end in ends])
            for end, gradient in zip(ends, gradients, strict=True):
                if gradient is not None:
                    self._results[end] = self._results[end] + gradient if end in self._results else gradient
        return [self._results.pop(end, None) for end in gate.ends]


def _wanted_ends(gate: Gate, token: Tensor) -> list[End]:
    # Asking about a gate is cheaper than asking about a leaf, and often settles it.
    if token.grad_fn is None or not engine.fate(token.grad_fn):
        return []
    if len(gate.ends) == 1:
        return gate.ends
    return [end for end in gate.ends if end.fate()]


def _refuse_direct_use(nodes: list[Node]) -> None:
    """Raise if the outer pass itself runs one of these kept nodes, where that would free it or miss a gradient."""
    for node in nodes:
        if engine.fate(node) and (engine.pass_has_targets() or engine.saves_tensors(node)):
            raise RuntimeError(_BYPASSED)


def _stale(end: End, change: str, wanted: bool) -> str:
    if wanted:
        advice = (
            "This pass asks for its gradient: recompute the kept tensors after each update. If it is not meant to be "
            "trained through them, detach them (gradsan.detach) in place of keeping them"
        )
    else:
        advice = (
            "Recompute the kept tensors after each update: detaching them would cut the gradient that this pass "
            "asks for"
        )
    return f"gradsan.keep: the kept tensors came from {nests.described(end.inner)} that was {change} since. {advice}"


def _gates(roots: Sequence[Root]) -> dict[Gate, Tensor]:
    return {gate: token for root in roots for gate, token in root.gates.items()}


def _without(slot: int, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return (*gradients[:slot], None, *gradients[slot + 1 :])


@contextlib.contextmanager
def _stopping_at(ends: list[End]) -> Iterator[None]:
    """Let an inner pass read the gradients of `ends` and leave no trace: the outer pass carries them on."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(engine.muted(private.hooks_of(end.inner) for end in ends))
        for end in ends:
            if end.root:
                handle = end.edge.node.register_prehook(functools.partial(_without, end.edge.output_nr))
                undo.callback(handle.remove)
                if end.inner.retains_grad:
                    undo.callback(setattr, end.inner, "grad", end.inner.grad)
        yield


def _grad(outputs: list[Tensor], targets: Sequence[Any], gradients: list[Tensor]) -> Gradients:
    # The inner pass runs in this thread, so the thread cannot take up another gate while this one is unfinished.
    with _lock, engine.muted([_tripwire.hooks]), torch.autograd.set_multithreading_enabled(False):
        try:
            results = torch.autograd.grad(
                outputs, targets, gradients, retain_graph=True, create_graph=torch.is_grad_enabled(), allow_unused=True
            )
            return list(results)
        except RuntimeError as error:
            if error_in(str(error)) is Error.FREED:
                raise RuntimeError(
                    "gradsan.keep: the kept graph has been freed, by a backward pass before keep or through the "
                    "original tensors. Call keep first, and use only what it returns: `y = gradsan.keep(y)`"
                ) from error
            if error_in(str(error)) is Error.OVERWRITTEN:
                raise RuntimeError(
                    "gradsan.keep: a value that the kept graph saved was changed in place. Recompute the kept "
                    "tensors after each change, or detach them (gradsan.detach) if no gradient should pass"
                ) from error
            raise


def _differentiate(jobs: list[Job], targets: Sequence[Any]) -> Gradients:
    """The gradients of `targets`. Under create_graph their graph points into the kept one, so it is hidden too."""
    outputs = [output for job in jobs for output in job.outputs]
    gradients = [gradient for job in jobs for gradient in job.gradients]
    if not torch.is_grad_enabled():
        return _grad(outputs, targets, gradients)

    graphs.refuse_batched("keep", gradients)
    seeds = [gradient.detach().requires_grad_() if gradient.requires_grad else gradient for gradient in gradients]
    proxies = [pair for job in jobs for pair in job.proxies]
    proxies += [(seed, gradient) for seed, gradient in zip(seeds, gradients, strict=True) if seed.requires_grad]
    results = _grad(outputs, targets, seeds)
    if tangents.on_any([*gradients, *results]):
        raise RuntimeError(
            "gradsan.keep cannot build the graph of a gradient that has a forward-mode tangent: leave out "
            "create_graph=True, or recompute the kept tensors in place of keeping them"
        )
    live = {index: result for index, result in enumerate(results) if result is not None and result.requires_grad}
    if live:
        roots = list(dict.fromkeys(root for job in jobs for root in job.roots))
        job = Job(roots, list(live.values()), [], proxies)
        hidden = KeepGradient.apply(job, *(outer for _, outer in proxies), *_gates(roots).values())  # type: ignore[no-untyped-call]
        for index, result in zip(live, hidden, strict=True):
            results[index] = result
    return results


class KeepOutput(torch.autograd.Function):
    """Stands for a kept tensor. Its backward hands the gradient to the `Pass`, and sends blanks on to the gates."""

    @staticmethod
    def forward(ctx: Any, root: Root, dual: Tensor | None, *tokens: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.root = root
        if dual is not None:
            # A tangent is laid out like its tensor, and that of an expanded tensor could not be written to.
            return root.tensor.clone()
        return root.tensor.detach()

    @staticmethod
    def jvp(ctx: Any, *ignored: Tensor | None) -> Tensor:
        """A blank tangent. `keep` fills it later, since the true one may depend on this very output."""
        return torch.zeros_like(ctx.root.tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        root: Root = ctx.root
        state = root.kept.current_pass()
        if gradient is not None and state.wanted([root]):
            state.check([root])
            with _lock:
                state.jobs.append(Job([root], [root.tensor], [gradient], []))
        return None, None, *(gate.blank for gate in root.gates)


class KeepGate(torch.autograd.Function):
    """Leads to a group of ends. Its backward takes the waiting gradients through the kept graph."""

    @staticmethod
    def forward(ctx: Any, gate: Gate, *ends: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gate = gate
        return gate.blank.detach()

    @staticmethod
    def backward(ctx: Any, token: Tensor | None) -> Any:
        gate: Gate = ctx.gate
        with _lock:
            return None, *gate.kept.current_pass().collect(gate)


class KeepGradient(torch.autograd.Function):
    """Stands for a graph of derivatives. That belongs to one step, so it is saved in the way that backward frees."""

    @staticmethod
    def forward(ctx: Any, job: Job, *outer_and_tokens: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.roots = job.roots
        ctx.save_for_backward(*job.outputs, *(tensor for pair in job.proxies for tensor in pair))
        return tuple(output.clone() for output in job.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        roots: list[Root] = ctx.roots
        saved, count = ctx.saved_tensors, len(gradients)
        # The outputs were saved first, and then each proxy followed by its outer tensor.
        proxies = list(zip(saved[count::2], saved[count + 1 :: 2], strict=True))
        used = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        job = Job(roots, [saved[index] for index in used], list(used.values()), proxies)
        results: dict[int, Tensor | None] = {}
        if used:
            state = roots[0].kept.current_pass()
            state.check(roots)
            if roots[0].kept.has_custom_functions and graphs.is_once_differentiable(job.outputs):
                raise RuntimeError(
                    "gradsan.keep: this pass needs a second derivative of the kept graph, which holds a function "
                    "marked once_differentiable. For the training of forces, gradsan.linearize needs none"
                )
            # The step's own graph waits for these. The rest joins whatever else enters the kept graph.
            wanted = [index for index in range(len(proxies)) if engine.fate(ctx.next_functions[index][0])]
            if wanted:
                results = dict(zip(wanted, _differentiate([job], [proxies[index][0] for index in wanted]), strict=True))
            if state.wanted(roots):
                with _lock:
                    state.jobs.append(job)
        return None, *map(results.get, range(len(proxies))), *(gate.blank for gate in _gates(roots))

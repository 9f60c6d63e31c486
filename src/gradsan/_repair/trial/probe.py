"""Measure a running program: each pass's loss, and the gradients that each leaf is given."""

from __future__ import annotations

import functools
import math
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradsan._repair.trial.record import Gradient, Pass, Run, Stack, Track
from gradsan._watch import private, tensors
from gradsan._watch.clock import Clock
from gradsan._watch.dates import Dates
from gradsan._watch.graph import Graph
from gradsan._watch.origins import Origins
from gradsan._watch.sites import Site, Sites

_SAMPLE = 4096
_MOST_TRACKS = 20_000


class Probe:
    def __init__(self, run: Run, sites: Sites, retain: bool, before_pass: Callable[[int], None]) -> None:
        """`before_pass` is told the iteration, and may end the process. `retain` makes every pass keep its graph."""
        self._run, self._sites, self._retain, self._before_pass = run, sites, retain, before_pass
        self._known: dict[int, tuple[tensors.Ref, Track]] = {}
        self._alike: Counter[object] = Counter()
        self._last: dict[Site, tuple[int, int]] = {}  # for each call: its latest turn, and the node count then
        self._stacks: dict[Site, Stack] = {}
        self._depth = self._closings = self._turn_start = 0
        self._closed_at: dict[Site, int] = {}
        self._clock = Clock()
        self._dates = Dates(self._clock, Origins())
        self._horizon: dict[Site, int] = {}  # the node count at its last pass in an earlier iteration

    def install(self) -> None:
        engine = getattr(torch.autograd, private.ENGINE_DOOR)
        setattr(torch.autograd, private.ENGINE_DOOR, functools.partial(self._engine, engine))
        add_group = Optimizer.add_param_group

        def add_param_group(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
            add_group(optimizer, param_group)
            with private.unobserved():
                self._parameters(optimizer)

        Optimizer.add_param_group = add_param_group  # type: ignore[assignment,method-assign]
        for register, after in ((register_optimizer_step_pre_hook, False), (register_optimizer_step_post_hook, True)):
            register(functools.partial(self._stepping, after))
        private.hide_from_compiler(Probe._stepping.__code__)
        private.hide_from_compiler(Probe._engine.__code__)

    def track_of(self, tensor: Tensor) -> Track | None:
        ref, track = self._known.get(id(tensor), (None, None))
        if ref is not None and ref.get() is tensor:
            return track
        if len(self._run.tracks) >= _MOST_TRACKS or torch.nn.parameter.is_lazy(tensor):
            return None
        mark = measure(tensor, 0)
        look = (tuple(tensor.shape), f"{mark.norm:.5g} {mark.projection:.5g}" if mark else "")
        self._alike[look] += 1
        track = self._run.tracks[*look, self._alike[look]] = Track(born=len(self._run.passes))
        self._known[id(tensor)] = tensors.Ref(tensor), track
        return track

    def _engine(self, engine: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._retain:
            args = (args[0], True, *args[2:])
        if self._depth or private.transforming():
            self._run.transformed |= not self._depth
            return engine(outputs, *args, **kwargs)
        creates, fills_grad = bool(args[2]), bool(kwargs.get("accumulate_grad", True))
        with private.unobserved():
            roots = tensors.tensors_in(outputs)
            graph = self._dates.graph(root.grad_fn for root in roots)
            self._dates.mend(graph)
            leaves = self._begin(roots, graph, partial=creates and not fills_grad, everything=not args[3])
        self._depth += 1
        try:
            results = engine(outputs, *args, **kwargs)
        finally:
            self._depth -= 1
        with private.unobserved():
            if creates:
                derivatives = [leaf.grad for leaf in graph.leaves.values()] if fills_grad else results
                self._dates.derivatives_built(outputs, tensors.tensors_in(derivatives), graph)
            if fills_grad:
                self._filled(leaves)
            else:
                self._run.derivatives += filter(None, (measure(one, len(self._run.passes)) for one in results))
        return results

    def _begin(self, roots: list[Tensor], graph: Graph, partial: bool, everything: bool) -> list[tuple[Tensor, Track]]:
        run, site = self._run, self._sites.here(sys._getframe())
        turn, seq = self._last.get(site, (-1, -1))
        # Derivatives taken one after another for one loss belong to one iteration.
        continues = partial and self._closed_at.get(site) == self._closings
        new_turn = not run.turns or (turn == run.turns and not continues)
        self._before_pass(run.turns + new_turn)
        if new_turn:
            run.turns, self._turn_start = run.turns + 1, len(run.passes)
        self._closings += not partial
        self._closed_at[site], self._last[site] = self._closings, (run.turns, self._clock.now())
        seq = self._horizon[site] = self._horizon[site] if continues else seq
        values = [values for root in roots if (values := tensors.values_of(root)) is not None]
        loss = sum(float(value.cpu().double().sum()) for value in values)  # not every device has float64
        old = any(graph.seq[node] < seq for node in graph.inner)
        leaves = [(leaf, track) for leaf in graph.leaves.values() if (track := self.track_of(leaf))]
        for _, track in leaves if everything else ():
            track.reached = len(run.passes)
        run.passes.append(Pass(self._stack(site), run.turns, loss, old))
        return leaves

    def _filled(self, leaves: list[tuple[Tensor, Track]]) -> None:
        """Without an optimizer to say when a gradient is complete, take the last one of each iteration."""
        for leaf, track in leaves:
            if not track.held and (gradient := measure(leaf.grad, len(self._run.passes))):
                if track.gradients and track.gradients[-1].passes > self._turn_start:
                    track.gradients.pop()
                track.gradients.append(gradient)

    def _parameters(self, optimizer: Optimizer) -> list[tuple[Tensor, Track]]:
        given = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        found = [(parameter, track) for parameter in given if (track := self.track_of(parameter))]
        for _, track in found:
            track.held = True
        return found

    def _stepping(self, after: bool, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """With a closure, the gradients are there only after the step."""
        if torch.compiler.is_compiling() or after != any(map(callable, (*args[1:], *kwargs.values()))):
            return
        run = self._run
        with private.unobserved():
            for parameter, track in self._parameters(optimizer):
                track.stepped = len(run.passes)
                if parameter.is_leaf and (gradient := measure(parameter.grad, len(run.passes))):
                    track.gradients.append(gradient)
        self._closings += 1
        run.steps.append(self._stack(self._sites.here(sys._getframe())))

    def _stack(self, site: Site) -> Stack:
        if site not in self._stacks:
            self._stacks[site] = tuple(
                (spot.code.co_filename, (spot.line, spot.column or 0, spot.end_line or spot.line, spot.end_column or 0))
                for spot in site.spots
            )
        return self._stacks[site]


def measure(tensor: Tensor | None, passes: int) -> Gradient | None:
    """The norm, and the product with a fixed direction, which also tells signs and places apart."""
    if tensor is None:
        return None
    values = tensors.values_of(tensor.to_dense() if tensor.is_sparse else tensor)
    if values is None or not values.is_floating_point():
        return Gradient(passes, math.nan, math.nan, 0.0)
    precision = torch.finfo(values.dtype).eps
    flat = values.reshape(-1)
    norm = float(torch.linalg.vector_norm(flat if precision < 1e-4 else flat.float()))
    sample = flat[:: len(flat) // _SAMPLE + 1].cpu().double()
    return Gradient(passes, norm, float(sample @ _direction(len(sample))), precision)


@functools.lru_cache(maxsize=512)
def _direction(length: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(1, length + 1, dtype=torch.float64, device="cpu").square().cos()

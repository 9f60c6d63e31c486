"""In watched iterations, compare what a checkpoint recomputes with what it computed first.

None of the program's code is run an extra time. The comparisons stay on their device, and are read once after the pass.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._kinds.recompute_mismatch import OtherValues
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Failure
from gradsan._model.observer import Observer
from gradsan._model.sites import Site
from gradsan._ownership.code import is_ours, is_torch
from gradsan._source import syntax
from gradsan._torch import functions, private
from gradsan._watch import imports, patches, relay, samples, saved_again, tensors
from gradsan._watch.monitor import monitors
from gradsan._watch.recorder import Recorder
from gradsan._watch.samples import Sample

Function = Callable[..., Any]

_MOST_CALLS = 2  # of one checkpoint, from one pass to the next
_MOST_SAMPLES = 64  # in one call
# A term that needs no gradient, such as noise, may be added to a result without harm, and these may follow it.
_SUMS = ("AddBackward", "SubBackward")
_RESHAPES = ("ViewBackward", "UnsafeViewBackward", "CloneBackward", "ToCopyBackward")


@dataclass(eq=False)
class _Call:
    observer: Recomputations
    site: Site
    updates: int  # how many came before it
    samples: int = 0


class _First(NamedTuple):
    call: _Call
    sample: Sample
    saver: Site | None
    order: int  # among the samples of its call


class Recomputations(Observer):
    def __init__(self, recorder: Recorder, engine: Engine) -> None:
        self._recorder = recorder
        self._engine = engine
        self._calls: Counter[Site] = Counter()
        self._unread: list[tuple[_First, Tensor]] = []

    def new_call(self) -> _Call | None:
        site = self._recorder.sites.here(sys._getframe())
        self._calls[site] += 1
        return _Call(self, site, self._recorder.timeline.update_count) if self._calls[site] <= _MOST_CALLS else None

    def saved(self, call: _Call, tensor: Tensor) -> _First | None:
        """Of tensors without a graph only masks count. Others may be scratch space or running statistics."""
        is_mask = tensor.dtype == torch.bool or _is_in_dropout()
        if call.samples >= _MOST_SAMPLES or not (tensor.requires_grad or is_mask):
            return None
        call.samples += 1
        sample = samples.sample_of(tensor)
        saver = self._recorder.sites.here(sys._getframe())
        return None if sample is None else _First(call, sample, saver, call.samples)

    def compare(self, first: _First, tensor: Tensor) -> None:
        """Where weights have been stepped in between, that is the fault, and another kind's."""
        is_due = self._recorder.watching and first.call.updates == self._recorder.timeline.update_count
        if is_due and (second := samples.sample_of(tensor)) is not None:
            self._unread.append((first, samples.difference(first.sample, second)))

    def pass_failed(self, view: BackwardView, failure: Failure) -> None:
        self.window_closed()

    def window_closed(self) -> None:
        self._calls.clear()
        self._unread.clear()

    def pass_ended(self, view: BackwardView) -> None:
        if view.run.nested or not (self._calls or self._unread):
            return
        unread = sorted(self._unread, key=lambda pair: pair[0].order)
        self.window_closed()
        reported: set[Site] = set()
        for device in dict.fromkeys(share.device for _, share in unread):
            pairs = [(first, share) for first, share in unread if share.device == device]
            if not tensors.is_readable(pairs[0][1]):
                continue
            for (first, _), share in zip(pairs, torch.stack([share for _, share in pairs]).tolist(), strict=True):
                if share and first.call.site not in reported:
                    reported.add(first.call.site)
                    self._report(first, share, view.run.iteration)

    def _report(self, first: _First, difference: float, iteration: int) -> None:
        names = self._engine.evidence.names
        site = first.call.site
        function, keeps_random_state = None, True
        call = names.own_node(site)
        if isinstance(call, ast.Call) and syntax.last_word(call.func) == "checkpoint" and call.args:
            if isinstance(call.args[0], ast.Name | ast.Attribute):
                function = syntax.text(call.args[0])
            keeps_random_state = "preserve_rng_state=False" not in map(ast.unparse, call.keywords)
        facts = OtherValues(
            function=function,
            checkpoint=names.place(site),
            difference=difference,
            iteration=iteration,
            place=names.place(first.saver),
            keeps_random_state=keeps_random_state,
            is_traced=False,
        )
        self._engine.report(Diagnosis(facts, [site]))


def install(undo: contextlib.ExitStack) -> None:
    def patch(module: ModuleType) -> None:
        patches.patch(getattr(module, functions.CHECKPOINT_HOOKS, None), "__init__", _around_hooks, undo)
        patches.patch(module.CheckpointFunction, "forward", _around_forward, undo)

    if len(monitors) == 1:  # A watch inside another uses the outer one's patches.
        undo.callback(imports.when_imported(functions.CHECKPOINTS, patch))


def _guarded(function: Function, *args: Any) -> Any:
    return monitors[-1].guarded(function, *args) if monitors else None


def _new_call() -> _Call | None:
    recorder = monitors[-1].local_recorder()
    if recorder is None or not recorder.watching:
        return None
    observers = (observer for observer in recorder.engine.observers if isinstance(observer, Recomputations))
    return next((observer.new_call() for observer in observers), None)


def _around_hooks(original: Function) -> Function:
    def __init__(hooks: Any, *args: Any, **kwargs: Any) -> None:
        original(hooks, *args, **kwargs)
        if not torch.compiler.is_compiling() and (call := _guarded(_new_call)) is not None:
            saved = functools.partial(_guarded, call.observer.saved, call)
            saved_again.follow(hooks, saved, functools.partial(_guarded, call.observer.compare))

    return __init__


def _around_forward(original: Function) -> Function:
    """A reentrant checkpoint saves nothing in its first run, so its results are compared."""

    def forward(ctx: Any, *args: Any) -> Any:
        result = original(ctx, *args)
        if not torch.compiler.is_compiling() and (firsts := _guarded(_first_results, result)):
            ctx.run_function = functools.partial(_run_again, ctx.run_function, firsts)
        return result

    return forward


def _first_results(result: object) -> list[_First | None]:
    if (call := _new_call()) is None:
        return []
    found = map(samples.sample_of, tensors.tensors_in([result])[:_MOST_SAMPLES])
    return [None if sample is None else _First(call, sample, None, 0) for sample in found]


def _run_again(function: Function, firsts: list[_First | None], *args: Any) -> Any:
    result = relay.relay(sys._getframe(1))(function, args, {})
    _guarded(_compare_results, firsts, result)
    return result


def _compare_results(firsts: list[_First | None], result: object) -> None:
    for first, tensor in zip(firsts, tensors.tensors_in([result]), strict=False):
        if first is not None and tensor.requires_grad and not _ends_in_constant_term(tensors.node_of(tensor)):
            first.call.observer.compare(first, tensor)


def _ends_in_constant_term(root: private.RawNode | None) -> bool:
    nodes = [] if root is None else [root]
    for node in nodes:  # grows as it is read
        if node.name().startswith((*_SUMS, *_RESHAPES)):
            children = [child for child, _ in node.next_functions]
            if None in children:
                return True
            nodes += [child for child in children if child not in nodes]
    return False


def _is_in_dropout() -> bool:
    frame = sys._getframe()
    while frame.f_back is not None and is_ours(frame.f_code):
        frame = frame.f_back
    return "dropout" in frame.f_code.co_name and is_torch(frame.f_code.co_filename)

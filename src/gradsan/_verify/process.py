"""The trial in which `verify` runs the program: contained as those of `fix` are, and listened to."""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradsan import _settings
from gradsan._findings import Finding, Place
from gradsan._model.errors import Error, error_in
from gradsan._repair.trial.process import TrialProcess
from gradsan._repair.trial.record import Run
from gradsan._source.files import Source
from gradsan._torch import functions, private
from gradsan._verify import conclusions
from gradsan._verify.checkpoints import Checkpoints
from gradsan._verify.listener import FunctionListener
from gradsan._watch import patches, tensors
from gradsan._watch.sites import Sites


@dataclass
class VerifiedRun(Run):
    lines: list[str] = field(default_factory=list)  # what became of each function and checkpoint
    checks: list[dict[str, object]] = field(default_factory=list)  # the same, as data
    raised_by_autograd: bool = False


class VerifyingProcess(TrialProcess):
    run_type = VerifiedRun
    _run: VerifiedRun
    _listener: FunctionListener | None = None

    def _observe(self, floor: FrameType) -> None:
        plain_engine = getattr(torch.autograd, private.ENGINE_DOOR)
        super()._observe(floor)
        sites = Sites(floor)
        self._source = Source(sites.lines)
        self._checkpoints = Checkpoints(sites, lambda: self._run.iterations, self._own_work)
        self._listener = FunctionListener(sites, self._checkpoints, lambda: self._run.iterations, self._own_work)
        self._passes_running = 0
        self._checkpoints.install()
        functions.intercept_apply(self._listener.apply)
        patches.patch(torch.autograd.function.BackwardCFunction, "apply", self._listener.around_backward)
        patches.patch(torch.autograd, private.ENGINE_DOOR, functools.partial(self._around_engine, plain_engine))
        # Compiled code would hide its Functions and checkpoints.
        patches.run_eagerly(contextlib.ExitStack())

    def _around_engine(self, plain: Callable[..., Any], counted: Callable[..., Any]) -> Callable[..., Any]:
        def engine(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            listener = self._listener
            # A pass that a Function runs for itself is no iteration.
            if listener is None or self._passes_running or listener.is_inside_forward or os.getpid() != self._process:
                return plain(outputs, *args, **kwargs)
            with self._own_work():
                listener.pass_starts(tensors.tensors_in(outputs))
            self._passes_running += 1
            try:
                results = counted(outputs, *args, **kwargs)
                if not private.transforming():
                    with self._own_work(), self._checkpoints.paused():
                        listener.judge_calls()
            finally:
                self._passes_running -= 1
            return results

        return engine

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """A fault of ours ends the trial, and is not passed off as the program's."""
        try:
            with torch.no_grad(), functions.without_dispatch_modes():
                yield
        except Exception as fault:
            where = traceback.extract_tb(fault.__traceback__)[-1]
            place = f"{os.path.basename(where.filename)}:{where.lineno}"
            self._run.watch_failure = f"a fault in gradsan ({type(fault).__name__}: {fault}, at {place})"
            if os.environ.get("GRADSAN_RAISE"):
                self._run.watch_failure += "\n" + traceback.format_exc()
            self._end("stopped")

    def _conclude(self, error: BaseException | None) -> None:
        if self._listener is None:
            return
        run = self._run
        run.raised_by_autograd = error is not None and error_in(str(error)) is not None
        if error_in(str(error)) is Error.RECOMPUTED_OTHERWISE and self._checkpoints.latest is not None:
            self._checkpoints.latest.refused()
        unseen = self._listener.unseen
        accounts = [one for one in self._listener.accounts.values() if one.tests or one.name not in unseen]
        results = [conclusions.of_function(account, self._source, self._is_held) for account in accounts]
        results += conclusions.of_checkpoints(self._checkpoints.accounts.values(), self._source)
        results += [conclusions.of_unseen(name, why) for name, why in unseen.items()]
        findings = [result.finding for result in results if result.finding is not None]
        run.findings = list(filter(self._is_wanted, findings))
        run.checks = [result.check for result in results]
        run.lines = conclusions.closing_lines(results)

    def _is_held(self, leaf: Tensor) -> bool:
        history = self._probe.history_of(leaf)
        return history is not None and history.held and history.stepped >= 0

    def _is_wanted(self, finding: Finding) -> bool:
        def comments_of(place: Place) -> dict[int, frozenset[str]]:
            file = self._source.files.get((place.file, place.cell), place.file)
            return _settings.ignore_comments("".join(self._source.lines(file)), place.file)[0]

        return self._settings.wants(finding) and not _settings.is_silenced(finding, comments_of)

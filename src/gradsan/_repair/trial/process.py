"""What the child process of one trial does, from the fork to `os._exit`."""

from __future__ import annotations

import ast
import atexit
import contextlib
import importlib.machinery
import importlib.util
import io
import linecache
import os
import pickle
import signal
import sys
import time
import traceback
from types import CodeType, FrameType
from typing import NamedTuple, NoReturn

import torch

from gradsan import _program
from gradsan._errors import UsageError
from gradsan._findings import Finding
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Failure, Leaf
from gradsan._model.observer import Observer
from gradsan._ownership.code import is_library
from gradsan._repair.trial import seeding
from gradsan._repair.trial.containment import Containment
from gradsan._repair.trial.probe import Probe
from gradsan._repair.trial.progress import SharedCounter
from gradsan._repair.trial.record import Ending, LeafHistory, Plan, Run
from gradsan._repair.trial.values import ValueRecorder
from gradsan._session.session import Session
from gradsan._settings import Settings
from gradsan._source import syntax
from gradsan._source.naming import Naming
from gradsan._torch import private
from gradsan._watch.sites import Sites

# These files in the scratch folder hold the pickled `Run` and the program's standard error.
RESULT = "result"
ERRORS = "errors"
# A trial whose time is up stops at its next backward pass. If none comes within this long, an alarm stops it.
GRACE_SECONDS = 2.0
# A run goes on this far past its first warning, since a rule may yet withdraw that, or a graver fault may show.
_ITERATIONS_AFTER_WARNING = 45


class _Moment(NamedTuple):
    """How far the program had come."""

    passes: int
    iterations: int


class TrialProcess(Observer):
    def __init__(
        self, program: _program.Program, settings: Settings, plan: Plan, scratch: str, counter: SharedCounter
    ) -> None:
        self._program = program
        self._settings = settings
        self._plan = plan
        self._scratch = scratch
        self._counter = counter
        self._run = Run()
        self._start = time.monotonic()
        self._containment = Containment(scratch)
        self._values = ValueRecorder(plan.questions, self._run.answers) if plan.questions else None
        self._session: Session | None = None
        self._first_seen: dict[object, _Moment] = {}  # for each error or warning that still stands
        self._leaves: dict[Leaf, LeafHistory] = {}
        self._in_eval_mode: set[int] = set()  # the ids of the parameters of modules in evaluation mode

    def main(self) -> NoReturn:
        try:
            self._isolate()
            self._prepare(sys._getframe())
            self._execute()
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(1)

    def _isolate(self) -> None:
        """Cut this process off from the parent's terminal, signals, exit handlers and files."""
        self._process = os.getpid()
        os.setsid()
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        atexit._clear()
        null = os.open(os.devnull, os.O_RDWR)
        errors = os.open(os.path.join(self._scratch, ERRORS), os.O_WRONLY | os.O_CREAT)
        os.dup2(null, 0)
        os.dup2(null, 1)
        os.dup2(errors, 2)
        signal.signal(signal.SIGALRM, lambda number, frame: self._end("timed out"))
        signal.setitimer(signal.ITIMER_REAL, self._plan.seconds + GRACE_SECONDS)
        self._containment.install()

    def _prepare(self, floor: FrameType) -> None:
        plan = self._plan
        seeding.fix_seeds(plan.seeds, self._run.seeds)
        self._hook_imports()
        self._program.prepare()
        self._probe = Probe(self._run, Sites(floor), plan.reference, self._before_pass)
        if plan.reference:
            self._hooks = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda t: t)
            self._hooks.__enter__()
        if plan.watch:
            session = self._session = Session(self._settings, floor, steps=plan.steps, quiet=True)
            session.listeners.append(self._findings_changed)
            session.start()
            self._hook_modes()
            if session.monitor is not None:
                session.monitor.recorder().engine.add([self])
        # The probe is installed last, so that it wraps the watcher and a trial stops between passes.
        self._probe.install()

    def _execute(self) -> None:
        try:
            code, main = self._program.load()
            if not self._program.is_module and os.path.isfile(self._program.target):
                code = self._compile(code.co_filename)
            if self._session is not None:
                self._session.namespaces.append(vars(main))
            exec(code, vars(main))
        except BaseException as error:
            if os.getpid() != self._process:
                os._exit(1)  # This is a process that the program has forked, and it must not write a result.
            if not isinstance(error, SystemExit) or error.code not in (0, None):
                self._end("raised", error)
        with contextlib.suppress(Exception):
            _program.wind_down()
        self._end("finished")

    def _hook_imports(self) -> None:
        """Have the user's modules, and any edited library, imported from the trial's sources."""
        loader = importlib.machinery.SourceFileLoader
        original = loader.get_code
        wanted = {*self._plan.sources, *(question.file for question in self._plan.questions)}

        def get_code(instance: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
            path = os.fspath(instance.path)
            if is_library(path) and os.path.realpath(path) not in wanted:
                return original(instance, name)
            return self._compile(path)

        loader.get_code = get_code  # type: ignore[assignment,method-assign]

    def _hook_modes(self) -> None:
        """Keep note of which parameters belong to modules in evaluation mode."""
        original = torch.nn.Module.train

        def train(module: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
            own = map(id, torch.nn.Module.parameters(module, recurse=False))
            if mode:
                self._in_eval_mode.difference_update(own)
            else:
                self._in_eval_mode.update(own)
            return original(module, mode)

        torch.nn.Module.train = train  # type: ignore[assignment,method-assign]

    def _compile(self, path: str) -> CodeType:
        """Compile the text that stands in for the file, and have tracebacks and the rules read the same."""
        real = os.path.realpath(path)
        data = self._plan.sources.get(real)
        if data is None:
            with io.open_code(path) as file:
                data = file.read()
        tree = syntax.quietly(lambda: ast.parse(data, path))
        self._run.sources[real] = data
        lines = io.StringIO(importlib.util.decode_source(data)).readlines()
        # Without a modification time, linecache never checks this entry against the real file.
        linecache.cache[path] = (len(data), None, lines, path)
        if self._values is not None:
            tree = self._values.instrument(real, tree)
        return compile(tree, path, "exec", dont_inherit=True)

    def pass_starts(self, view: BackwardView) -> None:
        for leaf in view.leaves.values():
            if leaf in self._leaves:
                continue
            tensor = leaf.handle.get()
            history = self._probe.history_of(tensor)
            if history is not None:
                self._leaves[leaf] = history
                history.constant = not leaf.parameter or id(tensor) in self._in_eval_mode

    def pass_failed(self, view: BackwardView, failure: Failure) -> None:
        self.pass_starts(view)

    def _findings_changed(self) -> None:
        entries = self._session.finding_store.entries() if self._session else []
        now = _Moment(len(self._run.passes), self._run.iterations)
        alarms = [_identity(entry.finding) for entry in entries if entry.finding.severity != "advice"]
        self._first_seen = {key: self._first_seen.get(key, now) for key in alarms}

    def _before_pass(self, iteration: int) -> None:
        if os.getpid() != self._process:
            return
        self._counter.set(iteration)
        last = self._plan.iterations
        if last is None and self._first_seen:
            last = min(moment.iterations for moment in self._first_seen.values()) + _ITERATIONS_AFTER_WARNING
        if last is not None and iteration > last:
            self._end("stopped")
        if time.monotonic() - self._start > self._plan.seconds:
            self._end("timed out")

    def _end(self, ending: Ending, error: BaseException | None = None) -> NoReturn:
        try:
            signal.setitimer(signal.ITIMER_REAL, 0)
            run = self._run
            run.ending = ending
            run.seconds = time.monotonic() - self._start
            run.side_effects = self._containment.side_effects
            if error is not None:
                run.error = _described(error)
                if isinstance(error, Exception):
                    _program.print_exception(error)
                sys.stderr.flush()
            if self._session is not None:
                with private.unobserved():
                    self._conclude(self._session, error)
            staged = os.path.join(self._scratch, f"{RESULT}.part")
            with open(staged, "wb") as file:
                pickle.dump(run, file)
            os.replace(staged, os.path.join(self._scratch, RESULT))
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(0)

    def _conclude(self, session: Session, error: BaseException | None) -> None:
        """Finish the watch, and copy its findings and its names for the leaves into the run."""
        run = self._run
        monitor = session.monitor
        frames = session.sites.frames(sys._getframe())
        report = session.finish(error, frames, at_exit=True)
        run.findings = list(report.findings)
        entries = session.finding_store.entries()
        run.steps_asked = entries[0].diagnosis.steps() if entries else None
        now = _Moment(len(run.passes), run.iterations)
        run.found_after = [self._first_seen.get(_identity(finding), now).passes for finding in run.findings]
        run.explained = error is not None and any(
            entry.escaped or (entry.finding.severity == "error" and not entry.note) for entry in entries
        )
        if monitor is None or monitor.fault:
            run.watch_failure = "; ".join(report.notes)
            return
        names = Naming(session.source)
        for leaf, history in self._leaves.items():
            history.used = leaf.target or leaf.grad_read >= 0 or leaf.update is not None
            history.name = names.leaf(leaf)


def _identity(finding: Finding) -> object:
    """What stays the same about a finding while its wording and counts change."""
    if finding.location is None:
        return finding.kind
    return finding.kind, finding.location.file, finding.location.line


def _described(error: BaseException) -> str:
    if isinstance(error, UsageError):
        return str(error)
    text = str(error).strip().split("\n")[0]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__

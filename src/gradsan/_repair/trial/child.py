"""The life of one trial's process, from the fork to `os._exit`."""

from __future__ import annotations

import ast
import atexit
import contextlib
import importlib.machinery
import importlib.util
import io
import linecache
import mmap
import os
import pickle
import signal
import struct
import sys
import time
import traceback
import warnings
from types import CodeType, FrameType
from typing import NoReturn

import torch

from gradsan import _program
from gradsan._errors import UsageError
from gradsan._findings import Finding
from gradsan._repair.trial import seeding
from gradsan._repair.trial.containment import Containment
from gradsan._repair.trial.probe import Probe
from gradsan._repair.trial.record import Ending, Plan, Run, Track
from gradsan._repair.trial.survey import Survey
from gradsan._rules.naming import Naming
from gradsan._session import Session
from gradsan._settings import Settings
from gradsan._watch import private
from gradsan._watch.evidence import Leaf
from gradsan._watch.look import Look
from gradsan._watch.observer import Observer
from gradsan._watch.sites import Sites, is_library

RESULT, ERRORS = "result", "errors"  # files in the scratch folder
GRACE_SECONDS = 2.0  # for a program that calls no backward once its time is up
_TURNS_AFTER_WARNING = 45  # in which a rule may withdraw it, or a graver fault show


class Child(Observer):
    def __init__(
        self, program: _program.Program, settings: Settings, plan: Plan, scratch: str, meter: mmap.mmap
    ) -> None:
        """The iteration that the program has reached is kept in `meter`, which the parent shares."""
        self._program, self._plan, self._scratch, self._meter = program, plan, scratch, meter
        self._settings, self._run = settings, Run()
        self._start = time.monotonic()
        self._containment = Containment(scratch)
        self._survey = Survey(plan.questions, self._run.answers) if plan.questions else None
        self._session: Session | None = None
        self._found: dict[object, tuple[int, int]] = {}  # the passes and turns at which each finding came
        self._leaves: dict[Leaf, Track] = {}
        self._resting: set[int] = set()  # the parameters of modules in evaluation mode

    def live(self) -> NoReturn:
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
        self._process = os.getpid()
        os.setsid()
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        atexit._clear()
        null = os.open(os.devnull, os.O_RDWR)
        errors = os.open(os.path.join(self._scratch, ERRORS), os.O_WRONLY | os.O_CREAT)
        for stream, target in enumerate((null, null, errors)):
            os.dup2(target, stream)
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
                recorder = session.monitor.recorder()
                recorder.observers = [*recorder.observers, self]
        self._probe.install()  # around the watcher, so that a trial stops between passes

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
                os._exit(1)
            if not isinstance(error, SystemExit) or error.code not in (0, None):
                self._end("raised", error)
        with contextlib.suppress(Exception):
            _program.wind_down()
        self._end("finished")

    def _hook_imports(self) -> None:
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
        original = torch.nn.Module.train

        def train(module: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
            own = map(id, torch.nn.Module.parameters(module, recurse=False))
            (self._resting.difference_update if mode else self._resting.update)(own)
            return original(module, mode)

        torch.nn.Module.train = train  # type: ignore[assignment,method-assign]

    def _compile(self, path: str) -> CodeType:
        """Compile the text that stands in for the file, and have tracebacks and the rules read the same."""
        real = os.path.realpath(path)
        data = self._plan.sources.get(real)
        if data is None:
            with io.open_code(path) as file:
                data = file.read()
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(data, path)
        self._run.sources[real] = data
        linecache.cache[path] = len(data), None, io.StringIO(importlib.util.decode_source(data)).readlines(), path
        return compile(self._survey.instrument(real, tree) if self._survey else tree, path, "exec", dont_inherit=True)

    def pass_starts(self, look: Look) -> None:
        for node, leaf in look.leaves.items():
            if leaf not in self._leaves and (track := self._probe.track_of(look.graph.leaves[node])):
                self._leaves[leaf] = track
                track.constant = not leaf.parameter or id(look.graph.leaves[node]) in self._resting

    def pass_failed(self, look: Look, error: RuntimeError) -> None:
        self.pass_starts(look)

    def _findings_changed(self) -> None:
        entries = self._session.docket.entries() if self._session else []
        now = len(self._run.passes), self._run.turns
        alarms = [_identity(entry.finding) for entry in entries if entry.finding.severity != "advice"]
        self._found = {key: self._found.get(key, now) for key in alarms}

    def _before_pass(self, turn: int) -> None:
        if os.getpid() != self._process:
            return
        self._meter[:8] = struct.pack("q", turn)
        warned = min((turns for _, turns in self._found.values()), default=turn)
        if turn > (warned + _TURNS_AFTER_WARNING if self._plan.turns is None else self._plan.turns):
            self._end("stopped")
        if time.monotonic() - self._start > self._plan.seconds:
            self._end("timed out")

    def _end(self, ending: Ending, error: BaseException | None = None) -> NoReturn:
        try:
            signal.setitimer(signal.ITIMER_REAL, 0)
            run = self._run
            run.ending, run.seconds, run.escapes = ending, time.monotonic() - self._start, self._containment.escapes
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
        run, monitor = self._run, session.monitor
        frames = session.sites.frames(sys._getframe())
        report = session.finish(error, frames, at_exit=True)
        run.findings = list(report.findings)
        run.found_after = [self._found.get(_identity(finding), (len(run.passes),))[0] for finding in run.findings]
        run.explained = error is not None and any(
            entry.escaped or (entry.finding.severity == "error" and not entry.note)
            for entry in session.docket.entries()
        )
        if monitor is None or monitor.fault:
            run.blind = "; ".join(report.notes)
            return
        names = Naming(monitor.recorders[0])
        for leaf, track in self._leaves.items():
            track.used = leaf.target or leaf.grad_read >= 0 or leaf.update is not None
            track.name = names.leaf(leaf)


def _identity(finding: Finding) -> object:
    return finding.kind, finding.location and (finding.location.file, finding.location.line)


def _described(error: BaseException) -> str:
    if isinstance(error, UsageError):
        return str(error)
    text = str(error).strip().split("\n")[0]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__

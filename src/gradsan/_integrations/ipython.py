"""`%load_ext gradsan`, which watches every cell from then on, and the `%gradsan` magic."""

from __future__ import annotations

import sys
import threading
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from IPython import version_info
from IPython.core.error import UsageError as MagicError

from gradsan import _settings
from gradsan._engine.engine import Engine
from gradsan._errors import UsageError
from gradsan._findings import Finding, Place
from gradsan._integrations.cells import CellCompiler
from gradsan._model import schedule
from gradsan._model.events import CellRun
from gradsan._report import terminal
from gradsan._session.session import Session

if TYPE_CHECKING:
    from gradsan._watch.recorder import Recorder

_MOST_RUNS = 5000
_PRINTS_NOTES = version_info >= (8, 18)  # those of an exception, beneath its traceback
_loaded: list[_NotebookSession] = []


def load_ipython_extension(shell: Any) -> None:
    if not _loaded:
        try:
            _loaded.append(_NotebookSession(shell))
        except UsageError as error:
            raise MagicError(str(error)) from None
        _loaded[0].load()


def unload_ipython_extension(shell: Any) -> None:
    while _loaded:
        _loaded.pop().unload()


class _NotebookSession(Session):
    """Evidence lasts from cell to cell. Findings belong to the run of a cell, as the next may have the repair."""

    def __init__(self, shell: Any) -> None:
        super().__init__(_settings.load(Path.cwd()), None, hosts=("IPython",), closer="%gradsan every-step")
        self._shell = shell
        self._compiler = CellCompiler(shell, self, "notebook")
        self._latest: list[Finding] = []
        self._keeps_latest = self._concluding = False
        self._leaks: set[Place | None] = set()
        self._passes = 0
        self._watched_error = False
        self.namespaces.append(shell.user_ns)

    def _engine_for(self, recorder: Recorder) -> Engine:
        """torch may be imported in the middle of a cell, whose run must be on the timeline all the same."""
        if self._compiler.run is not None and threading.current_thread() is threading.main_thread():
            recorder.timeline.cell_runs.append(self._compiler.run)
        return super()._engine_for(recorder)

    def load(self) -> None:
        self.start()
        self._shell.events.register("pre_run_cell", self._before_cell)
        self._shell.events.register("post_run_cell", self._after_cell)
        self._shell.register_magic_function(self.gradsan, magic_name="gradsan")
        self._before_cell(None)
        greeting = "watching every cell from now on"
        if self._unwatched_error() is not None:
            greeting += "; `%gradsan` explains the last error"
        self._tell(greeting)

    def unload(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        self._shell.magics_manager.magics["line"].pop("gradsan", None)
        self._compiler.remove()
        self.finish()

    def gradsan(self, line: str) -> None:
        """Show the latest findings again, or explain an error from before `%load_ext gradsan`.

        `%gradsan every-step` watches every iteration closely, which is slower; `%gradsan every-step off` ends that.
        """
        words = line.partition("#")[0].split()
        if words in (["every-step"], ["every-step", "off"]):
            self._watch_every_step(len(words) == 1)
        elif words:
            raise MagicError("the forms are `%gradsan`, `%gradsan every-step` and `%gradsan every-step off`")
        else:
            self._report_latest()

    def _watch_every_step(self, on: bool) -> None:
        self.settings = replace(self.settings, every_step=on)
        if self.monitor is not None:
            self.monitor.every_step = on
            for recorder in self.monitor.recorders:
                recorder.schedule.every_step = on
                recorder.forget_known_calls()
        self._tell(f"watching {'every iteration' if on else 'the first iterations of each loop'} closely")

    def _report_latest(self) -> None:
        if not self._latest and (explained := self._explain_unwatched()) is not None:
            terminal.show(list(terminal.finding_lines(explained)), sys.stdout)
            return
        quiet, self.quiet = self.quiet, True
        self._conclude(None)
        self.quiet = quiet
        for entry in self.finding_store.entries():
            entry.shown = True
        findings = [*self._latest, *(entry.finding for entry in self.finding_store.entries())]
        self._keeps_latest = True
        terminal.show(terminal.report_lines(self._report_of(findings)), sys.stdout)

    def _unwatched_error(self) -> tuple[str, TracebackType] | None:
        """The text and traceback of the last error, if a backward pass raised it before the watch began."""
        error = getattr(sys, "last_value", None)
        text, trace = str(error), getattr(sys, "last_traceback", None)
        if isinstance(error, MagicError):  # from typing `%gradsan` before loading it; the debugger's copy remains
            told = list(getattr(self._shell.history_manager, "exceptions", {}).values())
            last: dict[str, str] = next((one for one in reversed(told) if one.get("ename") != "UsageError"), {})
            text, trace = str(last.get("evalue", "")), getattr(self._shell.InteractiveTB, "tb", None)
        if self._watched_error or self.monitor is None or not isinstance(trace, TracebackType):
            return None
        from gradsan._integrations import postmortem

        return None if postmortem.backward_outputs(trace) is None else (text, trace)

    def _explain_unwatched(self) -> Finding | None:
        if self.monitor is None or (error := self._unwatched_error()) is None:
            return None
        from gradsan._integrations import postmortem

        spots = self.sites.raised_at(error[1]).spots
        text = "".join(self.source.lines(spots[-1].code.co_filename)).strip() if spots else None
        rerun = [past.strip() for past in self._shell.history_manager.input_hist_parsed].count(text) > 1
        diagnosis = self.monitor.guarded(postmortem.explain, self.monitor.recorder(), *error, rerun)
        return None if diagnosis is None else diagnosis.worded()

    def _before_cell(self, info: Any) -> None:
        findings = [entry.finding for entry in self.finding_store.entries()]
        self._shown.clear()
        self.finding_store.clear()
        self._latest = [*self._latest, *findings] if self._keeps_latest or not findings else findings
        self._keeps_latest = False
        self._leaks.update(finding.location for finding in findings if finding.kind == "graph-leak")
        cell_id, text = getattr(info, "cell_id", None), getattr(info, "raw_cell", "")
        run = self._compiler.run = CellRun(cell_id or text, has_id=bool(cell_id))
        self._passes = self._pass_count()
        if self.monitor is not None:
            self.monitor.guarded(self._watch_cell, self.monitor.recorder(), run)

    def _watch_cell(self, recorder: Recorder, run: CellRun) -> None:
        timeline = recorder.timeline
        run.seq = recorder.clock.now()
        run.moment = timeline.moment
        timeline.cell_runs = [*timeline.cell_runs[-_MOST_RUNS:], run]
        recorder.schedule.occasions.clear()  # however often it has happened before, each run starts something new
        recorder.notice("cell", 1, schedule.NEW_ITERATIONS)

    def _after_cell(self, result: Any) -> None:
        error = getattr(result, "error_in_exec", None)
        self._watched_error = self._watched_error or (error is not None and not isinstance(error, MagicError))
        if self.monitor is None or (error is None and self._pass_count() == self._passes):
            return
        if self._pass_count() != self._passes:
            self._latest = []
        self.finding_store.escaped(error)
        self.finding_store.escaped(
            getattr(sys, "last_value", None)
        )  # in some releases, `%time` shows an error and goes on
        for entry in self.finding_store.entries():
            entry.shown = entry.shown or (entry.escaped and _PRINTS_NOTES)
        self._conclude(error)
        self._show(final=False, raised_too=True)

    def _conclude(self, error: BaseException | None) -> None:
        self._concluding = True
        try:
            if self.monitor is not None:
                self.monitor.conclude(error, [])
        finally:
            self._concluding = False

    def _pass_count(self) -> int:
        return sum(recorder.timeline.pass_count for recorder in self.monitor.counted()) if self.monitor else 0

    def _wanted(self, finding: Finding) -> bool:
        """The last look at the heap meets an earlier cell's leak every time."""
        is_known_leak = self._concluding and finding.kind == "graph-leak" and finding.location in self._leaks
        return not is_known_leak and super()._wanted(finding)

    def _tell(self, text: str) -> None:
        terminal.show([[("gradsan: ", "bold"), (text, "")]], sys.stdout)

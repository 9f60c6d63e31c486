"""`gradsan run [options] SCRIPT | NOTEBOOK | -m MODULE [ARG...]`."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import FrameType

from gradsan import _notebook, _program
from gradsan._adapters import launch
from gradsan._cli import options
from gradsan._errors import UsageError
from gradsan._report.files import ReportFiles
from gradsan._session.session import NOTE_MARK, Session
from gradsan._settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gradsan run [options] (SCRIPT | NOTEBOOK | -m MODULE) [ARG ...]"
    options.add_report_options(parser)
    parser.add_argument("--every-step", action="store_true", help="watch every iteration closely, which is slower")
    parser.add_argument(
        "--steps", type=_steps, default=range(0), metavar="A:B", help="also watch iterations A to B closely"
    )
    parser.add_argument("--parameters", action="store_true", help="end with the table of parameters, by module")
    parser.add_argument("--strict", action="store_true", help="turn exit status 0 into 1 on errors or warnings")
    options.add_program(parser)


def _steps(text: str) -> range:
    match = re.fullmatch(r"(\d+)(?:[:-](\d+))?", text)
    if match is not None:
        first = int(match[1])
        last = int(match[2] or match[1])
        if first <= last:
            return range(first, last + 1)
    raise argparse.ArgumentTypeError(f"{text!r} is not a range of iterations such as 200:400")


def execute(arguments: argparse.Namespace) -> int:
    program = options.program(arguments)
    settings = options.settings(arguments, Path.cwd() if program.is_module else Path(program.target).parent)
    settings = replace(settings, every_step=settings.every_step or arguments.every_step)
    settings = replace(settings, shows_parameters=arguments.parameters)
    files = options.report_files(arguments, [program.target])
    program.prepare()
    session, notebook = _session(program, settings, sys._getframe(), arguments.steps, files)
    session.start()
    error: BaseException | None = None
    try:
        if notebook is not None:
            notebook()
        else:
            code, main = program.load()
            session.namespaces.append(vars(main))
            exec(code, vars(main))
    except BaseException as ending:
        if isinstance(ending, UsageError) and not session.namespaces:
            session.finish()
            raise
        error = ending
    if error is not None and not isinstance(error, SystemExit):
        _print_without_note(session, error)
    status = _program.status_of(error)
    with contextlib.suppress(KeyboardInterrupt):
        _program.wind_down()
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    session.finish(error, at_exit=True)
    report = session.verdict(status)
    if isinstance(error, KeyboardInterrupt):  # Python then ends by the signal, as shells expect.
        sys.excepthook = lambda *details: None
        raise KeyboardInterrupt
    if not status and arguments.strict and report.alarming:
        return 1
    return status


def _session(
    program: _program.Program, settings: Settings, floor: FrameType, steps: range, files: ReportFiles
) -> tuple[Session, Callable[[], None] | None]:
    """The session, and for a notebook what runs it."""
    session: Session
    job = launch.launch()
    if job is not None:
        from gradsan._integrations.ranks import RankSession

        session = RankSession(settings, floor, steps=steps, files=files, job=job)
    else:
        session = Session(settings, floor, steps=steps, files=files)
    if program.is_module or not _notebook.is_notebook(program.target):
        return session, None
    from gradsan._integrations.ipynb import Notebook

    return session, Notebook(program.target, session).run


def _print_without_note(session: Session, error: BaseException) -> None:
    """The report follows at once, so Python's own printout need not hold it too."""
    session.finding_store.escaped(error)
    notes = vars(error).get("__notes__")
    # The hook of torch.distributed only adds the rank. Any other may send the error elsewhere, so it gets the note.
    is_torch_hook = str(getattr(sys.excepthook, "__module__", "")).startswith("torch.distributed")
    only_prints = sys.excepthook is sys.__excepthook__ or is_torch_hook
    if not only_prints or type(notes) is not list:
        _program.print_exception(error)
        return
    error.__notes__ = [note for note in notes if not str(note).startswith(NOTE_MARK)]
    _program.print_exception(error)
    error.__notes__ = notes

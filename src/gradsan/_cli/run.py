"""`gradsan run [options] SCRIPT | NOTEBOOK | -m MODULE | -- COMMAND [ARG...]`."""

from __future__ import annotations

import argparse
import contextlib
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from gradsan import _notebook, _program
from gradsan._cli import command, executables, options, startup, watching
from gradsan._errors import UsageError
from gradsan._integrations.jobs.job import new_job
from gradsan._session.session import NOTE_MARK, Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gradsan run [options] (SCRIPT | NOTEBOOK | -m MODULE | -- COMMAND) [ARG ...]"
    watching.add_options(parser)
    options.add_program(parser)


def execute(arguments: argparse.Namespace) -> int:
    program = options.program(arguments)
    words = [program.target, *program.arguments]
    own_words = arguments.command_line[1 : -len(arguments.program)]
    own_words = [word for word in own_words if word not in ("-m", "--")]
    if program.is_module or executables.is_script(program.target):
        return _run_here(arguments, program, own_words)
    if arguments.command_line[-len(words) - 1] == "--":
        return command.execute(arguments, words, new_job("command", own_words))
    if not executables.is_other_program(program.target):
        return _run_here(arguments, program, own_words)
    shell = ["bash"] if program.target.endswith(".sh") else []
    right = shlex.join(["gradsan", "run", *own_words, "--", *shell, *words])
    raise UsageError(f"{program.target} is not a Python file; to watch the Python that it starts, run `{right}`")


def _run_here(arguments: argparse.Namespace, program: _program.Program, own_words: list[str]) -> int:
    job = new_job("script", own_words)
    start = Path.cwd() if program.is_module else Path(program.target).parent
    session = watching.session_for(job, arguments, start, sys._getframe(), [program.target])
    program.prepare()
    notebook = _notebook_runner(program, session)
    startup.follow_children(job)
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
    if not status and arguments.strict and report.alarming and session.in_own_process:
        return 1
    return status


def _notebook_runner(program: _program.Program, session: Session) -> Callable[[], None] | None:
    if program.is_module or not _notebook.is_notebook(program.target):
        return None
    from gradsan._integrations.ipynb import Notebook

    return Notebook(program.target, session).run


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

"""`gradsan verify [options] SCRIPT | -m MODULE [ARG...]`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gradsan._cli import contained, options, output
from gradsan._errors import UsageError
from gradsan._findings import Report
from gradsan._program import Program
from gradsan._report import terminal
from gradsan._words import counted, listed

if TYPE_CHECKING:
    from gradsan._repair.trial.launcher import Launcher
    from gradsan._repair.trial.record import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gradsan verify [options] (SCRIPT | -m MODULE) [ARG ...]"
    parser.epilog = (
        "The files that the program writes go to scratch space, "
        "but what it does through the network or through child processes cannot be contained."
    )
    parser.add_argument(
        "--iterations", type=_count, default=20, metavar="N", help="how many iterations to run (default: 20)"
    )
    parser.add_argument(
        "--timeout", type=contained.seconds, default=300.0, metavar="SECONDS", help="how long to run (default: 300)"
    )
    options.add_report_options(parser)
    options.add_program(parser)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def execute(arguments: argparse.Namespace) -> int:
    program = contained.program(arguments, "runs")
    try:
        return _verify(arguments, program)
    except KeyboardInterrupt:
        output.say("interrupted")
        return contained.INTERRUPTED


def _verify(arguments: argparse.Namespace, program: Program) -> int:
    settings = options.settings(arguments, Path.cwd() if program.is_module else Path(program.target).parent)
    reports = options.report_files(arguments, [program.target])

    from gradsan._repair.trial.launcher import Launcher
    from gradsan._repair.trial.record import Plan
    from gradsan._verify.process import VerifiedRun, VerifyingProcess

    launcher = Launcher(program, settings, VerifyingProcess)
    run = launcher.run(Plan({}, arguments.timeout, arguments.iterations, watch=False), "verifying")
    if run.watch_failure:
        raise UsageError(run.watch_failure)
    if not isinstance(run, VerifiedRun):
        contained.require_clean_end(run, launcher, "verify")
        raise UsageError(f"the program did not stop after {arguments.timeout:g} s; --timeout allows more")
    if not run.alarms:
        if run.raised_by_autograd:
            raise UsageError(f"the program ends with an error, which `gradsan run` explains: {run.error}")
        contained.require_clean_end(run, launcher, "verify")
        if not run.checks:
            contained.require_backward(run, arguments.timeout)
    notes = (*_caveats(run, launcher), *run.lines, _extent(run))
    summary = {"iterations": run.iterations, "backward_passes": len(run.passes), "checks": run.checks}
    report = Report(tuple(run.findings), notes, summary)
    with output.closed_pipe_ignored():
        terminal.show(terminal.report_lines(report), sys.stdout)
    reports.write(report)
    return 1 if report.alarming else 0


def _caveats(run: Run, launcher: Launcher) -> list[str]:
    notes = []
    if launcher.followed:
        notes.append(f"the program starts {launcher.followed}, which is what was verified")
    if launcher.side_effects:
        notes.append(f"the program {listed(sorted(launcher.side_effects))}, which may have had lasting effects")
    if run.ending == "raised":
        notes.append(f"the program ended with {run.error}")
    return notes


def _extent(run: Run) -> str:
    ran = counted(run.iterations, "iteration")
    if run.ending == "timed out":
        return f"stopped at the time limit, after {ran}; --timeout allows more"
    if run.ending == "stopped":
        return f"stopped after {ran}; --iterations allows more"
    return f"the program ran for {ran}"

"""`gradsan fix [options] SCRIPT | -m MODULE [ARG...]`."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gradsan._cli import options
from gradsan._errors import UsageError
from gradsan._findings import Report
from gradsan._notebook import is_notebook
from gradsan._program import Program
from gradsan._report import terminal
from gradsan._words import counted, listed

if TYPE_CHECKING:
    from gradsan._repair.search import Outcome
    from gradsan._repair.trial.record import Run

_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_OUTPUT_LINES = 12  # enough for the end of a traceback
_UNCONTAINED = (
    "the program is run several times; the files that it writes go to scratch space, "
    "but what it does through the network or through child processes cannot be contained"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gradsan fix [options] (SCRIPT | -m MODULE) [ARG ...]"
    parser.epilog = f"{_UNCONTAINED.capitalize()}."
    parser.add_argument("--write", action="store_true", help="apply the repair to your files")
    parser.add_argument(
        "--choose", type=int, action="append", default=[], metavar="N", help="take repair N where several hold"
    )
    parser.add_argument(
        "--timeout", type=_seconds, default=300.0, metavar="SECONDS", help="how long to look for a fault (default: 300)"
    )
    options.add_report_options(parser)
    options.add_program(parser)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return min(float(text), 1e8)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def execute(arguments: argparse.Namespace) -> int:
    program = options.program(arguments)
    if not hasattr(os, "fork"):
        raise UsageError("`gradsan fix` needs fork(), which this system lacks; on Windows, use WSL")
    if not program.is_module and not os.path.exists(program.target):
        raise UsageError(f"cannot open {program.target}: there is no such file")
    if is_notebook(program.target):
        raise UsageError("`gradsan fix` edits scripts and modules; for a notebook, use `gradsan run`")
    for number in _STOPS:
        if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        return _fix(arguments, program)
    except KeyboardInterrupt:
        _say("interrupted; nothing was written")
        return 130


def _fix(arguments: argparse.Namespace, program: Program) -> int:
    settings = options.settings(arguments, Path.cwd() if program.is_module else Path(program.target).parent)
    reports = options.report_files(arguments, [program.target])
    _say(_UNCONTAINED)
    if "--write" in program.arguments and not arguments.write:
        _say(f"`--write` after {program.target} goes to the program; to apply the repair, put it before")

    from gradsan._repair import files, report
    from gradsan._repair.bench import Bench
    from gradsan._repair.search import Search
    from gradsan._repair.trial.runner import Runner

    bench = Bench(Runner(program, settings), arguments.timeout)
    first = bench.diagnose()
    _require_diagnosis(first.run, arguments.timeout)
    outcome = Search(bench).repair(first, arguments.choose)
    lines, edited = [terminal.Line()], False
    for round_ in outcome.rounds:
        lines += report.round_lines(round_, edited)
        edited = edited or round_.chosen is not None
    terminal.show(lines, sys.stderr)
    _require_choices(outcome, arguments.choose)

    changed = {path: data for path, data in outcome.last.sources.items() if bench.originals.get(path, data) != data}
    patch = files.patch(bench.originals, changed)
    written = bool(changed) and arguments.write
    if written:
        for number in _STOPS:  # what has begun is now finished, and reported
            signal.signal(number, signal.SIG_IGN)
        files.write(bench.originals, changed)
    _print_patch(patch)
    notes = _conclusions(outcome, list(changed), written, bench.runner.escapes)
    for note in notes:
        _say(note)
    repaired = sum(round_.chosen is not None for round_ in outcome.rounds)
    findings = tuple(round_.finding for round_ in outcome.rounds)
    reports.write(Report(findings, tuple(notes), {"repaired": repaired, "written": written}))
    remaining = (outcome.last if written else first).run.findings
    return int(any(finding.severity != "advice" for finding in remaining))


def _require_diagnosis(run: Run, seconds: float) -> None:
    if run.blind:
        raise UsageError(run.blind)
    if any(finding.severity != "advice" for finding in run.findings):
        return
    if run.ending in ("raised", "died"):
        if run.error.startswith("cannot ") or " is not valid Python" in run.error:
            raise UsageError(run.error)
        raise UsageError(_foreign_error(run))
    if not run.passes and run.transformed:
        raise UsageError(
            "every backward pass runs inside `torch.func`, where a repair cannot be checked; use `gradsan run`"
        )
    if not run.passes and not run.findings:
        when = (
            f"within {seconds:g} s; --timeout allows more"
            if run.ending == "timed out"
            else "(child processes are not watched)"
        )
        raise UsageError(f"no backward pass was seen {when}")


def _foreign_error(run: Run) -> str:
    message = f"the program ends with an error that is not autograd's: {terminal.visible(run.error)}"
    if run.ending == "died" and sys.platform == "darwin":
        message += "; trials are forked, which macOS's own libraries may not survive, so try `gradsan run`"
    if lines := run.output.splitlines()[-_OUTPUT_LINES:]:
        message += "; its last output:" + "".join(f"\n    {line}" for line in lines)
    return message


def _require_choices(outcome: Outcome, choices: list[int]) -> None:
    offered = [option.number for round_ in outcome.rounds for option in round_.options if option.number]
    taken = [round_.chosen.number for round_ in outcome.rounds if round_.chosen]
    for number in choices:
        if number not in taken:
            known = (
                f"the repairs are {listed([str(one) for one in offered], 12)}"
                if offered
                else "there is no choice to make"
            )
            problem = "another repair was chosen for the same fault" if number in offered else known
            raise UsageError(f"--choose {number}: {problem}; nothing was written")


def _print_patch(patch: bytes) -> None:
    """The report shows the diffs already, so the patch is for a standard output that leads elsewhere."""
    with contextlib.suppress(OSError, ValueError):
        if not sys.stdout.isatty() and not os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
            sys.stdout.buffer.write(patch)
            sys.stdout.flush()


def _conclusions(outcome: Outcome, changed: list[str], written: bool, escapes: set[str]) -> list[str]:
    from gradsan._repair.project import shown

    notes = (
        [f"during the trials the program {listed(sorted(escapes))}, which may have had lasting effects"]
        if escapes
        else []
    )
    run, names = outcome.last.run, listed([shown(path) for path in sorted(changed)], 8)
    if run.ending == "raised" and not run.explained and changed:
        notes.append(f"the program later ends with an error that it also has without the repair: {run.error}")
    if not outcome.rounds:
        cut_short = f" in {run.seconds:.0f} s; --timeout allows more" * (run.ending == "timed out")
        return [*notes, f"found nothing to repair in {counted(run.turns, 'iteration')}{cut_short}"]
    repaired = sum(round_.chosen is not None for round_ in outcome.rounds)
    left = len(outcome.rounds) - repaired
    stay = f"{counted(left, 'fault is', 'faults are')} left"
    if written:
        return [*notes, f"repaired {counted(repaired, 'fault')} in {names}" + f"; {stay}" * bool(left)]
    if changed:
        return [
            *notes,
            f"nothing was written; `--write` repairs {counted(repaired, 'fault')} in {names}"
            + f"; {stay}" * bool(left),
        ]
    return [*notes, f"nothing was written; {stay}"]


def _say(text: str) -> None:
    terminal.show([[("gradsan: ", "bold"), (text, "")]], sys.stderr)

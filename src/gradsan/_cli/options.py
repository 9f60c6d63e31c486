"""Options that several subcommands share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gradsan import _settings
from gradsan._cli import executables
from gradsan._errors import UsageError
from gradsan._report.files import FORMATS, ReportFiles

if TYPE_CHECKING:
    from gradsan._program import Program


def add_report_options(parser: argparse.ArgumentParser) -> None:
    for form in FORMATS:
        parser.add_argument(f"--{form}", metavar="FILE", help=f"also write the report as {form.upper()}")
    parser.add_argument("--select", action="append", metavar="KINDS", help="report only these kinds (a,b,c)")
    parser.add_argument("--ignore", action="append", metavar="KINDS", help="do not report these kinds (a,b,c)")


def report_files(arguments: argparse.Namespace, inputs: Iterable[str] = (), home: str | None = None) -> ReportFiles:
    """`home` is the folder from which paths start, if that is not the working folder."""
    paths = {form: getattr(arguments, form) for form in FORMATS}
    given = {form: os.path.join(home or "", path) for form, path in paths.items() if path is not None}
    return ReportFiles(given, inputs, home)


def settings(arguments: argparse.Namespace, start: Path) -> _settings.Settings:
    return _settings.load(start).overridden(arguments.select, arguments.ignore)


def add_program(parser: argparse.ArgumentParser) -> None:
    """Everything from the script's or module's name on belongs to the program."""
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as in `python -m`")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG ...]", help="the program to run")


def program(arguments: argparse.Namespace) -> Program:
    from gradsan._program import Program

    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not words:
        raise UsageError(f"name the program, as in `gradsan {arguments.command} train.py`")
    return Program(words[0], arguments.is_module, tuple(words[1:]))


def python_program(arguments: argparse.Namespace) -> Program:
    """For the commands that must run the program themselves. A console script counts as its file."""
    given = program(arguments)
    if given.is_module or executables.is_script(given.target):
        return given
    if (script := executables.console_script(given.target)) is not None:
        return replace(given, target=script)
    if executables.is_other_program(given.target):
        advice = "name the script, module or console script that it starts"
        raise UsageError(f"{given.target} is not written in Python; for `gradsan {arguments.command}`, {advice}")
    return given

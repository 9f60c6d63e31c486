"""Options that several subcommands share."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from gradsan import _settings
from gradsan._errors import UsageError
from gradsan._report.files import FORMATS, ReportFiles

if TYPE_CHECKING:
    from gradsan._program import Program


def add_report_options(parser: argparse.ArgumentParser) -> None:
    for form in FORMATS:
        parser.add_argument(f"--{form}", metavar="FILE", help=f"also write the report as {form.upper()}")
    parser.add_argument("--select", action="append", metavar="KINDS", help="report only these kinds (a,b,c)")
    parser.add_argument("--ignore", action="append", metavar="KINDS", help="do not report these kinds (a,b,c)")


def report_files(arguments: argparse.Namespace, inputs: Iterable[str] = ()) -> ReportFiles:
    paths = {form: getattr(arguments, form) for form in FORMATS}
    return ReportFiles({form: path for form, path in paths.items() if path is not None}, inputs)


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

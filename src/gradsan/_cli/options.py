"""Options that several subcommands share."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path

from gradsan import _settings
from gradsan._report.files import FORMATS, ReportFiles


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

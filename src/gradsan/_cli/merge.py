"""`gradsan merge [options] REPORT...`."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from gradsan._cli import options
from gradsan._errors import UsageError
from gradsan._findings import Report
from gradsan._integrations import merging
from gradsan._report import json_format, terminal
from gradsan._settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", metavar="REPORT", help="a file that `--json` wrote")
    options.add_report_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    unwanted = Settings().select - _wanted(arguments)
    files = options.report_files(arguments, arguments.reports)
    merged = merging.merge([_read(path) for path in arguments.reports])
    merged = replace(merged, findings=tuple(finding for finding in merged.findings if finding.kind not in unwanted))
    try:
        lines = terminal.report_lines(merged)
    except (TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"a finding in these reports has the wrong form ({error})") from None
    files.write(merged)
    terminal.show(lines, sys.stdout)
    return int(merged.alarming)


def _wanted(arguments: argparse.Namespace) -> frozenset[str]:
    """Only the flags count: the runs that wrote the reports have applied their own settings."""
    settings = Settings().overridden(arguments.select, arguments.ignore)
    return settings.select - settings.ignore


def _read(path: str) -> Report:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot open {path}: {error.strerror}") from None
    return merging.check(json_format.parse(data, path), path)

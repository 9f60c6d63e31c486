"""`gradsan merge [options] REPORT...`."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace

from gradsan._cli import options, output
from gradsan._integrations import merging
from gradsan._report import terminal
from gradsan._settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", metavar="REPORT", help="a file that `--json` wrote")
    options.add_report_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    unwanted = Settings().select - _wanted(arguments)
    files = options.report_files(arguments, arguments.reports)
    merged = merging.merge([merging.read(path) for path in arguments.reports])
    merged = replace(merged, findings=tuple(finding for finding in merged.findings if finding.kind not in unwanted))
    files.write(merged)
    with output.closed_pipe_ignored():
        terminal.show(terminal.report_lines(merged), sys.stdout)
    return 1 if merged.alarming else 0


def _wanted(arguments: argparse.Namespace) -> frozenset[str]:
    """Only the flags count: the runs that wrote the reports have applied their own settings."""
    settings = Settings().overridden(arguments.select, arguments.ignore)
    return settings.select - settings.ignore

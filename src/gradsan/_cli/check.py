"""`gradsan check [options] PATH...`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from functools import cache
from pathlib import Path

from gradsan import _reading
from gradsan._cli import options, output
from gradsan._errors import UsageError
from gradsan._findings import Finding, Report
from gradsan._report import terminal
from gradsan._static import checker, discovery, flattened, indentation, sources
from gradsan._words import counted

# Each format but the first, and the module whose `render(report)` gives its text.
_FORMATS = {"full": "", "concise": "concise", "json": "json_format", "github": "github", "sarif": "sarif"}
_STDIN = "<stdin>"
# Anything larger is a whole file, whose indentation no paste has lost.
_LARGEST_PASTE = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files, notebooks, folders, or - for standard input (default: .)"
    )
    parser.add_argument("--output-format", choices=_FORMATS, default="full", help="what to print (default: full)")
    options.add_report_options(parser)
    parser.add_argument("--stdin-filename", metavar="FILE", help="read standard input as if it were this file")
    parser.add_argument("--force-exclude", action="store_true", help="apply the exclude setting to named files too")


def execute(arguments: argparse.Namespace) -> int:
    default = "-" if arguments.stdin_filename else "."
    paths = arguments.paths or [default]
    options.settings(arguments, Path.cwd())  # This refuses a bad flag or setting before any work is done.
    problems: list[str] = []
    files = discovery.find([path for path in paths if path != "-"], problems, force_exclude=arguments.force_exclude)
    reports = options.report_files(arguments, files)

    @cache
    def settings_in(folder: str) -> frozenset[str]:
        settings = options.settings(arguments, Path(folder))
        return settings.select - settings.ignore

    def wanted(finding: Finding) -> bool:
        return finding.kind in settings_in(os.path.dirname(finding.location.file) if finding.location else "")

    # Bad settings in the folders to be checked are refused early too.
    for path in paths:
        settings_in(path if os.path.isdir(path) else os.path.dirname(path))
    outcome = checker.check_files(files)
    if "-" in paths:
        outcome.add(_check_stdin(arguments.stdin_filename or _STDIN))
    problems += outcome.problems
    findings = tuple(filter(wanted, outcome.findings()))
    summary = {"files": outcome.files, "files_with_backward": outcome.training, "problems": problems}
    report = Report(findings, (*outcome.notes, _coverage(outcome, bool(findings))), summary)
    with output.closed_pipe_ignored():
        _print(report, arguments.output_format, problems)
    reports.write(report)
    if problems:
        return 2
    return 1 if report.alarming else 0


def _check_stdin(name: str) -> checker.Outcome:
    if sys.stdin is None:
        raise UsageError("standard input is closed")
    path = os.path.abspath(name)
    try:
        data = _reading.read_stream(sys.stdin.buffer, sources.LARGEST_NOTEBOOK, name)  # It may be a notebook.
        text = sources.fragment_text(path, data) if len(data) <= _LARGEST_PASTE else ""
    except UsageError as error:
        return checker.Outcome(problems=[str(error)])
    return flattened.check(path, text) if indentation.is_flat(text) else checker.check_text(path, data)


def _coverage(outcome: checker.Outcome, found: bool) -> str:
    if not outcome.files:
        return "no Python file or notebook was checked"
    read = f"checked {counted(outcome.files, 'file')}"
    if outcome.cut_short:
        return f"{read}, but could not follow all of the code"
    if not outcome.training:
        return f"{read}, and found no backward pass to follow"
    if outcome.files > 1:
        read += f", {outcome.training:,} with a backward pass"
    return read if found else f"{read}: no findings"


def _print(report: Report, form: str, problems: list[str]) -> None:
    if form == "full":
        terminal.show(terminal.report_lines(report), sys.stdout)
    else:
        text = importlib.import_module(f"gradsan._report.{_FORMATS[form]}").render(report)
        # GitHub's runner reads UTF-8, also on Windows, where Python gives a pipe the local code page.
        encoding = "utf-8" if form == "github" else sys.stdout.encoding
        sys.stdout.buffer.write(text.encode(encoding, "backslashreplace"))
        sys.stdout.flush()
    if form in ("concise", "github"):
        terminal.show(terminal.summary_lines(report), sys.stderr)
    terminal.show([[("gradsan: ", "bold red"), (problem, "")] for problem in problems], sys.stderr)

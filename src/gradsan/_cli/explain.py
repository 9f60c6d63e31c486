"""`gradsan explain [KIND]`."""

from __future__ import annotations

import argparse
import sys

from gradsan._cli import output
from gradsan._kinds.registry import KINDS, page_of
from gradsan._settings import parse_kinds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", metavar="KIND", help="leave it out to list the kinds")


def execute(arguments: argparse.Namespace) -> int:
    kinds = parse_kinds([arguments.kind or ""], "explain")
    with output.closed_pipe_ignored():
        _print(kinds)
    return 0


def _print(kinds: frozenset[str]) -> None:
    if not kinds:
        width = max(map(len, KINDS))
        for known in KINDS.values():
            print(f"{known.name:<{width}}  {known.summary}")
        print("\nFor one kind's page, run `gradsan explain KIND`.")
    for kind in sorted(kinds):
        page = page_of(kind)
        if sys.stdout.isatty():
            from rich.console import Console
            from rich.markdown import Markdown

            Console().print(Markdown(page), width=100)
        else:
            print(page, end="")

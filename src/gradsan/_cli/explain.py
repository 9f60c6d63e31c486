"""`gradsan explain [KIND]`."""

from __future__ import annotations

import argparse
import sys
from importlib import resources

from gradsan._findings import KINDS
from gradsan._settings import parse_kinds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", metavar="KIND", help="leave it out to list the kinds")


def execute(arguments: argparse.Namespace) -> int:
    kinds = parse_kinds([arguments.kind or ""], "explain")
    if not kinds:
        for kind, cause in KINDS.items():
            print(f"{kind:<19}{cause}")
        print("\nFor one kind's page, run `gradsan explain KIND`.")
    for kind in sorted(kinds):
        page = (resources.files("gradsan") / "_rules" / f"{kind.replace('-', '_')}.md").read_text("utf-8")
        if sys.stdout.isatty():
            from rich.console import Console
            from rich.markdown import Markdown

            Console().print(Markdown(page), width=100)
        else:
            print(page, end="")
    return 0

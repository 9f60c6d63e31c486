"""`gradsan explain [KIND | MESSAGE]`."""

from __future__ import annotations

import argparse
import sys

from gradsan._cli import output
from gradsan._errors import UsageError
from gradsan._kinds.lookup import errors_like
from gradsan._kinds.registry import KINDS, page_of
from gradsan._settings import parse_kinds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a kind, or any part of an error message of PyTorch's; leave it out to list the kinds"
    parser.add_argument("words", nargs="*", metavar="KIND|MESSAGE", help=about)


def execute(arguments: argparse.Namespace) -> int:
    text = " ".join(arguments.words).strip()
    with output.closed_pipe_ignored():
        if not text:
            _list_kinds()
        elif _is_meant_as_kinds(text):
            for kind in sorted(parse_kinds([text], "explain")):
                _show(page_of(kind))
        else:
            _show(_page_for_message(text))
    return 0


def _is_meant_as_kinds(text: str) -> bool:
    """A mere part of a kind's name, such as `leak`, is taken for a slip, and gets the list."""
    first = text.split(",")[0].strip()
    return any(first in kind for kind in KINDS) or (" " not in text and not errors_like(text))


def _list_kinds() -> None:
    width = max(map(len, KINDS))
    for known in KINDS.values():
        print(f"{known.name:<{width}}  {known.summary}")
    print('\nFor one page, run `gradsan explain KIND` or `gradsan explain "any part of an error message"`.')


def _page_for_message(text: str) -> str:
    errors = errors_like(text)
    if not errors:
        raise UsageError("explain: no message that gradsan knows is like this; `gradsan run` may tell more")
    kinds = list(dict.fromkeys(kind for error in errors for kind in error.value.kinds))
    if len(kinds) == 1:
        return page_of(kinds[0])
    parts = [f"# {len(kinds)} kinds of fault can lie behind these words"]
    parts += [f"## {kind}\n\n{_definition(kind)}" for kind in kinds]
    parts.append("`gradsan run train.py` tells which one a program has, and `gradsan explain KIND` shows its repair.\n")
    return "\n\n".join(parts)


def _definition(kind: str) -> str:
    return page_of(kind).split("\n\n")[1]


def _show(page: str) -> None:
    if sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(page), width=100)
    else:
        print(page, end="")

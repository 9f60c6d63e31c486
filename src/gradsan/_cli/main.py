"""Parse the command line and hand over to a subcommand."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

import gradsan
from gradsan._cli import output, startup
from gradsan._errors import UsageError
from gradsan._report import terminal

# Each names a module beside this one, with `add_arguments(parser)` and `execute(arguments) -> status`.
_COMMANDS = {
    "run": "watch a program, and explain what goes wrong",
    "fix": "try repairs on a program, and print the one that holds",
    "verify": "test hand-written gradients and checkpoints in a program",
    "check": "find faults in source code, without running it",
    "merge": "join the JSON reports of several processes or machines",
    "explain": "show the page for a kind of fault, or for an error message",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse repeats the arguments that it does not know, and a shell's `*` can put any file name among them."""
        super().error(terminal.log_line(message).rstrip())


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="gradsan", description="A sanitizer for PyTorch's autograd.")
    parser.add_argument("--version", action="version", version=f"gradsan {gradsan.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if words[:1] == [name]:  # The other commands are not imported, since some of them need torch.
            importlib.import_module(f"gradsan._cli.{name}").add_arguments(command)
    arguments = parser.parse_args(words, argparse.Namespace(command_line=words))
    startup.stand_down()
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        return int(importlib.import_module(f"gradsan._cli.{arguments.command}").execute(arguments))
    except UsageError as error:
        output.show_error(error)
        return 2

"""The options of a watch, which every process of a job reads for itself, and the session that they ask for."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import NoReturn

from gradsan._adapters import launch
from gradsan._cli import options
from gradsan._errors import UsageError
from gradsan._integrations.jobs.job import Job
from gradsan._integrations.jobs.ranks import RankSession
from gradsan._integrations.jobs.session import JobSession
from gradsan._ownership.code import is_library


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_report_options(parser)
    parser.add_argument("--every-step", action="store_true", help="watch every iteration closely, which is slower")
    parser.add_argument(
        "--steps", type=_steps, default=range(0), metavar="A:B", help="also watch iterations A to B closely"
    )
    parser.add_argument("--eager", action="store_true", help="let torch.compile do nothing, to watch its code")
    parser.add_argument("--parameters", action="store_true", help="end with the table of parameters, by module")
    parser.add_argument("--strict", action="store_true", help="turn exit status 0 into 1 on errors or warnings")


def _steps(text: str) -> range:
    match = re.fullmatch(r"(\d+)(?:[:-](\d+))?", text)
    if match is not None:
        first = int(match[1])
        last = int(match[2] or match[1])
        if first <= last:
            return range(first, last + 1)
    raise argparse.ArgumentTypeError(f"{text!r} is not a range of iterations such as 200:400")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}")


def parse(words: list[str], origin: str) -> argparse.Namespace:
    parser = _Parser(prog=origin, add_help=False, allow_abbrev=False)
    add_options(parser)
    return parser.parse_args(words)


def folder_of_program() -> Path:
    """Where the search for settings starts. An installed program has the working folder's."""
    script = Path(sys.argv[0] if sys.argv else "")
    return script.parent if script.suffix == ".py" and not is_library(str(script)) else Path.cwd()


def session_for(
    job: Job, arguments: argparse.Namespace, start: Path, floor: FrameType | None, inputs: Iterable[str] = ()
) -> JobSession:
    """`start` is where the search for settings starts, and `inputs` are files that no report may replace."""
    settings = options.settings(arguments, start)
    settings = replace(
        settings,
        every_step=settings.every_step or arguments.every_step,
        eager=settings.eager or arguments.eager,
        shows_parameters=arguments.parameters,
    )
    files = options.report_files(arguments, inputs, None if os.getcwd() == job.home else job.home)
    if job.is_ours and (place := launch.launch()) is not None:
        return RankSession(settings, floor, steps=arguments.steps, files=files, job=job, launch=place)
    return JobSession(settings, floor, steps=arguments.steps, files=files, job=job)

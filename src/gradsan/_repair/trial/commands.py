"""The commands with which a launcher starts the user's script in a process of its own."""

from __future__ import annotations

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gradsan._ownership.code import is_library
from gradsan._program import Program

# A line with one of these needs a real shell.
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?\[\]{}~#\n]")
_HARMLESS_FLAGS = ("-u", "-B")  # These options of Python's change nothing that a trial could see.


class Command(NamedTuple):
    """One of the user's scripts or modules, to be run by the Python that runs gradsan."""

    program: Program
    folder: str
    environment: dict[str, str]

    def enter(self, path: Sequence[str]) -> None:
        """Give this process the folder, variables and module path of a new one. `path` is what Python starts with."""
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.environment)
        added = filter(None, self.environment.get("PYTHONPATH", "").split(os.pathsep))
        sys.path[:] = [*path[:1], *map(os.path.abspath, added), *path[1:]]
        self.program.prepare()


def intercept(before: Callable[[Command], None]) -> None:
    """Call `before` ahead of each `Command` that the program's main thread starts and waits for."""

    def patch(owner: object, name: str, read: Callable[..., Command | None]) -> None:
        real = getattr(owner, name)

        @functools.wraps(real)
        def start(*args: Any, **kwargs: Any) -> Any:
            try:
                command = read(*args, **kwargs)
            except (TypeError, ValueError, OSError):
                command = None  # The real function will say what is wrong with the call.
            if command is not None and threading.current_thread() is threading.main_thread():
                before(command)
            return real(*args, **kwargs)

        setattr(owner, name, start)

    # Python's other functions of these families, such as `check_call` and `execvp`, go through these.
    patch(subprocess, "run", _from_subprocess)
    patch(subprocess, "call", _from_subprocess)
    patch(os, "system", lambda command: _from_subprocess(command, shell=True))
    patch(os, "execv", lambda path, argv: _from_subprocess([path, *argv[1:]]))
    patch(os, "execve", lambda path, argv, env: _from_subprocess([path, *argv[1:]], env=env))


def _from_subprocess(
    args: Any, *, shell: bool = False, cwd: Any = None, env: Mapping[Any, Any] | None = None, **options: Any
) -> Command | None:
    if options.get("input") or options.get("executable"):
        return None
    if shell:
        line = os.fsdecode(args)
        words = [] if _SHELL_SYNTAX.search(line) else shlex.split(line)
    else:
        words = [os.fsdecode(word) for word in args]
    variables = {os.fsdecode(key): os.fsdecode(value) for key, value in (os.environ if env is None else env).items()}
    while shell and words and re.match(r"\w+=", words[0]):
        key, _, value = words.pop(0).partition("=")
        variables[key] = value
    if not words or not _is_this_python(words[0], variables):
        return None
    folder = os.path.abspath(os.fsdecode(cwd or os.curdir))
    program = _program_of(words[1:], folder)
    return Command(program, folder, variables) if program else None


def _is_this_python(word: str, variables: Mapping[str, str]) -> bool:
    """Virtual environments link to one interpreter, so the folder of the link counts too."""
    found = shutil.which(word, path=variables.get("PATH"))
    if found is None or not os.path.samefile(found, sys.executable):
        return False
    return os.path.samefile(os.path.dirname(found), os.path.dirname(sys.executable))


def _program_of(words: list[str], folder: str) -> Program | None:
    """What Python would run with these arguments, if that is the user's own."""
    while words and words[0] in _HARMLESS_FLAGS:
        words = words[1:]
    if len(words) > 1 and words[0] == "-m":
        path = os.path.join(folder, *words[1].split("."))
        is_own = os.path.isfile(f"{path}.py") or os.path.isfile(os.path.join(path, "__main__.py"))
        return Program(words[1], True, tuple(words[2:])) if is_own else None
    if words and _is_own_script(os.path.join(folder, words[0])):
        return Program(words[0], False, tuple(words[1:]))
    return None


def _is_own_script(path: str) -> bool:
    return path.endswith(".py") and os.path.isfile(path) and not is_library(path)


def script_in(arguments: Sequence[object]) -> str:
    """The user's script that a command names anywhere, or nothing. `arguments` are those of its audit event."""
    parts = [part for one in arguments for part in (one if isinstance(one, list | tuple) else [one])]
    texts = [os.fsdecode(part) for part in parts if isinstance(part, str | bytes | os.PathLike)]
    words = [word.strip("'\";") for text in texts for word in (text, *text.split())]
    return next((word for word in words if _is_own_script(os.path.abspath(word))), "")

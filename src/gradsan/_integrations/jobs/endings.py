"""Learn how a process ends, where we have not started its program and so cannot stand beneath it."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from gradsan._watch import imports
from gradsan._watch.relay import without_our_frames


class Ending:
    """`conclude` is called once, with the exception that has ended the program, if any has."""

    def __init__(self, conclude: Callable[[BaseException | None], None]) -> None:
        self._conclude = conclude
        self._process: int | None = os.getpid()
        self._error: BaseException | None = None
        self._exit: SystemExit | None = None  # the latest, which the program may have caught
        self._earlier_error = getattr(sys, "last_value", None)
        atexit.register(self._end)
        imports.when_imported("multiprocessing.process", self._follow_worker)

    def follow_exits(self) -> None:
        """Python keeps no `SystemExit` for exit handlers, and runs none of them after `os._exit`."""
        leave, leave_at_once = sys.exit, os._exit

        @functools.wraps(leave)
        def exit(status: Any = None, /) -> NoReturn:
            try:
                leave(status)
            except SystemExit as ending:
                self._exit = ending
                raise

        @functools.wraps(leave_at_once)
        def exit_at_once(status: int) -> NoReturn:
            try:
                self._error = self._error or SystemExit(status)
                self._end()
            finally:
                leave_at_once(status)

        sys.exit = exit
        os._exit = exit_at_once

    def _follow_worker(self, module: ModuleType) -> None:
        """A worker of `multiprocessing` prints its own exception, and leaves no trace of it."""
        bootstrap = module.BaseProcess._bootstrap

        def followed(worker: Any, *args: Any, **kwargs: Any) -> Any:
            if self._process == os.getpid():
                worker.run = functools.partial(self._run, worker.run)
            return bootstrap(worker, *args, **kwargs)

        module.BaseProcess._bootstrap = followed

    def _run(self, run: Callable[[], None]) -> None:
        try:
            run()
        except BaseException as error:
            error.__traceback__ = without_our_frames(error.__traceback__)
            self._error = error
            raise

    def _end(self) -> None:
        if self._process != os.getpid():
            return
        self._process = None
        error, ending = self._error, self._exit
        self._error = self._exit = None
        if (uncaught := getattr(sys, "last_value", None)) is not self._earlier_error:
            error = uncaught
        if error is None and ending is not None and _has_left_the_program(ending):
            error = ending
        self._conclude(error)


def _has_left_the_program(ending: SystemExit) -> bool:
    """A traceback starts in the outermost frame that the exception has reached."""
    return ending.__traceback__ is not None and ending.__traceback__.tb_frame.f_back is None

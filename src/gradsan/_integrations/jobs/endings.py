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
                self._error = self._error if status else None
                self._note(ending)
                raise

        @functools.wraps(leave_at_once)
        def exit_at_once(status: int) -> NoReturn:
            try:
                self._note(SystemExit(status))
                self._end()
            finally:
                leave_at_once(status)

        sys.exit = exit
        os._exit = exit_at_once

    def _note(self, error: BaseException) -> None:
        """An exit may only follow from an error that came before it."""
        error.__traceback__ = without_our_frames(error.__traceback__)
        if self._error is None or error.__context__ is not None:
            self._error = error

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
            self._note(error)
            raise

    def _end(self) -> None:
        if self._process != os.getpid():
            return
        self._process = None
        uncaught = getattr(sys, "last_value", None)
        error, self._error = self._error, None
        self._conclude(error if uncaught is self._earlier_error else uncaught)

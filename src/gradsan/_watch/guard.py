"""Keep the faults of our own code away from the program, and the program's exceptions away from our handlers."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from gradsan._ownership import blame
from gradsan._torch import private

Result = TypeVar("Result")


class Guard(ABC):
    def __init__(self) -> None:
        self.active = True
        self.holds_collector = False  # whether some thread is in `guarded`, and has turned the collector off
        self.fault: str | None = None  # what ended the watch early
        self.broken_observers: dict[type, str] = {}  # what the report says of each that has raised

    @abstractmethod
    def stop(self) -> None:
        """End the watch."""

    @abstractmethod
    def retire_observers(self) -> None:
        """Tell no more events to the observers that are broken."""

    @abstractmethod
    def interrupted(self) -> None:
        """An exception of the program's has cut our code short on this thread, at any point."""

    def guarded(self, function: Callable[..., Result], *args: Any) -> Result | None:
        """Run our own code where neither the compiler nor a mode sees it, and where its faults stop.

        The garbage collector waits meanwhile. A look at a large graph makes thousands of objects that soon die. If
        they met several collections they would count as old, and set off collections of the program's whole heap.
        """
        if not self.active:
            return None
        collecting = gc.isenabled()
        compiler = private.set_frame_compiler(None)
        try:
            if collecting:
                self.holds_collector = True
                gc.disable()
            with private.unobserved():
                return function(*args)
        except BaseException as error:
            if not self.absorbs(error):
                raise
            return None
        finally:
            try:
                if collecting:
                    self.holds_collector = False
                    gc.enable()
            finally:
                private.set_frame_compiler(compiler)

    def absorbs(self, error: BaseException) -> bool:
        """An exception has cut our code short. One of ours ends the watch; the program's must be raised on."""
        if blame.is_the_programs(error):
            self.interrupted()
            return False
        self.step_aside(error)
        return True

    def step_aside(self, fault: BaseException) -> None:
        if os.environ.get("GRADSAN_RAISE"):
            raise fault
        if self.active:
            self.fault = _describe(fault)
            self.stop()
            _warn(f"a fault in gradsan ({self.fault}); the program goes on unwatched")

    def switch_off(self, observer: object, fault: Exception) -> None:
        """One rule has raised. The record is unharmed, so the others go on."""
        if os.environ.get("GRADSAN_RAISE"):
            raise fault
        kind = type(observer)
        if kind not in self.broken_observers:
            remark = f"a fault in gradsan ({_describe(fault)}) switched off the rule {kind.__name__}"
            self.broken_observers[kind] = remark
            self.retire_observers()
            _warn(f"{remark}; the others go on")


def _describe(fault: BaseException) -> str:
    where = traceback.extract_tb(fault.__traceback__)[-1]
    return f"{type(fault).__name__}: {fault}, at {os.path.basename(where.filename)}:{where.lineno}"


def _warn(message: str) -> None:
    """This is no `warnings.warn`, which the program may have made an error."""
    try:
        print(f"gradsan: warning: {message}", file=sys.stderr)
    except Exception as error:
        if blame.is_the_programs(error):
            raise


private.hide_from_compiler(Guard.guarded.__code__)

"""Wait for a sign of training, at no cost to a process that never gives one, such as a data loader's worker."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gradsan._watch import imports
from gradsan._watch.relay import without_our_frames

_undo = contextlib.ExitStack()
_actions: list[Callable[[], None]] = []  # one at most


def until_torch(action: Callable[[], None]) -> None:
    cancel()
    _actions.append(action)
    _undo.callback(imports.when_imported("torch", lambda torch: wake()))


def until_training(action: Callable[[], None]) -> None:
    """The sign is the first parameter of a module, the first optimizer, or the first call of backward."""
    cancel()
    _actions.append(action)
    _undo.callback(imports.when_imported("torch", _listen))


def wake() -> None:
    """Act now, if this process is waiting."""
    actions = list(_actions)
    cancel()
    for action in actions:
        action()


def cancel() -> None:
    _actions.clear()
    _undo.close()


def _listen(torch: ModuleType) -> None:
    from gradsan._torch.private import BEFORE_ENGINE

    _wake_before(torch, torch.nn.Module, "register_parameter")
    _wake_before(torch, torch.optim.Optimizer, "add_param_group")
    _wake_before(torch, torch.autograd, BEFORE_ENGINE)


def _wake_before(torch: ModuleType, owner: object, name: str) -> None:
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def waking(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        is_outermost = getattr(owner, name) is waking
        wake()
        function = getattr(owner, name) if is_outermost else original  # the watch may have wrapped it just now
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = without_our_frames(error.__traceback__)
            raise

    def restore() -> None:
        if getattr(owner, name) is waking:
            setattr(owner, name, original)

    setattr(owner, name, waking)
    _undo.callback(restore)

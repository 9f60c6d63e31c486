"""A callback for Lightning: `Trainer(callbacks=[GradsanCallback()])`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from gradsan._integrations.callbacks import TrainingWatch

__all__ = ["GradsanCallback"]


def _callback_classes() -> tuple[type, ...]:
    """Lightning has two names, and each accepts only its own class. Serve those in use, or else all that exist."""
    names = ("lightning.pytorch", "pytorch_lightning")
    found = [name for name in names if name in sys.modules]
    found = found or [name for name in names if importlib.util.find_spec(name.partition(".")[0])]
    if not found:
        raise ModuleNotFoundError("gradsan.lightning needs Lightning: pip install lightning", name="lightning")
    return tuple(importlib.import_module(name).Callback for name in found)


if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = type("_Callback", _callback_classes(), {})


class GradsanCallback(TrainingWatch, _Callback):
    """Watches each call of `trainer.fit`. `findings` and `notes` are as for `gradsan.watch`."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._begin()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

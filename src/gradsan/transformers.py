"""A callback for the Transformers Trainer: `Trainer(..., callbacks=[GradsanCallback()])`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradsan._integrations.callbacks import TrainingWatch

if TYPE_CHECKING:
    TrainerCallback = object
else:
    from transformers import TrainerCallback

__all__ = ["GradsanCallback"]


class GradsanCallback(TrainingWatch, TrainerCallback):
    """Watches each call of `trainer.train`. `findings` and `notes` are as for `gradsan.watch`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._begin()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()

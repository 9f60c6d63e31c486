"""The events that the watcher offers to rules. Each thread has observers of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from gradsan._model.events import Leaf, Op, OptimizerRecord, Update
    from gradsan._model.sites import Site
    from gradsan._watch.backward_view import BackwardView


class Observer:
    """An observer may look at the tensors and graphs that it is given, and must keep none of them."""

    # Whether it reasons from what did not happen, and so must see forward, backward and update on its own thread.
    needs_whole_iteration = False

    def pass_starts(self, view: BackwardView) -> None:
        """A watched backward pass is about to run."""

    def pass_ended(self, view: BackwardView) -> None:
        """A watched backward pass has run."""

    def pass_failed(self, view: BackwardView, error: RuntimeError) -> None:
        """A backward pass has raised, whether it was watched or not."""

    def update_starts(self, optimizer: OptimizerRecord) -> None:
        """A watched optimizer is about to step, with no closure."""

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        """A watched update has been given these leaves."""

    def ticked(self, idle: bool) -> None:
        """A watched loop has gone round; an `idle` one without calling backward."""

    def forward_starts(self) -> None:
        """The first node since an update is about to be built."""

    def grad_missing(self, tensor: Tensor, op: Op) -> None:
        """The program has read a `.grad` that is None from a tensor that requires one."""

    def compared(self, op: Op, first: Tensor, second: Tensor) -> None:
        """The program is about to subtract, compare or blend two tensors."""

    def exposed(self, op: Op, tensor: Tensor) -> None:
        """The operation is about to use memory that NumPy owns, or to write through `.data`: torch counts neither."""

    def handed_out(self, op: Op, tensor: Tensor, result: object) -> None:
        """The operation has given out the tensor's values without their graph."""

    def optimizer_ended(self, optimizer: OptimizerRecord) -> None:
        """An optimizer is being destroyed, and its parameters may follow."""

    def restoring(self, site: Site, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """`load_state_dict` is about to copy the second of each pair into the first, a parameter."""

    def optimizer_refused(self, given: Sequence[Tensor], site: Site, error: ValueError) -> None:
        """An optimizer has raised on being given these tensors."""

    def window_closed(self) -> None:
        """Close watching stops for now. With every step watched, this still comes from time to time."""

    def window_passed(self) -> None:
        """Two turns after a window: names that are bound afresh in each turn have let go of its tensors."""

    def concluded(self, error: BaseException | None) -> None:
        """Watching is over, perhaps because `error` ended the program."""

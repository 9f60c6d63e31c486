"""The events that the watcher tells. Each thread has observers of its own."""

from __future__ import annotations

from collections.abc import Sequence

from gradsan._model.backward_view import BackwardView
from gradsan._model.events import AwaitedParameter, Broadcast, Failure, Leaf, Op, OptimizerRecord, Update
from gradsan._model.inspector import TensorId
from gradsan._model.sites import Site
from gradsan._model.spoilage import LateLoss


class Observer:
    """A view, a graph, a failure or a tensor's id is good during the event only."""

    # Whether it reasons from what did not happen, and so must see forward, backward and update on its own thread.
    needs_whole_iteration = False

    def pass_starts(self, view: BackwardView) -> None:
        """A watched backward pass is about to run."""

    def pass_ended(self, view: BackwardView) -> None:
        """A watched backward pass has run."""

    def pass_failed(self, view: BackwardView, failure: Failure) -> None:
        """A backward pass has raised, whether it was watched or not."""

    def losses_spoiled(self, losses: Sequence[LateLoss]) -> None:
        """These losses of unwatched passes were not finite. They come in order, at the next watched pass or the end."""

    def update_starts(self, optimizer: OptimizerRecord) -> None:
        """A watched optimizer is about to step, with no closure."""

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        """A watched update has been given these leaves. Their accounts do not show it yet."""

    def ticked(self, idle: bool) -> None:
        """A watched loop has gone round; an `idle` one without calling backward."""

    def forward_starts(self) -> None:
        """The first node since an update is about to be built."""

    def grad_missing(self, op: Op, tensor: TensorId) -> None:
        """The program has read a `.grad` that is None from a tensor that requires one."""

    def compared(self, op: Op, first: TensorId, second: TensorId) -> None:
        """The program is about to subtract, compare or blend two tensors."""

    def exposed(self, op: Op, tensor: TensorId) -> None:
        """The operation is about to use memory that NumPy owns, or to write through `.data`: torch counts neither."""

    def handed_out(self, op: Op, tensor: TensorId, result: TensorId) -> None:
        """The operation has given out the tensor's values without their graph. The result may be no tensor."""

    def restoring(self, site: Site, pairs: Sequence[tuple[TensorId, TensorId]]) -> None:
        """`load_state_dict` is about to copy the second of each pair into the first, a parameter."""

    def optimizer_refused(self, failure: Failure, given: Sequence[TensorId]) -> None:
        """An optimizer has raised on being given these tensors."""

    def optimizer_ended(self, optimizer: OptimizerRecord) -> None:
        """An optimizer is being destroyed, and its parameters may follow."""

    def broadcast(self, changed: Sequence[Broadcast]) -> None:
        """DistributedDataParallel has changed these buffers."""

    def replica_refused(self, failure: Failure, awaited: Sequence[AwaitedParameter], finds_unused: bool) -> None:
        """DistributedDataParallel has refused a forward call, since it still waits for gradients."""

    def window_closed(self) -> None:
        """Close watching stops for now. With every step watched, this still comes from time to time."""

    def window_passed(self) -> None:
        """Two iterations after a window: names that are bound afresh in each have let go of its tensors."""

    def program_failed(self, failure: Failure) -> None:
        """An exception has ended the watched code. `concluded` follows."""

    def concluded(self, failed: bool) -> None:
        """Watching is over; in a notebook, only for this cell."""

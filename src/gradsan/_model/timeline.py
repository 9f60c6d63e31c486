"""One thread's passes, updates and operations, in the order in which they happened.

An **iteration** ends when a call of backward comes round again, or when the program moves on to another loop. The
timeline numbers the iterations of the whole run, and `--steps` and `fix` use those numbers. Each call also counts the
iterations in which it has run, and a finding gives that count, since it is the one of the loop that the user sees.

Three finer times order the events within an iteration:

- a **date** is PyTorch's count of nodes, which also dates a node that nobody has watched;
- a **moment** passes with each backward pass and each update;
- a **tick** passes with each round of a watched loop, whether it calls backward or not.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable

from gradsan._model.events import (
    PASSES_KEPT,
    BackwardPass,
    BackwardSite,
    CellRun,
    Leaf,
    Op,
    OptimizerRecord,
    Update,
    Write,
)
from gradsan._model.origins import Origins
from gradsan._model.sites import Site, Spot

# Rules look no further back than the updates of a few iterations, even with several optimizers.
_UPDATES_KEPT = 64
# That is several iterations of a large model.
_WRITES_KEPT = 20_000


class Timeline:
    def __init__(self, in_separate_loops: Callable[[Site, Site], bool]) -> None:
        self._in_separate_loops = in_separate_loops
        # These are always kept.
        self.passes: deque[BackwardPass] = deque(maxlen=PASSES_KEPT)
        self.updates: deque[Update] = deque(maxlen=_UPDATES_KEPT)
        self.optimizers: dict[int, OptimizerRecord] = {}  # those that are alive
        self.cell_runs: list[CellRun] = []
        self.pass_count = 0
        self.update_count = 0
        self.iteration = 0
        self.moment = 0
        self.boundary = 0  # nodes dated before this were there when a pass last closed
        self.last_freeing = 0  # the date of the last pass that did not retain its graph, before the latest pass
        self.calls_seen = 0  # calls of backward in this iteration
        self.calls_expected = 0  # and in the one before
        self.finite_loss_in = 0  # the last unwatched iteration whose loss is known to be finite
        self.has_compiled = False  # if so, an optimizer may be stepping where no hook of ours runs
        self.is_split = False  # whether other threads run parts of this one's iterations
        self.has_foreign_nodes = False  # whether a watched pass has met a node that another thread built
        self.has_backward_hooks = False  # if so, the program may be using gradients that it never reads from `.grad`
        self._closings = 0  # updates, and passes that close
        # These come from close watch.
        self.leaves: dict[int, Leaf] = {}  # those that are alive
        self.parameters: dict[Leaf, None] = {}  # what the table of parameters lists, alive or not, in order
        self.ops: deque[Op] = deque()  # of the open window
        self.writes: deque[Write] = deque(maxlen=_WRITES_KEPT)
        self.origins = Origins()
        self.crossed: set[Site] = set()  # sites whose nodes a backward pass is known to have run
        self.found_gradients: set[Spot] = set()  # the reads of `.grad` that have ever found one
        self.tick = 0
        self.seen_from = 0  # operations have been seen without a gap since this date
        self.troubled = -2  # the last moment at which a result was not finite
        self.awaits_forward = False  # whether no node has been built since the last watched update

    def add_pass(self, call: BackwardSite, seq: int, retains: bool, creates: bool, fills_grad: bool) -> BackwardPass:
        self.moment += 1
        self.pass_count += 1
        if self.passes and not self.passes[-1].retains:
            self.last_freeing = max(self.last_freeing, self.passes[-1].seq)
        # Derivatives taken one after another for one loss belong to one iteration.
        closes = not ((creates and not fills_grad) or (retains and call.internal))
        if closes or call.closings != self._closings:
            self._count_iteration(call)
        if closes:
            self._closings += 1
            self.boundary = seq
        moment, updates = self.moment, self.update_count
        run = BackwardPass(call, call.iteration, seq, seq, moment, updates, retains, creates, fills_grad, closes)
        call.closings = self._closings
        call.first = call.first or run
        call.history.append(run)
        self.passes.append(run)
        return run

    def _count_iteration(self, call: BackwardSite) -> None:
        comes_round = call.run_iteration == self.iteration
        if comes_round or (call.first is None and self._starts_a_loop(call)):
            self.iteration += 1
            self.calls_expected = self.calls_seen
            self.calls_seen = 1
        else:
            self.calls_seen += 1
        call.iteration += 1
        call.run_iteration = self.iteration

    def _starts_a_loop(self, call: BackwardSite) -> bool:
        """A new call may also join the running iteration, as a generator's joins that of its critic."""
        if not self.passes:
            return True
        last = self.passes[-1]
        return last.iteration > 1 and self._in_separate_loops(last.call.site, call.site)

    def add_nested_pass(
        self, seq: int, retains: bool, creates: bool, fills_grad: bool, inner_call: BackwardSite | None = None
    ) -> BackwardPass:
        """A pass inside the running one. It is counted, and not listed."""
        self.moment += 1
        self.pass_count += 1
        if not retains:
            self.last_freeing = seq
        call, moment, updates = self.passes[-1].call, self.moment, self.update_count
        run = BackwardPass(call, call.iteration, seq, seq, moment, updates, retains, creates, fills_grad, False, True)
        run.inner_call = inner_call
        return run

    def by_another_route(self, run: BackwardPass) -> BackwardPass | None:
        """The pass before, if a library has called the same function of the program's from two places of its own.

        A solver does so for its first evaluation of a closure and for the later ones.
        """
        if run.nested or len(self.passes) < 2 or self.passes[-1] is not run:
            return None
        last = self.passes[-2]
        is_other_call = last.call is not run.call and not run.call.internal
        return last if is_other_call and last.closes and are_one_callback(last.call.site, run.call.site) else None

    def add_update(self, site: Site, optimizer: OptimizerRecord | None, seq: int, nested: bool) -> Update:
        self.moment += 1
        self.update_count += 1
        self._closings += 1
        iteration = self.passes[-1].iteration if self.passes else None
        update = Update(site, seq, self.moment, optimizer, iteration, nested)
        self.updates.append(update)
        if optimizer is not None:
            optimizer.last = update
            optimizer.steps += 1
        return update

    def last_iterations(self, count: int) -> range:
        """The latest so many, the current one included."""
        return range(max(1, self.iteration - count + 1), self.iteration + 1)

    def freeing_passes(self, before: BackwardPass) -> list[BackwardPass]:
        """The earlier passes that did not retain their graph."""
        return [run for run in self.passes if run is not before and not run.retains]


def are_one_callback(first: Site, second: Site) -> bool:
    """Whether the stacks differ only in the library code that lies between the program's own functions."""
    own = [[spot for spot in site.spots if not spot.library] for site in (first, second)]
    if own[0] != own[1] or not own[0]:
        return False
    inner = [site.spots[: site.spots.index(own[0][0])] for site in (first, second)]
    return inner[0] == inner[1]


def ancestors(ops: Iterable[Op]) -> set[Op]:
    """The operations, and all that their arguments came from."""
    found = set(ops)
    stack = list(found)
    while stack:
        for source in stack.pop().inputs:
            if source not in found:
                found.add(source)
                stack.append(source)
    return found

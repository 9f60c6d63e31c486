"""The closing line, which says what was watched. Having watched nothing is never reported as clean."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._model.schedule import Schedule
from gradsan._model.timeline import Timeline
from gradsan._words import counted, listed

_STRETCHES_SHOWN = 3  # of watched iterations, so that the closing line stays one line


@dataclass(frozen=True)
class Coverage:
    passes: int
    updates: int
    iterations: int  # of the busiest thread
    schedule: Schedule | None  # likewise
    fault: str | None  # of ours, which ended the watch
    has_broken_rules: bool
    stopped_by: str | None  # the class of the exception that ended the watched code
    unwatched_children: str | None  # a remark on child processes, if they are not watched
    trains_nothing: bool  # whether some parameters could train, and none has got a gradient and moved

    def sentence(self, has_findings: bool) -> str:
        passes = counted(self.passes, "backward pass", "backward passes")
        if self.fault:
            return f"a fault in gradsan ended the watch after {passes} ({self.fault})"
        if not self.passes and self.updates:
            return f"saw {counted(self.updates, 'update')}, and no backward pass"
        if not self.passes and self.stopped_by is not None and "torch" in sys.modules:
            stopped = f"no backward pass was seen; stopped by {self.stopped_by}"
            return stopped if has_findings else f"{stopped}, for which gradsan has no explanation"
        if not self.passes:
            why = "torch was never imported" if "torch" not in sys.modules else self.unwatched_children
            unknown = "no backward pass was seen, so nothing is known about the gradients"
            return f"{unknown} ({why})" if why else unknown
        seen = f"saw {passes}"
        if self.schedule is not None and self.schedule.watched_iterations < self.iterations:
            seen += f", and watched {_watched_iterations(self.schedule)} of {self.iterations:,} closely"
        if has_findings:
            return seen
        if self.stopped_by is not None:
            return f"{seen}; stopped by {self.stopped_by}, for which gradsan has no explanation"
        if self.trains_nothing:
            why = "and gradsan has no explanation" if self.updates else "since no update was seen"
            return f"{seen}; nothing was trained, {why}"
        if self.schedule is not None and self.schedule.bad_iterations:
            return f"{seen}; {_bad_losses(self.schedule)}"
        if self.schedule is not None and self.schedule.unread_losses:
            losses = counted(self.schedule.unread_losses, "loss", "losses")
            return f"{seen}; could not check {losses} for NaN, since the device may not be waited for"
        if self.has_broken_rules:
            return f"{seen}; the other rules found no fault"
        return f"{seen}; found no fault"


def unseen(timelines: Sequence[Timeline]) -> list[str]:
    """What could not be seen in this run."""
    lines = []
    if any(timeline.has_compiled for timeline in timelines):
        lines.append("operations in compiled code were not seen, so a fault there may be missed; `--eager` shows them")
    if any(timeline.has_foreign_nodes and not timeline.is_split for timeline in timelines):
        lines.append("operations that other threads ran for these backward passes were not seen")
    if shards := sum(leaf.is_shard for timeline in timelines for leaf in list(timeline.parameters)):
        lines.append(
            f"only this rank's shard was seen of {counted(shards, 'parameter')}, so a zero gradient may be missed"
        )
    return lines


def _bad_losses(plan: Schedule) -> str:
    """A few that a GradScaler or the program has skipped get no finding, but the run is not clean either."""
    when = f"iteration {plan.first_bad:,}"
    if plan.bad_iterations > 1:
        when += f" and {plan.bad_iterations - 1:,} more"
    return f"the loss was not finite in {when}"


def _watched_iterations(plan: Schedule) -> str:
    """`iterations 1-40, 199, 398 and 12 more`."""
    if not plan.watched:
        return "no iteration"
    shown = plan.watched[:_STRETCHES_SHOWN]
    parts = [f"{span[0]}-{span[-1]}" if len(span) > 1 else f"{span[0]}" for span in shown]
    if others := plan.watched_iterations - sum(map(len, shown)):
        parts.append(f"{others:,} more")
    noun = "iterations" if plan.watched_iterations > 1 else "iteration"
    return f"{noun} {listed(parts, len(parts))}"

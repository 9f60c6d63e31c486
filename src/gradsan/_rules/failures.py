"""Errors that autograd raises: hand each to the rule for its cause, and follow what the program does with it."""

from __future__ import annotations

import ast
from itertools import pairwise

from gradsan._findings import Finding
from gradsan._model.events import BackwardSite
from gradsan._model.sites import Site
from gradsan._rules import cut_errors, pictures, subjects
from gradsan._rules.finding_store import Entry, FindingStore
from gradsan._rules.inplace_overwrite import leaf_written
from gradsan._rules.lifetimes import explain_freed
from gradsan._rules.overwrites import explain_overwritten
from gradsan._rules.rule import Rule
from gradsan._source.files import LOOPS
from gradsan._source.naming import events, in_iteration
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.recorder import Recorder
from gradsan._words import counted, steps_option

# How errors begin that autograd itself raises outside a backward pass.
_FORWARD_ERRORS = ("a leaf Variable that requires grad", "a view of a leaf Variable that requires grad")
_SPLIT = (
    "threads share the forward pass, backward and the update here, and each is watched by itself; "
    "with all three on one thread the cause can be traced"
)


class Failures(Rule):
    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._known: dict[tuple[BackwardSite, str], list[Finding]] = {}
        self._open: list[Entry] = []
        self._open_site: Site | None = None

    def pass_failed(self, view: BackwardView, error: RuntimeError) -> None:
        text = str(error)
        self._went_on()
        key = view.run.call, text[:40]
        if key not in self._known or self.recorder.schedule.is_rare(key, 2):
            found = [] if self.recorder.threads.is_split else _explain(view, error, text)
            found = found or [self._unexplained(view, text)]
            self._known[key] = [pictures.with_graph(finding, view) for finding in found]
        self._open = self.finding_store.raised(self._known[key], error, subjects.of_pass(view))
        self._open_site = view.run.call.site
        self.recorder.notice((view.run.call.site, "failed"), 2, 2)

    def pass_ended(self, view: BackwardView) -> None:
        self._went_on()

    def concluded(self, error: BaseException | None) -> None:
        if type(error) is RuntimeError and str(error).startswith(_FORWARD_ERRORS):
            self.finding_store.raised(
                [leaf_written(self.names, self.recorder.sites.raised_at(error.__traceback__))], error
            )
        elif self._open_site is not None and not self._gave_up(self._open_site):
            self._went_on()

    def _went_on(self) -> None:
        if self._open:
            self.finding_store.went_on([entry for entry in self._open if not entry.escaped])
        self._open = []

    def _gave_up(self, site: Site) -> bool:
        """Whether the handler is a catch-all around the whole loop, which ends the training and so is no plan."""
        looped = False
        for spot in site.spots:
            chain = self.recorder.source.local_chain(spot)
            for node, inner in reversed(list(pairwise(chain))):
                looped = looped or isinstance(node, LOOPS)
                if isinstance(node, ast.Try) and inner in node.body:
                    caught = " ".join(
                        ast.unparse(handler.type) if handler.type else "Exception" for handler in node.handlers
                    )
                    if "RuntimeError" in caught or "Exception" in caught:
                        return looped and "RuntimeError" not in caught
        return False

    def _unexplained(self, view: BackwardView, text: str) -> Finding:
        graph, run = view.graph, view.run
        place = self.names.place(run.call.site)
        older = sum(graph.seq[node] < view.previous.end for node in graph.inner) if view.previous else 0
        facts = (
            f"its graph has {counted(len(graph.inner), 'operation')} and "
            f"{counted(len(graph.leaves), 'leaf', 'leaves')}; "
            f"{older:,} of the operations date from earlier iterations"
        )
        earlier = (
            f"{counted(self.recorder.pass_count - 1, 'backward pass', 'backward passes')} "
            f"and {counted(run.updates, 'update')} came before it"
        )
        steps = steps_option(self.recorder.turn - 1, self.recorder.turn)
        notes = [facts, earlier]
        if view.freed_before is None:
            notes.append(f"this iteration was not watched closely; {steps} may tell more")
        if self.recorder.threads.is_split:
            notes = [_SPLIT]
        return Finding(
            kind="unexplained-error",
            severity="error",
            message="backward failed, and gradsan could not find the cause",
            name=None,
            location=place,
            events=events(("needed", place, run.iteration, "raised" + in_iteration(run.iteration))),
            notes=(f"PyTorch said: {text.splitlines()[0][:300] if text else 'nothing'}", *notes),
        )


def _explain(view: BackwardView, error: RuntimeError, text: str) -> list[Finding]:
    if "backward through the graph a second time" in text:
        return explain_freed(view)
    if "modified by an inplace operation" in text:
        return explain_overwritten(view, error)
    if "does not require grad and does not have a grad_fn" in text:
        return cut_errors.loss_without_graph(view)
    if "appears to not have been used in the graph" in text:
        return cut_errors.unused_input(view)
    return []

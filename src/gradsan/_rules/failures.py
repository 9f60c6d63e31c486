"""Errors that autograd and DDP raise: find each one's cause, and follow what the program does with it."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from itertools import pairwise

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._kinds.groups import SPENT_GRAPH
from gradsan._kinds.inferences import UnwatchedIteration
from gradsan._kinds.unexplained_error import UnexplainedPass
from gradsan._model.backward_view import BackwardView
from gradsan._model.errors import Error, complaint_in, error_in
from gradsan._model.events import AwaitedParameter, BackwardPass, Broadcast, Failure, Op
from gradsan._model.sites import Site
from gradsan._rules import cut_errors, failed_backward, freed, leaf_writes, replicas, subjects
from gradsan._rules.broadcasts import Broadcasts
from gradsan._rules.overwrites import Overwrites
from gradsan._rules.pictures import graph_picture
from gradsan._rules.refusals import explanations
from gradsan._rules.reruns import Reruns
from gradsan._source.syntax import LOOPS

# So many characters tell one message from another, and come before its varying numbers.
_MESSAGE_START = 40
# An error that the program keeps catching is diagnosed afresh this often, and then ever more rarely.
_FREE_DIAGNOSES = 2
# The cause of an error most often lies in its own iteration or in the one before.
_RERUN_ITERATIONS = 2


class Failures(Rule):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._known: dict[object, list[Diagnosis]] = {}
        self._raised_at: Site | None = None  # of the latest error
        self._explained: str | None = None  # the text of the latest pass's error
        self._last_loss: tuple[BackwardPass, list[Op]] | None = None
        self._broadcasts = Broadcasts(self.evidence)
        self._silent_overwrite: Diagnosis | None = None

    def broadcast(self, changed: Sequence[Broadcast]) -> None:
        self._broadcasts.add(changed)

    def window_closed(self) -> None:
        self._broadcasts.hidden.clear()

    def pass_starts(self, view: BackwardView) -> None:
        self._silent_overwrite = self._broadcasts.silent_overwrite(view) if self._broadcasts.hidden else None

    def pass_ended(self, view: BackwardView) -> None:
        self.engine.errors_were_caught()
        self._explained = None
        if view.run.fills_grad and not view.run.nested:
            self._last_loss = view.run, view.loss_ops
        if self._silent_overwrite is not None:
            self.engine.report(self._silent_overwrite)

    def pass_failed(self, view: BackwardView, failure: Failure) -> None:
        self.engine.errors_were_caught()
        error = error_in(failure.text)
        if error is Error.ANOMALY:
            return  # the rule for NaN explains it
        if explanations.is_of_inner_call(error):
            return
        is_foreign = error is None and failure.error_class != "RuntimeError"
        key = view.run.call, failure.text[:_MESSAGE_START]
        if key not in self._known or self.engine.affords(key, _FREE_DIAGNOSES):
            causes = self._causes(view, failure)
            if not causes and is_foreign:
                return
            self._known[key] = causes or [self._unexplained(view, failure.text)]
            about = subjects.of_pass(view)
            for cause in self._known[key]:
                cause.subjects = about
                cause.picture = graph_picture.draw(self.evidence, view, cause)
        self.engine.explain(failure, self._known[key])
        self._explained = failure.text
        self._raised_at = failure.site

    def _causes(self, view: BackwardView, failure: Failure) -> list[Diagnosis]:
        text = failure.text
        error = error_in(text)
        if refused := explanations.of_pass(self.evidence, view, failure, error):
            return refused
        if error is None and (failed := failed_backward.explain(self.evidence, view, failure)) is not None:
            return [Diagnosis(failed)]
        if self.timeline.is_split:
            return []
        if in_notebook := Reruns(self.evidence, view).explain(error):
            return in_notebook
        if error is Error.FREED:
            return freed.explain(self.evidence, view)
        if error is Error.OVERWRITTEN:
            return self._overwritten(view, text)
        if error is Error.NO_GRAPH:
            return cut_errors.loss_without_graph(self.evidence, view)
        if error is Error.UNUSED_INPUT:
            return cut_errors.unused_input(self.evidence, view)
        return []

    def _overwritten(self, view: BackwardView, text: str) -> list[Diagnosis]:
        complaint = complaint_in(text)
        if complaint is None:
            return []
        causes = Overwrites(self.evidence, view).explain(complaint)
        if any(cause.kind.name in SPENT_GRAPH for cause in causes):
            return causes  # a graph that should be gone is the cause, whoever has overwritten it
        broadcast = self._broadcasts.explain(view, complaint)
        return [broadcast] if broadcast else causes

    def _unexplained(self, view: BackwardView, text: str) -> Diagnosis:
        graph, timeline = view.graph, self.timeline
        facts = UnexplainedPass(
            text=text,
            needed=self.names.place(view.site),
            iteration=view.run.iteration,
            operations=len(graph.inner),
            old_operations=len(graph.older_than(view.previous_end)),
            leaves=len(graph.leaves),
            earlier_passes=timeline.pass_count - 1,
            earlier_updates=view.run.updates,
            is_split=timeline.is_split,
        )
        if view.is_watched or timeline.is_split:
            return Diagnosis(facts)
        return Diagnosis(facts, inference=UnwatchedIteration(timeline.last_iterations(_RERUN_ITERATIONS)))

    def replica_refused(self, failure: Failure, awaited: Sequence[AwaitedParameter], finds_unused: bool) -> None:
        run = next((run for run in reversed(self.timeline.passes) if run.fills_grad), None)
        if run is None:
            return
        watched, loss_ops = self._last_loss or (None, None)
        cause = replicas.explain(
            self.evidence, failure, run, loss_ops if watched is run else None, awaited, finds_unused
        )
        self.engine.explain(failure, [cause])
        self._raised_at = failure.site

    def optimizer_refused(self, failure: Failure, given: Sequence[object]) -> None:
        self._raised_at = failure.site

    def program_failed(self, failure: Failure) -> None:
        error = error_in(failure.text)
        if failure.text == self._explained:
            return
        if failure.error_class == "RuntimeError" and error is Error.LEAF_WRITTEN:
            causes = [leaf_writes.leaf_written(self.evidence, failure)]
        else:
            causes = explanations.of_call(self.evidence, failure, error)
        if causes:
            self.engine.errors_were_caught()
            self.engine.explain(failure, causes)
            self._raised_at = None

    def concluded(self, failed: bool) -> None:
        if self._raised_at is not None and not self._gave_up(self._raised_at):
            self.engine.errors_were_caught()

    def _gave_up(self, site: Site) -> bool:
        """Whether the handler is a catch-all around the whole loop, which ends the training and so is no plan."""
        looped = False
        for spot in site.spots:
            for node, inner in reversed(list(pairwise(self.source.local_chain(spot)))):
                looped = looped or isinstance(node, LOOPS)
                if not isinstance(node, ast.Try) or inner not in node.body:
                    continue
                caught = [ast.unparse(handler.type) if handler.type else "Exception" for handler in node.handlers]
                if any("RuntimeError" in classes for classes in caught):
                    return False
                if any("Exception" in classes for classes in caught):
                    return looped
        return False

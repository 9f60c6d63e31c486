"""A tensor made in one iteration feeds the next with its graph."""

from __future__ import annotations

from dataclasses import dataclass

from gradsan._engine.diagnosis import Kind
from gradsan._engine.vocabulary import Vocabulary, agree, event, line_of
from gradsan._findings import Finding, Fix
from gradsan._kinds.old_graph import OldGraph

KIND = Kind("carried-state", "a tensor made in one iteration feeds the next with its graph", rank=20)


@dataclass(frozen=True, kw_only=True)
class CarriedState(OldGraph):
    kind = KIND

    in_list: bool = False  # whether it is added to a collection
    nested: bool = False  # whether the name is that of a container of tensors
    recurrent: bool = False  # whether it is the state of a recurrent layer
    is_guess: bool = False  # whether only the source, and no watched run, shows that it is carried

    def worded(self, words: Vocabulary) -> Finding:
        words = self.vocabulary(words)
        what = "one iteration's graph"
        if cell := self.repeating_cell:
            what = f"the graph of one run of cell {cell.cell}"
        verbs = ("seems to carry", "seem to carry") if self.is_guess else ("carries", "carry")
        message = f"{self.subject} {agree(self.names, *verbs)} {what} into the next"
        if self.rerun:
            built = event("built", self.built, self.built_in, "graph built by an earlier run of this cell")
        else:
            built = words.dated("built", self.built, self.built_in, "graph built")
        notes = [self.symptom_note()]
        earlier = f"earlier {words.iteration}s"
        if self.symptom == "freed":
            notes.append(f"retain_graph=True is no repair: each backward would then walk all {earlier} too")
        elif self.symptom in ("silent", "outdated"):
            notes.append(f"each backward also walks the {earlier}, which were computed with earlier weights")
        return self.story(words, message, [built], notes, self._fixes(words))

    def _fixes(self, words: Vocabulary) -> list[Fix]:
        subject, iteration = self.subject, words.iteration
        afresh = (
            f"empty {subject} after each backward" if self.in_list else f"start {subject} afresh after each backward"
        )
        reset = f"to backpropagate each {iteration} once, {afresh}"
        if self.is_term:
            why = (
                "what it still holds has been backpropagated already; "
                "detached, that part of the loss would train nothing"
            )
            return [Fix("reset", why, reset)]
        if self.starves_all:
            why = f"backward reaches {self.lost} only through {subject}, so detaching would stop that training"
            return [Fix("reset", why, reset)]
        fixes = [self._detach(words)]
        if self.recurrent:
            fixes.append(
                Fix("manual", "", f"if gradients should reach back into earlier {iteration}s, use `gradsan.tbptt`")
            )
        fixes.append(Fix("reset", "", f"if {iteration}s are meant to be independent, {afresh}"))
        return fixes

    def _detach(self, words: Vocabulary) -> Fix:
        if self.in_list:
            action = (
                f"to store the values without their graph, detach what {line_of(self.location, self.location)} stores"
            )
        else:
            action = f"to carry the values without their graph, detach {self.subject} between {words.iteration}s"
        if self.nested:
            action += " (`gradsan.detach` takes whole tuples, lists and dicts)"
        if self.starved is None:
            why = f"the values carry over, and gradients stop at the start of the {words.iteration}"
        elif self.starves:
            why = f"the rest of the model keeps training; {self.lost} would get no gradient through {self.pronoun}"
        else:
            why = f"everything that is trained also gets its gradient from the current {words.iteration}"
        return Fix("detach", why, action)

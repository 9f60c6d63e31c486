"""What a finding says of the part of it that was not observed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from gradsan._engine.diagnosis import Inference
from gradsan._engine.vocabulary import Vocabulary, agree, named
from gradsan._words import quoted


@dataclass(frozen=True)
class UnwatchedBuilding(Inference):
    iteration: int | None  # in which the graph was built, if that is known
    from_watched_iteration: bool  # whether its lines are those of the same nodes in a watched iteration
    rerun: range | None

    def steps(self) -> range | None:
        return self.rerun

    def note(self, words: Vocabulary) -> str:
        subject = f"iteration {self.iteration:,}" if self.iteration else "the building of this graph"
        basis = "an iteration that was" if self.from_watched_iteration else "the live tensors and the source"
        note = f"{subject} was not watched closely, so its lines come from {basis}; "
        note += f"{words.closer_look(self.rerun)} watches it"
        if words.closer is not None and not self.iteration:  # such a watch may have begun after the building
            note += ", if the watch begins early enough"
        return note


@dataclass(frozen=True)
class UnwatchedIteration(Inference):
    rerun: range
    is_current: bool = True

    def steps(self) -> range | None:
        return self.rerun

    def note(self, words: Vocabulary) -> str:
        which = "this" if self.is_current else "that"
        return f"{which} iteration was not watched closely; {words.closer_look(self.rerun)} may tell more"


@dataclass(frozen=True)
class UnseenWrite(Inference):
    found_in_source: bool
    rerun: range | None  # None if the iteration was watched

    def steps(self) -> range | None:
        return self.rerun

    def note(self, words: Vocabulary) -> str:
        how = "this line comes from the source" if self.found_in_source else "the writer is unknown"
        if self.rerun is None:
            return f"the write did not come from a torch function of this thread, so {how}"
        return f"the write was not watched, so {how}; {words.closer_look(self.rerun)} watches it"


class BeforeTheWatch(Inference):
    def note(self, words: Vocabulary) -> str:
        return "this graph was built and freed before the watch began, so its line comes from the source"


class Postmortem(Inference):
    def note(self, words: Vocabulary) -> str:
        return (
            "this error was not watched, so the report rests on the live tensors and the source; "
            "the cells are watched from now on, and running them again from the top tells more"
        )


class Premise(Enum):
    """What the source cannot show, and a kind of fault needs. Names take the place of the braces."""

    LOOP_REPEATS = "the loop runs more than once"
    LOOP_IS_LONG = "the loop runs many times"
    BOTH_PASSES_RUN = "both passes run"
    SAVED_ITSELF = "the saved value is the tensor itself, and not a copy made by a cast"
    UPDATE_CHANGES_THEM = "the update changes these weights"
    CAST_CHANGES_IT = "the cast changes the device or the type"
    GRADIENTS_ARE_ON = "gradients are on where it is computed"
    OUTPUT_IS_AS_SHOWN = "the output is computed only as the source shows"
    SHOULD_LEARN = "{weights} should learn from this loss"
    NOT_CLEARED_ELSEWHERE = "no code that was not seen clears it"
    NOT_USED_ELSEWHERE = "no code that was not seen uses the gradient"
    NO_OLD_GRAPH = "the model and the data hold no graph from an earlier iteration"
    MEANT_AS_COPY = "the snapshot is meant to keep the values that it had"


@dataclass(frozen=True, kw_only=True)
class Assumptions(Inference):
    """The program was read, and not run."""

    premise: Premise
    weights: Sequence[str] = ()  # those that the premise speaks of
    rests_on_setting: bool = False  # whether a setting chooses between two graphs, of which one has the fault
    setting: str | None = None
    unseen_models: Sequence[str] = ()
    has_unseen_caller: bool = False  # whether the loop is taken to be in code that was not seen
    repeated_method: str | None = None  # what that code has to call more than once
    framework: str | None = None  # which calls backward, where the program does not
    possible_reset: str | None = None  # a line that leads to code which was not followed, and could drop the graph
    is_conditional: bool = False
    is_caught: bool = False

    @property
    def rests_on_unseen(self) -> bool:
        """Whether a model, a caller, a hook or a setting that was not followed could make the program right."""
        return bool(self.unseen_models or self.possible_reset) or self.has_unseen_caller or self.rests_on_setting

    def note(self, words: Vocabulary) -> str:
        parts = [self.premise.value.format(weights=quoted(self.weights) or "the weights")]
        if self.rests_on_setting:
            parts.append(f"{named(self.setting, 'a setting')} comes out the way that leads here")
        if self.unseen_models:
            verb = agree(self.unseen_models, "detaches", "detach")
            parts.append(f"{quoted(self.unseen_models)}, whose source was not seen, can be trained and {verb} nothing")
        if self.repeated_method:
            parts.append(f"`{self.repeated_method}` is called repeatedly, by code that does not reset its state")
        if self.possible_reset:
            parts.append(f"the code behind {self.possible_reset}, which was not followed, does not drop the old graph")
        if self.framework:
            parts.append(f"{self.framework} calls backward on the loss that it is given")
        if self.is_conditional:
            parts.append("the conditions around the marked lines let them all run")
        if self.is_caught:
            parts.append("the program catches this error")
        return "assumes that " + ", and that ".join(parts)

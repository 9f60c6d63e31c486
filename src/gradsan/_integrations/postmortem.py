"""Hand the rules what is left of an error that was not watched: its traceback, and the live tensors."""

from __future__ import annotations

import traceback
from types import TracebackType

from torch import Tensor

from gradsan._engine.diagnosis import Diagnosis
from gradsan._ownership.code import is_hidden, is_library
from gradsan._rules.postmortem import Postmortem
from gradsan._torch.private import ENGINE_DOOR
from gradsan._watch import heap_search, tensors
from gradsan._watch.recorder import Recorder


def backward_outputs(trace: TracebackType) -> list[Tensor] | None:
    """What a failed pass started from; None if the traceback is not of a pass."""
    for frame, _ in traceback.walk_tb(trace):
        if frame.f_code.co_name == ENGINE_DOOR:
            return tensors.tensors_in([heap_search.variables(frame).get(frame.f_code.co_varnames[0])])
    return None


def explain(recorder: Recorder, text: str, trace: TracebackType, rerun: bool) -> Diagnosis:
    """`rerun` says that the cell which failed had been run before."""
    frames = [frame for frame, _ in traceback.walk_tb(trace)]
    own = [frame for frame in frames if not is_hidden(frame.f_code) and not is_library(frame.f_code.co_filename)]
    frames_before, recorder.final_frames = recorder.final_frames, own[::-1]
    try:
        outputs = recorder.lend_all(backward_outputs(trace) or ())
        return Postmortem(recorder.engine.evidence, recorder.sites.raised_at(trace), outputs, rerun).diagnosis(text)
    finally:
        recorder.final_frames = frames_before
        recorder.lent.clear()

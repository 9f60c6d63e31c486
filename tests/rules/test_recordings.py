"""The recordings are those of today's programs and today's watcher."""

import forks
import pytest
from rules.record import record
from rules.replay import HERE, PROGRAMS, RECORDINGS, Replay


def findings(replay):
    return [entry.finding for entry in replay.run().store.entries()]


def test_each_program_has_its_recording():
    recorded = {path.name.removesuffix(".json.gz") for path in RECORDINGS.iterdir()}
    assert recorded == set(PROGRAMS)
    assert [name for name in PROGRAMS if Replay(name).recording["source"] != PROGRAMS[name]] == []


def test_a_replay_needs_no_torch():
    program = "import sys; sys.modules['torch'] = None; from rules.replay import *; print(Replay('stale').run().broken)"
    done = forks.fresh("-c", program, cwd=HERE.parent)
    assert done.out == "[]\n", done.err


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_new_recording_gives_the_findings_of_the_live_run_and_of_the_stored_one(name, tmp_path):
    record(name, tmp_path)
    fresh = Replay(name, folder=tmp_path)
    messages = [finding.message for finding in findings(fresh)]
    assert messages == fresh.recording["messages"]
    assert messages == [finding.message for finding in findings(Replay(name))]

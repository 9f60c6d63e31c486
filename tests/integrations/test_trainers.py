"""Lightning, the Transformers Trainer and Accelerate. Each test runs all of one framework's programs in one process."""

import json
import re
from pathlib import Path

import forks
import pytest

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("trainers.py")


def results(framework, folder):
    done = forks.forked(PROGRAMS, framework, cwd=folder)
    assert done.status == 0, done.err
    return json.loads(done.out.splitlines()[-1])


def only(result, kind, name, comment):
    """The one error or warning, which must be at the line that ends in the comment."""
    assert [(finding["kind"], finding["name"]) for finding in result["findings"]] == [(kind, name)], result
    (finding,) = result["findings"]
    assert finding["location"]["source"].endswith(f"# {comment}")
    assert {event["place"]["file"] for event in finding["events"]} <= {str(PROGRAMS)}
    return finding


def label(finding, role):
    return next(event["label"] for event in finding["events"] if event["role"] == role)


def assert_untouched(watched, plain, seen, *stopped):
    assert (watched["error"], watched["findings"], watched["weights"]) == (None, [], plain["weights"])
    statement, *others, closing = watched["notes"]
    assert re.fullmatch(r"(all|\d+ of) \d+ parameters got a gradient and moved", statement)
    assert others == list(stopped)
    assert closing == f"saw {seen}; found no fault"


def test_lightning(tmp_path):
    runs = results("lightning", tmp_path)
    assert_untouched(runs["correct"], runs["plain"], "16 backward passes")
    cancelled = "`self.critic.bias` got only gradients of zero"  # the critic's loss is a difference
    assert_untouched(runs["manual correct"], runs["manual plain"], "32 backward passes", cancelled)

    carried = only(runs["carried"], "carried-state", "self.hidden", "carried")
    assert label(carried, "freed") == "freed in iteration 1 (epoch 0, batch_idx 0, global_step 0)"
    assert label(carried, "needed") == "needed again in iteration 2 (epoch 0, batch_idx 1, global_step 1)"
    assert runs["carried"]["error"].startswith("Trying to backward through the graph a second time")
    assert "error[carried-state]" in runs["carried"]["error"]
    assert "error[carried-state]" not in runs["carried"]["shown"]
    accumulating = only(runs["accumulating"], "carried-state", "self.hidden", "carried")
    assert label(accumulating, "needed") == "needed again in iteration 2 (epoch 0, batch_idx 1, global_step 0)"
    late = only(runs["late"], "carried-state", "self.hidden", "carried")
    assert (late["events"][-1]["iteration"], late["measures"]["global_step"], late["measures"]["epoch"]) == (51, 50, 6)
    assert "--steps" not in runs["late"]["error"]
    for run in ("stale", "stale, no callback"):
        assert only(runs[run], "stale-graph", "self.shares", "stale")["measures"]["global_step"] == 1
    for run in ("leak", "leak, watched twice"):
        assert "global_step" in only(runs[run], "graph-leak", "self.losses", "leak")["notes"][-1]
        assert runs[run]["shown"].count("warning[graph-leak]") == 1
    only(runs["older"], "carried-state", "self.hidden", "older")

    shared = only(runs["shared"], "shared-forward", "fake", "shared")
    assert shared["notes"][-1] == "found at epoch 0, batch_idx 2, global_step 5"
    uncleared = only(runs["uncleared"], "uncleared-grad", "self.generator[0].weight", "uncleared")
    assert "._" not in uncleared["fix"]["action"]

    only(runs["left out"], "untrained-parameter", "self.head.weight", "optimizer")
    only(runs["stray"], "stray-grad", "self.critic.weight", "stray")
    assert [finding["kind"] for finding in runs["rate zero"]["findings"]] == ["lost-update"]


def test_transformers(tmp_path):
    runs = results("transformers", tmp_path)
    assert_untouched(runs["correct"], runs["plain"], "12 backward passes")
    carried = only(runs["carried"], "carried-state", "self.average", "average")
    assert label(carried, "needed") == "needed again in iteration 4 (global_step 1)"
    assert "__self__" not in runs["carried"]["error"]
    assert "global_step" in only(runs["leak"], "graph-leak", "self.losses", "log")["measures"]
    assert [finding["kind"] for finding in runs["rate zero"]["findings"]] == ["lost-update"]


def test_fine_tuning_distilgpt2(tmp_path):
    runs = results("distilgpt2", tmp_path)
    if not runs:
        pytest.skip("the model hub cannot be reached")
    assert_untouched(runs["correct"], runs["plain"], "3 backward passes")
    assert only(runs["carried"], "carried-state", "self.average", "average")["measures"]["global_step"] == 2


def test_accelerate(tmp_path):
    runs = results("accelerate", tmp_path)
    assert_untouched(runs["correct"], runs["plain"], "12 backward passes")
    carried = only(runs["carried"], "carried-state", "state", "state")
    assert label(carried, "needed") == "needed again in iteration 2 (accelerator.step 2)"
    only(runs["discarded"], "discarded-grad", "state", "too soon")

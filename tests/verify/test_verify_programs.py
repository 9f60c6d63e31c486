"""`gradsan verify` on programs whose answer is known."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from verify.verifying import verify, verify_source

HERE = Path(__file__).parent
ANSWERS = {path.parent.name: json.loads(path.read_text()) for path in sorted(HERE.glob("cases/*/case.json"))}
PROGRAMS = tomllib.loads((HERE / "programs.toml").read_text("utf-8"))


@pytest.mark.parametrize("name", [name for name, answer in ANSWERS.items() if answer["kind"]])
def test_a_faulty_case_is_found(name, tmp_path):
    answer = ANSWERS[name]
    shutil.copy(HERE / "cases" / name / "bug.py", tmp_path)
    done = verify(tmp_path, "--iterations", "2", "bug.py")
    (finding,) = done.alarms
    assert (done.status, finding["kind"]) == (1, answer["kind"])
    assert finding["name"] in answer["names"]
    assert finding["location"]["line"] in answer["lines"]


@pytest.mark.parametrize("name", ANSWERS)
def test_a_correct_case_has_no_finding(name, tmp_path):
    script = "fixed.py" if ANSWERS[name]["kind"] else "ok.py"
    shutil.copy(HERE / "cases" / name / script, tmp_path)
    done = verify(tmp_path, "--iterations", "2", script)
    assert (done.status, done.report["findings"]) == (0, []), done.out
    assert {check["status"] for check in done.checks} in ({"right"}, {"on purpose"}), done.out


def assert_as_known(program, done):
    assert done.status == (program["status"] == "wrong"), done.out + done.err
    assert done.checks[0]["status"] == program["status"], done.out
    assert done.says(program.get("says", "")), done.out


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gets_its_verdict(name, tmp_path):
    assert_as_known(PROGRAMS[name], verify_source(tmp_path, PROGRAMS[name]["source"]))


@pytest.mark.parametrize(
    "name",
    [
        "temperature-gets-none",
        "dropout-backward-forgets-its-mask",
        "learned-step-quantiser",
        "home-made-checkpoint-sees-the-last-scale",
        "checkpoint-reads-a-mask-that-is-overwritten",
        "noise-added-at-the-end-of-a-reentrant-checkpoint",
    ],
)
def test_a_device_gives_the_same_verdict(name, tmp_path):
    source = PROGRAMS[name]["source"] + "import simcuda\nassert simcuda.backward_kernels()\n"
    done = verify_source(tmp_path, source, device="simulated")
    assert_as_known(PROGRAMS[name], done)
    assert done.says("the program ran for 3 iterations")


def test_a_checkpoint_that_keeps_only_the_cpus_random_state_is_wrong_on_a_device(tmp_path):
    source = PROGRAMS["home-made-reentrant-checkpoint-with-relu-and-norm"]["source"]
    assert verify_source(tmp_path, source, device="simulated").says("if the device's random generator is put back")

"""Every program in cases/ gets its known answer, and no correct one gets an error or a warning.

The text that people read is kept in snapshots/. To renew it, run with UPDATE_SNAPSHOTS=1 and read the diff.
"""

import importlib.util
import json
import os
import re
import shutil
from pathlib import Path

import forks
import pytest
import torch

from gradsan._report import json_format, terminal
from gradsan._watch import private

HERE = Path(__file__).parent
ANSWERS = {path.parent.name: json.loads(path.read_text()) for path in sorted(HERE.glob("cases/*/case.json"))}
# Sizes and operation names differ between releases, so the text is compared on the pinned one only.
PINNED = f"torch=={torch.__version__.split('+')[0]}\n" in (HERE.parent / "constraints.txt").read_text()
# The founding cases, and one more of each kind and repair.
SHOWN = {name for name, answer in ANSWERS.items() if answer.get("founding")} | {
    path.stem for path in HERE.glob("snapshots/*.txt")
}
# An unwatched write to one of two tensors of like version and shape: only a torch that shows saved tensors can tell.
TWINS = {"latent-diffusion-teacher-averaged-too-soon"}


def stem(name):
    """`model.state[0]`, `self.state(x)` and `state` are one name."""
    shorter = re.sub(r"[\[(][^][()]*[\])]", "", name)
    return name.split(".")[-1] if shorter == name else stem(shorter)


def run(folder, script):
    done = forks.forked("-m", "gradsan", "run", "--json", "report.json", script, cwd=folder)
    assert "src/gradsan/_" not in done.err, done.err
    return done, json_format.parse((folder / "report.json").read_text(), script)


@pytest.fixture
def folder(name, tmp_path):
    for module in ANSWERS[name].get("needs", []):
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"needs {module}")
    return Path(shutil.copytree(HERE / "cases" / name, tmp_path / "case"))


@pytest.mark.parametrize("name", [name for name, answer in ANSWERS.items() if answer["kind"]])
def test_first_finding_is_the_answer(name, folder):
    answer = ANSWERS[name]
    done, report = run(folder, "bug.py")
    assert (done.status == 0) == (answer["symptom"] == "silent")
    if not PINNED and answer["kind"] == "nan-gradient" and not report.findings and "nan" not in done.out:
        pytest.skip("this release gives the operation a finite derivative")
    assert report.findings, done.err
    first, lines = report.findings[0], {"bug.py": answer["lines"], **answer.get("other_lines", {})}
    if not private.SHOWS_SAVED and name in TWINS:
        assert first.kind == "unexplained-error", done.err
        return
    assert first.kind in [answer["kind"], *answer.get("also", [])], done.err
    assert first.severity != "advice" or first.kind == "unused-grad", done.err
    assert stem(first.name or "") in map(stem, answer["names"]), done.err
    assert first.location.line in lines.get(first.location.file, []), done.err
    assert answer["fix"] == "manual" or first.fix.kind in [answer["fix"], *answer.get("other_fixes", [])], done.err
    if PINNED and name in SHOWN:
        text = "\n\n".join(map(terminal.render_finding, report.findings)) + "\n"
        snapshot = HERE / "snapshots" / f"{name}.txt"
        if os.environ.get("UPDATE_SNAPSHOTS"):
            snapshot.write_text(text)
        assert text == snapshot.read_text()


@pytest.mark.parametrize("name", ANSWERS)
def test_correct_programs_get_no_alarm(name, folder):
    scripts = sorted([*folder.glob("ok.py"), *folder.glob("fixed*.py")])
    assert scripts
    for script in scripts:
        done, report = run(folder, script.name)
        assert done.status == 0, done.err
        assert not report.alarming, done.err

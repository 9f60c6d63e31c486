"""The programs with known answers."""

import json
from pathlib import Path

import pytest

from gradsan._static import checker

CASES = Path(__file__).parents[1] / "cases"
FOUND = (Path(__file__).parent / "found_cases.txt").read_text().split()
CORRECT = sorted([*CASES.glob("*/ok.py"), *CASES.glob("*/fixed*.py")])


def findings(path):
    outcome = checker.check_files([str(path)])
    assert outcome.problems == []
    return outcome.findings()


@pytest.mark.parametrize("name", FOUND)
def test_the_fault_is_found_with_its_line_and_repair(name):
    answer = json.loads((CASES / name / "case.json").read_text())
    lines = {"bug.py": answer["lines"], **answer.get("other_lines", {})}
    first = findings(CASES / name / "bug.py")[0]
    assert first.kind in [answer["kind"], *answer.get("also", [])]
    assert first.location.line in lines[Path(first.location.file).name]
    assert answer["fix"] == "manual" or first.fix.kind in [answer["fix"], *answer.get("other_fixes", [])]
    assert (first.severity == "advice") == (first.kind == "unused-grad")
    assert first.name and first.events and first.fix.action and first.fix.why
    assert first.notes[-1].startswith("assumes that ")
    assert first.measures == {}
    assert not any("watch" in text for text in (*first.notes, first.fix.why))


@pytest.mark.parametrize("path", CORRECT, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_correct_program_raises_no_alarm(path):
    assert [finding.message for finding in findings(path) if finding.severity != "advice"] == []

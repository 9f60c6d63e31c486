"""Whole programs that use the primitives: they do their job, and `gradsan run` finds nothing in them."""

import json
import re
from pathlib import Path

import pytest
from forks import forked

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run_clean(script, folder, *options):
    outcome = forked("-m", "gradsan", "run", *options, "--json", "report.json", script, cwd=folder)
    assert outcome.status == 0, outcome.err
    assert json.loads((folder / "report.json").read_text())["findings"] == []
    return outcome.out


def test_the_force_field_learns_lennard_jones(tmp_path):
    lines = run_clean(ROOT / "examples/force_field.py", tmp_path).splitlines()
    size, error = (float(line.split()[-1]) for line in (lines[0], lines[-1]))
    assert error < 0.1 * size


def test_only_the_longer_window_learns_the_delay(tmp_path):
    out = run_clean(ROOT / "examples/long_memory.py", tmp_path)
    guessing, plain, longer = map(int, re.findall(r"(\d+)%", out))
    assert plain < guessing + 10
    assert longer > 70


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        ("features-computed-before-force-loop", "= describe(positions)", "= gradsan.keep(describe(positions))"),
        ("features-computed-before-force-loop", "= describe(positions)", "= gradsan.linearize(describe, positions)"),
        ("per-atom-fingerprints-in-dicts", "= featurize(molecules)", "= gradsan.keep(featurize(molecules))"),
        ("per-atom-fingerprints-in-dicts", "= featurize(molecules)", "= gradsan.linearize(featurize, molecules)"),
    ],
)
def test_one_call_repairs_a_faulty_program(tmp_path, case, old, new):
    folder = ROOT / "tests/cases" / case
    (tmp_path / "train.py").write_text("import gradsan\n" + (folder / "bug.py").read_text().replace(old, new))
    found, expected = run_clean("train.py", tmp_path, "--every-step"), forked(folder / "fixed.py", cwd=tmp_path).out
    assert list(map(float, found.split()[1:])) == pytest.approx(list(map(float, expected.split()[1:])), rel=1e-4)


def test_the_manuals_examples_run(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/primitives.md").read_text(), re.DOTALL)
    (tmp_path / "manual.py").write_text("\n".join([*blocks, "print('done')"]))
    assert run_clean("manual.py", tmp_path, "--every-step") == "done\n"

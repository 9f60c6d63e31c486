"""Huge, deep and damaged input gets a message that states the limit, and the user's text stays text."""

import copy
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import forks
import pytest

from gradsan._adapters import launch
from gradsan._cli.main import main
from gradsan._findings import Event, Finding, Fix, Place, Report
from gradsan._report import json_format
from gradsan._static import discovery, sources

FAULTY = (Path(__file__).parent.parent / "examples/forecaster.py").read_text("utf-8")
PLACE = Place("train.py", 3, 1, 3, 5, None, "loss = f(x)")
FINDING = Finding(
    "graph-leak", "warning", "kept", "loss", PLACE, "here", ("loss",), (Event("built", PLACE, 1),), ("a note",),
    Fix("detach", "why"), (Fix("manual", "why"),), {"bytes": 4}, 2, (0,),
)  # fmt: skip
SUMMARY = {"updates": 1, "world_size": 2, "ranks": [{"rank": 0, "notes": ["saw 1"], "complete": True}]}
STORED = json.loads(json_format.render(Report((FINDING,), ("saw 1",), SUMMARY)))
ALL_FORMATS = ("--json", "out.json", "--sarif", "out.sarif", "--html", "out.html")
TOO_DEEP = "it is nested more deeply than the limit of 100 levels"


@pytest.fixture
def gradsan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        try:
            status = main(argv)
        except SystemExit as ending:
            status = ending.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def merge(gradsan):
    def run(document):
        Path("r.json").write_text(document if isinstance(document, str) else json.dumps(document))
        return gradsan("merge", "r.json", *ALL_FORMATS)

    return run


def changed(path, value):
    """The stored report, with another value at this path of keys."""
    document = holder = copy.deepcopy(STORED)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return document


def paths_in(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (key,)
        yield from ((key, *rest) for rest in paths_in(value[key]))


@pytest.mark.parametrize(
    ("name", "argv", "limit"),
    [
        ("r.json", ["merge", "r.json"], "1,000 MB"),
        ("a.py", ["check", "a.py"], "10 MB"),
        ("a.ipynb", ["check", "a.ipynb"], "200 MB"),
        ("pyproject.toml", ["check"], "5 MB"),
        (".gitignore", ["check"], "5 MB"),
    ],
)
def test_a_huge_file_is_refused(gradsan, name, argv, limit):
    with open(name, "wb") as file:
        file.truncate(3 * 10**9)
    done = gradsan(*argv)
    assert done.status == 2
    assert done.err.endswith(f"{name}: it is larger than the limit of {limit}\n")


def test_run_refuses_a_huge_or_deep_notebook(tmp_path):
    with open(tmp_path / "huge.ipynb", "wb") as file:
        file.truncate(3 * 10**9)
    cell = {"cell_type": "code", "source": "x" + ".a" * 500_000}
    (tmp_path / "DEEP.IPYNB").write_text(json.dumps({"cells": [cell]}))
    for name, cause in {"huge.ipynb": "limit of 1,000 MB", "DEEP.IPYNB": "cell 1 is nested too deeply"}.items():
        done = forks.forked("-m", "gradsan", "run", name, cwd=tmp_path)
        assert (done.status, done.err.count("\n")) == (2, 1), done.err
        assert cause in done.err


def test_endless_input_is_refused(gradsan, monkeypatch):
    os.symlink("/dev/zero", "zero.py")
    assert "zero.py: it is larger than the limit of 10 MB" in gradsan("check", "zero.py").err
    monkeypatch.setattr(sources, "LARGEST_NOTEBOOK", 3_000_000)
    with open("/dev/zero") as zeros:
        monkeypatch.setattr(sys, "stdin", zeros)
        done = gradsan("check", "-")
    assert (done.status, done.err) == (2, "gradsan: <stdin>: it is larger than the limit of 3 MB\n")


def test_a_pipe_that_was_not_named_is_not_opened(gradsan):
    for name in ("pyproject.toml", ".gitignore", "helper.py"):
        os.mkfifo(name)
    Path("train.py").write_text("import helper\nhelper.prepare()\n" + FAULTY)
    assert "error[carried-state]" in gradsan("check").out


@pytest.mark.parametrize("depth", [101, 600, 200_000])
def test_a_deep_report_is_refused(merge, depth):
    text = json.dumps(changed(("findings", 0, "picture"), {"rows": "HERE"}))
    done = merge(text.replace('"HERE"', "[" * depth + "]" * depth))
    assert (done.status, done.err) == (2, f"gradsan: r.json: {TOO_DEEP}\n")


@pytest.mark.parametrize(
    "setting",
    [
        "ignore = " + "[" * 50_000,
        "ignore = " + "[" * 150 + "]" * 150,
        "a = " + "{a = " * 50_000,
        "a." * 10**6 + "a = 1",
    ],
    ids=["open lists", "closed lists", "tables", "dotted key"],
)
def test_deep_settings_are_refused(gradsan, setting):
    Path("pyproject.toml").write_text(f"[tool.gradsan]\n{setting}")
    done = gradsan("check")
    assert done.status == 2
    assert done.err.endswith(f"pyproject.toml: {TOO_DEEP}\n")


def test_many_dots_in_a_value_are_no_nesting(gradsan):
    Path("pyproject.toml").write_text(f"[tool.gradsan]\nexclude = {[f'file{n}.py' for n in range(500)]}")
    assert gradsan("check").status == 0


def test_a_number_too_long_for_python_in_the_settings(gradsan):
    Path("pyproject.toml").write_text("[tool.gradsan]\nignore = " + "1" * 10_000)
    assert "pyproject.toml is not valid TOML" in gradsan("check").err


@pytest.mark.parametrize("value", [None, "\ud800\0", -1, 2**62, 10**4000, float("nan"), [[]], {"a": {}}], ids=range(8))
def test_any_field_of_a_report_may_be_wrong(merge, value):
    """It is either refused by name, or rendered in every format."""
    for path in paths_in(STORED):
        done = merge(changed(path, value))
        assert done.err.startswith("gradsan: r.json") if done.status == 2 else done.err == "", path


def test_a_wrong_field_is_named(merge):
    assert "`line` has the wrong form" in merge(changed(("findings", 0, "location", "line"), "3")).err


def test_a_later_release_may_add_fields_kinds_and_repairs(merge):
    document = changed(("findings", 0, "fix", "kind"), "new-repair")
    document["findings"][0] |= {"kind": "new-kind", "new_field": [1]}
    assert "warning[new-kind]: kept" in merge(document).out


def test_absent_ranks_are_not_listed_one_by_one(merge):
    assert "ranks 1-999999999999: no report here" in merge(changed(("summary", "world_size"), 10**12)).out


def test_a_number_of_ranks_that_no_job_has_is_no_job(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "9" * 5000)
    assert launch.launch() is None


def test_a_rank_passes_over_a_damaged_part_of_another(tmp_path):
    (tmp_path / "train.py").write_text(FAULTY)
    parts = tmp_path / "r.json.ranks"
    parts.mkdir()
    (parts / "rank-1.json").write_text("[" * 200_000)
    done = forks.forked("-m", "gradsan", "run", "--json", "r.json", "train.py", cwd=tmp_path, RANK="0", WORLD_SIZE="2")
    assert "rank 1: no report here" in done.err
    assert json.loads((tmp_path / "r.json").read_text())["findings"][0]["kind"] == "carried-state"


def test_a_huge_picture_is_kept_but_not_drawn(merge):
    picture = {"version": 1, "type": "graph", "rows": [{"place": None, "lines": 1}] * 501}
    assert merge(changed(("findings", 0, "picture"), picture)).status == 1
    assert "larger than the limit of 500 parts" in Path("out.html").read_text("utf-8")
    assert json.loads(Path("out.json").read_text())["findings"][0]["picture"] == picture


def test_patterns_that_git_passes_over_are_passed_over(gradsan):
    Path(".gitignore").write_bytes(b"[z-a]\n[[x]\n\xff\nold.py\n")
    Path("old.py").write_text(FAULTY)
    done = gradsan("check")
    assert (done.status, done.err) == (0, "")


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no timer of processor time")
def test_a_pattern_that_would_match_for_years(gradsan, monkeypatch):
    monkeypatch.setattr(discovery, "_MATCH_SECONDS", 0.05)
    Path(".gitignore").write_text("*a" * 30 + "*b")
    Path("a" * 100 + ".py").touch()
    done = gradsan("check")
    assert done.status == 2
    assert "patterns of the working folder takes more than the limit of 0.05 s" in done.err


@pytest.mark.parametrize("name", ["a\x1b[31m\n::error::x", "::error::x", "a:\n ::error::x", "##[error]", "caf\udce9"])
def test_file_names_stay_text(gradsan, name):
    Path(f"{name}.py").write_text(FAULTY)
    Path(f"{name}.json").write_text("x")
    Path(f"{name}.ipynb").write_text("x")
    for argv in (
        ["merge", f"{name}.json"],
        ["merge", f"{name}.absent"],
        ["check", *ALL_FORMATS],
        ["check", "--output-format", "concise"],
        ["check", "--json", f"{name}/absent.json"],
        ["run", f"{name}.absent"],
        ["fix", f"{name}.absent"],
        ["explain", "graph-leak", name],
    ):
        done = gradsan(*argv)
        text = done.out + done.err
        assert done.status == 2
        assert text.replace("\n", "").isprintable(), argv
        assert "##[" not in text
        assert not any(line.lstrip().startswith("::error") for line in text.split("\n")), argv


def test_a_message_takes_one_line_but_for_its_excerpt(gradsan, tmp_path):
    assert gradsan("merge", "a\nb").err == "gradsan: cannot open a\\nb: No such file or directory\n"
    Path("broken.py").write_text("def (  # \x1b[2J")
    done = forks.forked("-m", "gradsan", "run", "broken.py", cwd=tmp_path)
    assert done.err.startswith("gradsan: broken.py is not valid Python:\n  File ")
    assert "\n    def (  # \\x1b[2J\n" in done.err


@pytest.mark.parametrize("argv", [["merge", "r.json"], ["explain", "graph-leak"], ["check"]])
def test_a_reader_that_has_gone_is_no_error(tmp_path, argv):
    (tmp_path / "r.json").write_text(json.dumps(STORED))
    reading, writing = os.pipe()
    os.close(reading)
    with io.FileIO(writing, "w") as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "gradsan", *argv], cwd=tmp_path, stdout=pipe, stderr=subprocess.PIPE
        )
    assert done.stderr == b""

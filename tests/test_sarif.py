"""What GitHub needs of SARIF and of annotations: described rules, and paths from the repository's root."""

import json
import subprocess
from pathlib import Path

import forks
import pytest

from gradsan._cli.main import main
from gradsan._findings import Event, Finding, Place, Report
from gradsan._kinds.registry import KINDS
from gradsan._report import sarif

FAULTY = (Path(__file__).parent.parent / "examples/forecaster.py").read_text("utf-8")


def only_run(*findings):
    (run,) = json.loads(sarif.render(Report(findings)))["runs"]
    return run


def artifact(run):
    return run["results"][0]["locations"][0]["physicalLocation"]["artifactLocation"]


@pytest.mark.parametrize("kind", [*KINDS, "from-a-later-release"])
def test_each_rule_has_the_texts_that_github_requires(kind):
    (rule,) = only_run(Finding(kind, "error", "message", None, None))["tool"]["driver"]["rules"]
    assert 20 < len(rule["shortDescription"]["text"]) <= 1024
    assert 20 < len(rule["fullDescription"]["text"]) <= 1024
    assert rule["fullDescription"]["text"] in " ".join(rule["help"]["text"].split())
    assert ("## Repair" in rule["help"]["markdown"]) == (kind in KINDS)


def test_a_finding_without_a_location_is_shown_at_its_last_event():
    events = Event("built", Place("/lib/a.py", 1)), Event("needed", Place("/lib/b.py", 2))
    run = only_run(Finding("unexplained-error", "error", "message", None, None, events=events))
    assert artifact(run) == {"uri": "file:///lib/b.py"}


@pytest.fixture
def top(tmp_path):
    """A clone, a worktree of it, a link to it, and a file that is in no repository."""
    (tmp_path / "clone/src").mkdir(parents=True)
    (tmp_path / "clone/docs").mkdir()
    (tmp_path / "loose").mkdir()
    for name in ("clone/src/train.py", "loose/train.py"):
        (tmp_path / name).write_text(FAULTY)
    (tmp_path / "link").symlink_to("clone")
    (tmp_path / "clone/alias.py").symlink_to("src/train.py")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in ("init", "add src", "commit -m first", "worktree add ../worktree"):
        subprocess.run([*git, *command.split()], cwd=tmp_path / "clone", check=True, capture_output=True)
    return tmp_path.resolve()


@pytest.mark.parametrize(
    ("start", "named", "root", "path"),
    [
        ("clone", "src", "clone", "src/train.py"),
        ("clone/src", "train.py", "clone", "src/train.py"),
        ("clone/docs", "../src", "clone", "src/train.py"),
        ("clone", "alias.py", "clone", "src/train.py"),
        ("clone", "../link/src", "clone", "src/train.py"),
        ("worktree/src", ".", "worktree", "src/train.py"),
        (".", "clone/src", "clone", "src/train.py"),
        ("loose", "train.py", None, "train.py"),
    ],
)
def test_paths_start_at_the_root(top, monkeypatch, capsys, start, named, root, path):
    monkeypatch.chdir(top / start)
    main(["check", named, "--output-format", "github", "--sarif", "out.sarif"])
    assert f",file={path}," in capsys.readouterr().out
    (run,) = json.loads(Path("out.sarif").read_text())["runs"]
    related = run["results"][0]["relatedLocations"][0]["physicalLocation"]["artifactLocation"]
    assert artifact(run)["uri"] == related["uri"] == path
    if root is None:
        assert "originalUriBaseIds" not in run
    else:
        assert run["originalUriBaseIds"][artifact(run)["uriBaseId"]] == {"uri": f"{(top / root).as_uri()}/"}


def test_what_is_not_in_the_repository_gets_no_path_in_it(top, monkeypatch):
    monkeypatch.chdir(top / "clone/src")
    for file, uri in {"../../loose/train.py": (top / "loose/train.py").as_uri(), "<stdin>": "%3Cstdin%3E"}.items():
        assert artifact(only_run(Finding("graph-leak", "error", "message", None, Place(file, 1)))) == {"uri": uri}


def test_a_program_may_change_the_working_folder(top):
    (top / "clone/src/train.py").write_text("import os; os.chdir('../../loose')\n" + FAULTY)
    forks.forked("-m", "gradsan", "run", "--sarif", "out.sarif", "train.py", cwd=top / "clone/src")
    (run,) = json.loads((top / "clone/src/out.sarif").read_text())["runs"]
    assert artifact(run)["uri"] == "src/train.py"

import os
import signal
import stat
import subprocess
import sys
import textwrap
import time

import forks
import pytest

from gradsan._errors import UsageError
from gradsan._repair import files
from gradsan._repair.trial import landlock


def snapshot(folder):
    entries = [path for path in folder.rglob("*")]
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode, path.lstat().st_mtime_ns) for path in entries
    }


def before_fault(code, stale):
    return textwrap.dedent(code) + textwrap.dedent(stale)


@pytest.fixture
def belongings(tmp_path):
    for name in ("model.pt", "log.txt", "data.npy", "old.txt", "runs/1/a.txt", "runs/1/deep/b.txt", "keep/c.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("precious")
    (tmp_path / "latest").symlink_to("model.pt")
    return tmp_path


def test_what_a_trial_does_to_files_is_seen_by_it_alone(fix, write, stale, belongings):
    """If one of the program's own assertions failed, it would never get to its fault."""
    code = """
        import glob, gzip, logging, os, shutil, sqlite3, tempfile, zipfile
        from pathlib import Path
        import numpy

        assert Path("model.pt").read_text() == "precious"
        torch.save({"w": torch.ones(2)}, "model.pt")
        assert torch.load("latest")["w"].sum() == 2 == torch.load("model.pt", mmap=True)["w"].sum()
        numpy.save("data.npy", numpy.arange(3))
        assert numpy.load("data.npy").sum() == 3
        numpy.savez("more", a=numpy.arange(3))
        with open("log.txt", "a") as log:
            log.write("!")
            assert log.name == "log.txt"
        logging.basicConfig(filename="log.txt")
        logging.error("x")
        assert Path("log.txt").read_text().startswith("precious!ERROR")
        os.rename("old.txt", "new.txt")
        assert not os.path.exists("old.txt") and Path("new.txt").read_text() == "precious"
        shutil.copytree("runs", "backup")
        shutil.rmtree("runs")
        assert not Path("runs/1/a.txt").exists()
        os.makedirs("runs/1")
        assert os.listdir("runs/1") == []
        Path("runs/1/new.txt").write_text("new")
        assert glob.glob("runs/**/*.txt", recursive=True) == ["runs/1/new.txt"]
        assert sorted(path.name for path in Path("backup").rglob("*.txt")) == ["a.txt", "b.txt"]
        shutil.move("keep", "runs/kept")
        assert Path("runs/kept/c.txt").read_text() == "precious" and not os.path.isdir("keep")
        Path("latest").unlink()
        Path("latest").symlink_to("new.txt")
        Path("latest").write_text("through the link")
        assert Path("new.txt").read_text() == "through the link"
        os.link("data.npy", "twin")
        os.chmod("train.py", 0o600)
        Path("train.py").touch()
        Path("train.py").write_text("gone")
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as staged:
            staged.write(b"atomic")
        os.replace(staged.name, "model.pt")
        assert Path("model.pt").read_text() == "atomic"
        with gzip.open("a.gz", "wt") as packed, zipfile.ZipFile("a.zip", "w") as archive:
            packed.write("x")
            archive.write("log.txt")
        sqlite3.connect("runs.db").execute("create table t (a)")
        os.chdir("backup/1")
        Path("../../log.txt").unlink()
        assert os.getcwd().endswith("/backup/1") and "gradsan-" not in os.getcwd()
        try:
            open("nowhere/file", "w")
        except FileNotFoundError:
            pass
        else:
            raise AssertionError
        """
    write(before_fault(code, stale))
    before = snapshot(belongings)
    done = fix(None)
    assert "`--write` repairs 1 fault in train.py" in done.said, done.err
    assert snapshot(belongings) == before


def test_a_write_that_cannot_be_redirected_is_refused(fix, write, stale, belongings):
    write(before_fault("import io\nio.FileIO('model.pt', 'w')\n", stale))
    before = snapshot(belongings)
    done = fix(None)
    assert done.status == 2
    assert "cannot redirect this write" in done.said
    assert snapshot(belongings) == before


def test_the_command_says_what_is_not_contained(fix, write, stale, belongings):
    write(before_fault("import os\nos.system('echo lost > model.pt')\n", stale))
    done = fix(None)
    assert "through the network or through child processes cannot be contained" in done.said
    assert "started other programs" in done.said
    if landlock.version() >= 3:
        assert (belongings / "model.pt").read_text() == "precious"


def test_write_keeps_the_mode_and_a_link(fix, write, stale, tmp_path):
    real = write(stale, "real.py")
    real.chmod(0o751)
    (tmp_path / "train.py").symlink_to("real.py")
    done = fix(None, "--write")
    assert done.status == 0 and done.added == ["vectors = positions(torch.arange(3)).tanh()"]
    assert stat.S_IMODE(real.stat().st_mode) == 0o751
    assert (tmp_path / "train.py").is_symlink()
    assert sorted(os.listdir(tmp_path)) == ["real.py", "train.py"]


def test_no_file_is_written_if_one_has_changed(tmp_path):
    first, second = tmp_path / "a.py", tmp_path / "b.py"
    first.write_text("old")
    second.write_text("edited meanwhile")
    with pytest.raises(UsageError, match=r"b\.py changed while"):
        files.write({str(first): b"old", str(second): b"old"}, {str(first): b"new", str(second): b"new"})
    assert (first.read_text(), second.read_text()) == ("old", "edited meanwhile")


def test_a_failed_write_is_taken_back(tmp_path):
    first, second = tmp_path / "a.py", tmp_path / "b.py"
    first.write_text("old")
    second.write_text("old")
    (tmp_path / f"b.py.{os.getpid()}.tmp").symlink_to("missing/folder")  # where it would be staged
    with pytest.raises(UsageError, match="nothing was written"):
        files.write({str(first): b"old", str(second): b"old"}, {str(first): b"new", str(second): b"new"})
    assert (first.read_text(), second.read_text()) == ("old", "old")


def start_paused(write, stale, tmp_path):
    """Start `fix --write`, and wait until its first trial runs. That goes on once the file `go` exists."""
    code = """
        import os, tempfile, time
        open(os.path.join(tempfile.gettempdir(), f"{os.getpid()}.pid"), "w").close()
        while not os.path.exists("go"):
            time.sleep(0.01)
        """
    path, scratch = write(before_fault(code, stale)), tmp_path / "scratch"
    scratch.mkdir()
    process = subprocess.Popen(
        [sys.executable, "-m", "gradsan", "fix", "--write", "train.py"],
        cwd=tmp_path,
        env=forks.environment(TMPDIR=str(scratch)),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    while not (marks := list(scratch.glob("*/tmp/*.pid"))):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    return process, path, int(marks[0].stem)


def test_ctrl_c_leaves_everything_as_it_was(write, stale, tmp_path):
    process, path, trial = start_paused(write, stale, tmp_path)
    before = path.read_bytes()
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].endswith("gradsan: interrupted; nothing was written\n")
    assert process.returncode == 130
    assert path.read_bytes() == before
    assert not list((tmp_path / "scratch").glob("gradsan-*"))
    with pytest.raises(ProcessLookupError):
        os.kill(trial, 0)


def test_a_file_that_is_saved_during_the_trials_is_not_overwritten(write, stale, tmp_path):
    process, path, _ = start_paused(write, stale, tmp_path)
    saved = path.read_text() + "# an afternoon's work\n"
    path.write_text(saved)
    (tmp_path / "go").touch()
    assert "train.py changed while the repairs were being tried; nothing was written" in process.communicate()[1]
    assert (process.returncode, path.read_text()) == (2, saved)

import os
import signal
import sqlite3
import stat
import subprocess
import sys
import textwrap
import time

import forks
import pytest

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
        import bz2, glob, gzip, logging, os, pickle, shutil, sqlite3, tarfile, tempfile, zipfile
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
        for name in ("table.txt", "table.gz", "table.bz2", "table.xz"):
            numpy.savetxt(name, numpy.ones(3))
            assert numpy.loadtxt(name).sum() == 3 == numpy.genfromtxt(name).sum()
        with bz2.open("a.bz2", "wt") as packed, tarfile.open("a.tar", "w") as archive:
            packed.write("x")
            archive.add("log.txt")
        assert bz2.open("a.bz2").read() == b"x" and tarfile.open("a.tar").getnames() == ["log.txt"]
        Path("generated.py").write_text("SIZE = 3")
        import generated
        class Reader:
            read = open
        assert Reader().read("generated.py").read() == f"SIZE = {generated.SIZE}"
        assert pickle.loads(pickle.dumps((open, os.stat))) == (open, os.stat)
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
    assert "could not be tried with its writes contained: PermissionError" in done.said
    assert "cannot redirect this write" in done.said and "not autograd's" not in done.said
    assert snapshot(belongings) == before


def test_a_database_is_contained_however_it_is_named(fix, write, stale, tmp_path):
    code = """
        import os, pathlib, sqlite3.dbapi2
        def count(connection):
            return connection.execute("select count(*) from runs").fetchone()[0]
        assert count(sqlite3.connect("file:my%20runs.db?mode=ro", uri=True)) == 1
        for name in ("file:my runs.db?mode=rw", pathlib.Path("my runs.db").absolute().as_uri()):
            with sqlite3.dbapi2.connect(name, uri=True) as connection:
                connection.execute("insert into runs values (2)")
        assert count(sqlite3.connect("my runs.db")) == 3
        sqlite3.connect("file:new.db?mode=rwc", uri=True).execute("create table t (a)")
        sqlite3.connect("file:shared?mode=memory&cache=shared", uri=True).execute("create table t (a)")
        assert os.path.exists("new.db") and not os.path.exists("shared")
        """
    write(before_fault(code, stale))
    # While this connection is open, its row is only in the write-ahead log.
    connection = sqlite3.connect(tmp_path / "my runs.db")
    connection.executescript("pragma journal_mode=wal; create table runs (a); insert into runs values (1);")
    names = sorted(os.listdir(tmp_path))
    done = fix(None)
    assert "`--write` repairs 1 fault in train.py" in done.said, done.err
    assert connection.execute("select * from runs").fetchall() == [(1,)]
    assert sorted(os.listdir(tmp_path)) == names
    connection.close()


needs_landlock = pytest.mark.skipif(not landlock.version(), reason="only the kernel can refuse these writes")
COMPILED_OPEN = """
import ctypes, os
def compiled_open(name, flags):
    if ctypes.CDLL(None, use_errno=True).open(name.encode(), flags, 0o666) < 0:
        raise RuntimeError(f"{name}: {os.strerror(ctypes.get_errno())}")
"""


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import io\ntry: io.FileIO('log.txt', 'w')\nexcept OSError: pass\nexit(3)", "cannot redirect this write"),
        ("import io\nopen('log.txt', 'w')\nio.FileIO('log.txt')", "cannot redirect this read"),
        ("os.execv('/bin/sh', ['sh', '-c', ':'])", "cannot follow a trial into another program"),
        ("os.mkdir('out')\ncompiled_open('out/a.h5', os.O_CREAT)", "do not see out/a.h5"),
        pytest.param("compiled_open('a.h5', os.O_CREAT)", "the kernel refuses", marks=needs_landlock),
        pytest.param("os.system('touch a')\nopen('a')", "the kernel refuses", marks=needs_landlock),
    ],
    ids=["caught", "read", "exec", "folder", "compiled", "child"],
)
def test_a_refusal_is_not_blamed_on_the_program(fix, belongings, code, cause):
    done = fix(COMPILED_OPEN + code)
    assert done.status == 2
    assert "could not be tried with its writes contained" in done.said and cause in done.said


@pytest.mark.parametrize("code", ["os.mkdir('out')\nopen('out/absent')", "compiled_open('absent', os.O_RDONLY)"])
def test_the_programs_own_missing_file_is_not_blamed_on_containment(fix, code):
    assert "an error that is not autograd's" in fix(COMPILED_OPEN + code).said


def test_a_refusal_after_the_training_leaves_the_repair_standing(fix, stale):
    done = fix(textwrap.dedent(stale) + "import io\nio.FileIO('model.pt', 'w')\n", "--write")
    assert done.added == ["vectors = positions(torch.arange(3)).tanh()"], done.err
    assert "the rest of the program could not be tried" in done.said and "also has without" not in done.said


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


def start_paused(write, stale, tmp_path, first=""):
    """Start `fix --write`, and wait until its first trial runs. That goes on once the file `go` exists."""
    code = """
        import os, tempfile, time
        open(os.path.join(tempfile.gettempdir(), f"{os.getpid()}.pid"), "w").close()
        while not os.path.exists("go"):
            time.sleep(0.01)
        """
    path, scratch = write(first + before_fault(code, stale)), tmp_path / "scratch"
    scratch.mkdir()
    process = subprocess.Popen(
        [sys.executable, "-m", "gradsan", "fix", "--write", "train.py"],
        cwd=tmp_path,
        env=forks.environment(TMPDIR=str(scratch)),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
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


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a process with a session of its own gets away")
def test_a_killed_fix_leaves_nothing_running(write, stale, tmp_path):
    helper = """
        import subprocess, tempfile
        helper = subprocess.Popen(["sleep", "60"], start_new_session=True)
        open(f"{tempfile.gettempdir()}/{helper.pid}.helper", "w").close()
        """
    process, _, trial = start_paused(write, stale, tmp_path, textwrap.dedent(helper))
    (mark,) = (tmp_path / "scratch").glob("*/tmp/*.helper")
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate(timeout=30)  # The last to hold this pipe is the process that clears up.
    for number in (trial, int(mark.stem)):
        with pytest.raises(ProcessLookupError):
            os.kill(number, 0)
    assert not list((tmp_path / "scratch").glob("gradsan-*"))


def test_a_file_that_is_saved_during_the_trials_is_not_overwritten(write, stale, tmp_path):
    process, path, _ = start_paused(write, stale, tmp_path)
    saved = path.read_text() + "# an afternoon's work\n"
    path.write_text(saved)
    (tmp_path / "go").touch()
    assert "train.py changed while the repairs were being tried; nothing was written" in process.communicate()[1]
    assert (process.returncode, path.read_text()) == (2, saved)

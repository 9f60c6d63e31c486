"""Facts of Windows and macOS, imitated on Linux. None of these tests shows that gradsan runs on either."""

import errno
import io
import json
import ntpath
import os
import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import forks
import pytest

from gradsan._cli.main import main
from gradsan._errors import UsageError
from gradsan._findings import Finding, Place, Report
from gradsan._report import files, github, repository, sarif, terminal

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the imitations are made of Linux's own calls")

FAULTY = (Path(__file__).parent.parent / "examples/forecaster.py").read_text("utf-8")
WITHOUT_POSIX = """\
import os, runpy, signal, sys
for name in "fork register_at_fork setsid killpg sched_getaffinity sysconf fchmod chown getuid O_NOFOLLOW".split():
    delattr(os, name)
for name in "SIGHUP SIGKILL SIGALRM SIGVTALRM setitimer".split():
    delattr(signal, name)
sys.modules.update(fcntl=None, resource=None)
runpy.run_module("gradsan", run_name="__main__")
"""
SPAWNS = """\
import multiprocessing
def work():
    print("the worker ran")
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
"""


@pytest.fixture(autouse=True)
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(FAULTY)


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [("run", 1, "error[carried-state]"), ("check", 1, "error[carried-state]"), ("fix", 2, "on Windows, use WSL")],
)
def test_without_fork_and_the_signals_of_posix(tmp_path, command, status, said):
    Path("windows.py").write_text(WITHOUT_POSIX)
    done = forks.forked("windows.py", command, "train.py", cwd=tmp_path)
    assert (done.status, said in done.out + done.err) == (status, True), done.err


def test_an_open_file_cannot_be_deleted_or_renamed(monkeypatch):
    def refusing(real):
        def call(path, *others):
            open_files = {os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")}
            if os.path.realpath(path) in open_files:
                raise PermissionError(errno.EACCES, "the file is being used by another process")
            real(path, *others)

        return call

    monkeypatch.setattr(os, "unlink", refusing(os.unlink))
    monkeypatch.setattr(os, "replace", refusing(os.replace))
    assert main(["check", "--json", "r.json"]) == 1
    assert sorted(os.listdir()) == ["r.json", "train.py"]


def hold_open(monkeypatch, attempts):
    """Another process has the report open during this many attempts to replace it."""
    real, refusals = os.replace, iter(range(attempts))

    def replace(source, target):
        if next(refusals, None) is None:
            return real(source, target)
        error = PermissionError(errno.EACCES, "Access is denied")
        error.winerror = 5
        raise error

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(files, "_RETRY_PAUSE_S", 0)


def test_a_report_that_is_open_for_a_moment_is_replaced(monkeypatch):
    hold_open(monkeypatch, 3)
    files.ReportFiles({"json": "r.json"}).write(Report(notes=("new",)))
    assert json.loads(Path("r.json").read_text())["notes"] == ["new"]


def test_a_report_that_stays_open_gets_a_message(monkeypatch):
    hold_open(monkeypatch, 1000)
    with pytest.raises(UsageError, match="Access is denied"):
        files.ReportFiles({"json": "r.json"}).write(Report())
    assert os.listdir() == ["train.py"]


def test_a_report_does_not_replace_an_input_that_differs_in_case():
    Path("r.json").touch()
    os.link("r.json", "R.json")  # two names of one file, as on a file system that ignores case
    with pytest.raises(UsageError, match="it is an input"):
        files.ReportFiles({"json": "R.json"}, ["r.json"])
    with pytest.raises(UsageError, match="the name of a program"):
        files.ReportFiles({"json": "TRAIN.PY"})


@pytest.mark.parametrize(
    ("file", "path", "uri"),
    [
        (r"models\net.py", "src/models/net.py", "src/models/net.py"),
        (r"c:\WORK\src\net.py", "src/net.py", "src/net.py"),
        (r"D:\lib\my net.py", "D%3A/lib/my net.py", "file:///D:/lib/my%20net.py"),
    ],
)
def test_backslashes_and_drives(monkeypatch, file, path, uri):
    paths = SimpleNamespace(
        join=ntpath.join,
        isabs=ntpath.isabs,
        abspath=ntpath.normpath,
        realpath=ntpath.normpath,
        exists=lambda name: name == PureWindowsPath(r"C:\work\.git"),
    )
    windows = SimpleNamespace(path=paths, sep="\\", fsencode=os.fsencode, getcwd=lambda: r"C:\work\src")
    for module in (repository, sarif, github):
        monkeypatch.setattr(module, "os", windows)
    for module in (repository, sarif):
        monkeypatch.setattr(module, "Path", PureWindowsPath)
    report = Report((Finding("graph-leak", "error", "message", None, Place(file, 1)),))
    assert f",file={path}," in github.render(report)
    assert f'"uri": "{uri}"' in sarif.render(report)


@pytest.mark.parametrize(
    ("form", "name"), [("full", b"\\u6a21\xe9.py"), ("concise", b"\\u6a21\xe9.py"), ("github", "模é.py".encode())]
)
def test_standard_output_in_a_code_page(monkeypatch, form, name):
    os.rename("train.py", "模é.py")
    written = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, "cp1252"))
    assert main(["check", "--output-format", form]) == 1
    assert name in written.getvalue()


def test_no_file_is_read_or_written_in_the_default_encoding(tmp_path):
    Path("pyproject.toml").write_text("[tool.gradsan]\nexclude = ['old']")
    Path(".gitignore").write_text("runs/")
    strict = ("-X", "warn_default_encoding", "-W", "error::EncodingWarning", "-m", "gradsan")
    for argv in ("check --json r.json", "merge r.json --sarif r.sarif --html r.html", "explain graph-leak"):
        assert forks.fresh(*strict, *argv.split(), cwd=tmp_path).err == ""


@pytest.mark.parametrize("old_console", [False, True])
def test_a_console_without_escape_codes_gets_no_colour(monkeypatch, old_console):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("rich.console.detect_legacy_windows", lambda: old_console)
    console = io.StringIO()
    console.isatty = lambda: True
    terminal.show([[("error", "bold red")]], console)
    assert (console.getvalue() == "error\n") == old_console


def test_a_folder_that_is_named_through_a_link_finds_its_imports(tmp_path, monkeypatch, capsys):
    """On macOS the working folder is `/private/tmp/x` where the user types `/tmp/x`."""
    Path("private/scripts").mkdir(parents=True)
    Path("private/loop.py").write_text(
        "def fit(y, w, optimizer):\n    for x in data:\n        (y * x).backward()\n        optimizer.step()"
    )
    Path("private/scripts/main.py").write_text(
        "import torch, loop\nw = torch.ones(1, requires_grad=True)\nloop.fit(w * w, w, torch.optim.SGD([w]))"
    )
    os.symlink("private", "link")
    monkeypatch.chdir("private")
    main(["check", str(tmp_path / "link/scripts/main.py")])
    assert "error[stale-graph]" in capsys.readouterr().out


def test_check_with_spawned_workers(tmp_path):
    Path("other.py").write_text(FAULTY)
    code = (
        "import multiprocessing, os; from gradsan._static import checker\n"
        "multiprocessing.set_start_method('spawn'); checker._BYTES_PER_WORKER = 1\n"
        "print(len(checker.check_files([os.path.abspath(name) for name in os.listdir()], 2).findings()))"
    )
    done = forks.fresh("-c", code, cwd=tmp_path)
    assert (done.out, done.err) == ("2\n", "")


def test_run_lets_a_program_spawn_workers(tmp_path):
    Path("spawns.py").write_text(SPAWNS)
    done = forks.fresh("-m", "gradsan", "run", "spawns.py", cwd=tmp_path)
    assert (done.status, done.out) == (0, "the worker ran\n")


def test_fix_says_that_spawned_workers_are_not_contained(tmp_path):
    Path("spawns.py").write_text(SPAWNS + "    import torch\n    torch.ones(1, requires_grad=True).sum().backward()\n")
    assert "started other programs" in forks.forked("-m", "gradsan", "fix", "spawns.py", cwd=tmp_path).err


def test_fix_asks_macos_for_the_path_of_an_open_folder(monkeypatch):
    from gradsan._repair.trial import containment

    def fcntl(descriptor, command, buffer):
        return {(7, 50): b"/private/tmp/runs"}[descriptor, command].ljust(len(buffer), b"\0")

    monkeypatch.setattr(containment, "fcntl", SimpleNamespace(F_GETPATH=50, fcntl=fcntl))
    assert containment._folder_of(7) == "/private/tmp/runs"


def test_fix_names_the_fork_when_a_trial_dies_on_macos(tmp_path):
    Path("dies.py").write_text("import os\nos.kill(os.getpid(), 9)")
    Path("macos.py").write_text(
        "import runpy, sys\nsys.platform = 'darwin'\nrunpy.run_module('gradsan', run_name='__main__')"
    )
    done = forks.forked("macos.py", "fix", "dies.py", cwd=tmp_path)
    assert done.status == 2
    assert "ended with signal 9; trials are forked" in done.err

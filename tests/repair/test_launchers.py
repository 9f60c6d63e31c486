"""A script is repaired in the same way, whatever starts it."""

import sys
import textwrap

import pytest

MOVED = "    vectors = positions(torch.arange(3)).tanh()\n"
LAUNCHERS = {
    "run_path": "os.chdir('work'); runpy.run_path('inner.py', run_name='__main__')",
    "compile": "exec(compile(open('work/inner.py').read() + '\\n', 'work/inner.py', 'exec'))",
    "subprocess": "subprocess.run([sys.executable, '-u', 'inner.py'], cwd='work', check=True)",
    "system": "os.system(f'LEVEL=1 {shlex.quote(sys.executable)} -m work.inner')",
    "exec": "os.execv(sys.executable, ['python', 'work/inner.py'])",
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_the_script_is_edited_and_the_launcher_is_not(fix, write, stale, name):
    inner = write(stale, "work/inner.py")
    done = fix(f"import os, runpy, shlex, subprocess, sys\n{LAUNCHERS[name]}\n", "--write")
    assert done.err.endswith("repaired 1 fault in work/inner.py\n"), done.err
    assert "--> work/inner.py:4" in done.err
    assert MOVED in inner.read_text() and done.after == done.before


def test_a_script_gets_what_its_launcher_has_prepared(fix, write, stale, tmp_path):
    write("print('ready')", "check.py", prelude="")
    write("WHOSE = 'launcher'", "options.py", prelude="")
    write("WHOSE = 'script'", "work/options.py", prelude="")
    expectations = """
        import os, sys, options
        assert (sys.argv[1:], os.environ["LEVEL"], options.WHOSE) == (["--lr", "1"], "3", "script")
        assert open("config.txt").read() == "made"
        torch.save({}, "model.pt")
        """
    write(textwrap.dedent(expectations) + textwrap.dedent(stale), "work/inner.py")
    done = fix(
        """
        import os, pathlib, subprocess, sys, options
        subprocess.check_call([sys.executable, "check.py"])
        pathlib.Path("config.txt").write_text("made")
        subprocess.check_call([sys.executable, "work/inner.py", "--lr", "1"], env={**os.environ, "LEVEL": "3"})
        """
    )
    assert done.err.endswith("`--write` repairs 1 fault in work/inner.py\n"), done.err
    assert "the program starts work/inner.py; what it would do after that has ended was not tried" in done.said
    assert not (tmp_path / "config.txt").exists() and not (tmp_path / "model.pt").exists()


def test_a_program_that_trains_after_running_a_helper_is_no_launcher(fix, write, stale):
    write("print('ready')", "check.py", prelude="")
    done = fix(f"import subprocess\nsubprocess.run([{sys.executable!r}, 'check.py'])\n" + textwrap.dedent(stale))
    assert done.err.endswith("`--write` repairs 1 fault in train.py\n"), done.err
    assert "the program starts" not in done.said


def test_the_error_of_a_script_that_fails_is_shown(fix, write):
    write("import missing_module", "inner.py", prelude="")
    done = fix("import subprocess, sys\nsubprocess.check_call([sys.executable, 'inner.py'])")
    assert "not autograd's: ModuleNotFoundError: No module named 'missing_module'" in done.said


def test_a_script_that_cannot_be_followed_is_named(fix, write):
    write("print('training')", "inner.py", prelude="")
    done = fix("import subprocess, sys\nsubprocess.Popen([sys.executable, 'inner.py']).wait()")
    assert done.status == 2
    assert "inner.py ran in a child process, which is not watched" in done.said


def test_text_that_a_launcher_has_changed_is_not_taken_for_the_file(fix, write, stale):
    inner = write(stale, "inner.py")
    before = inner.read_text()
    done = fix("exec(compile(open('inner.py').read().replace('0.1', '0.2'), 'inner.py', 'exec'))", "--write")
    assert (done.status, inner.read_text()) == (1, before), done.err

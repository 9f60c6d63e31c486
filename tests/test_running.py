"""The program runs as under `python`, which is the oracle."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import forks
import pytest

RUN = ("-m", "gradsan", "run")
PROBE = """
    import __main__, os, pickle, sys
    class Thing: pass
    rate: float = 0.1
    print(__main__.__annotations__)
    print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__, __doc__)
    print(sys.argv, sys.path[0], sorted(globals()), type(__builtins__), __main__.Thing is Thing)
    print(type(pickle.loads(pickle.dumps(Thing()))), "torch" in sys.modules)
"""
TRAIN = """
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        model(torch.randn(4, 2)).square().mean().backward()
        optimizer.step()
"""


def own_lines(text):
    return [line for line in text.splitlines() if not line.startswith("gradsan:")]


@pytest.mark.parametrize(
    "target", [["tool/probe.py"], ["-m", "tool.probe"], ["-m", "tool"], ["tool"], ["./tool/../tool/probe.py"]]
)
def test_main_module_is_as_under_python(tmp_path, write, target):
    for name in ("probe", "__main__"):
        write(PROBE, f"tool/{name}.py", prelude="")
    write("", "tool/__init__.py", prelude="")
    arguments = [*target, "--json", "-m", "two words", "--", "--strict"]
    plain, watched = forks.fresh(*arguments, cwd=tmp_path), forks.fresh(*RUN, *arguments, cwd=tmp_path)
    assert (watched.status, watched.out) == (0, plain.out)
    assert "no backward pass was seen" in watched.err


@pytest.mark.parametrize(
    "ending",
    ["raise SystemExit(7)", "raise SystemExit('why')", "raise SystemExit", "1 / 0", "raise KeyboardInterrupt"],
)
def test_endings_are_as_under_python(tmp_path, write, ending):
    source = f"""
        import atexit, threading, time
        atexit.register(print, "exit handler")
        threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
        {ending}
    """
    write(source, prelude="")
    plain, watched = forks.fresh("train.py", cwd=tmp_path), forks.fresh(*RUN, "train.py", cwd=tmp_path)
    assert (watched.status, watched.out, own_lines(watched.err)) == (plain.status, plain.out, own_lines(plain.err))


def test_the_programs_objects_are_finalised_at_exit(tmp_path, write):
    write("""
        class Log:
            def __del__(self): print("closed")
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: grad * 2)
        log, w = Log(), torch.ones(2, requires_grad=True)
        for step in range(3):
            Twice.apply(w).sum().backward()
    """)
    assert forks.fresh(*RUN, "train.py", cwd=tmp_path).out == "closed\n"


def test_traceback_from_torch_is_as_under_python(tmp_path, write):
    write("F.softmax(nn.Linear(2, 2)(torch.ones(2)), dim=5)")
    plain, watched = forks.fresh("train.py", cwd=tmp_path), forks.fresh(*RUN, "train.py", cwd=tmp_path)
    assert own_lines(watched.err) == own_lines(plain.err)


def test_environment_before_import_children_and_chdir(tmp_path, write):
    source = """
        import multiprocessing, os
        os.environ["OMP_NUM_THREADS"] = "2"
        import torch

        class Numbers(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return torch.full((2,), float(index))

        def square(x): return x * x

        if __name__ == "__main__":
            print(torch.get_num_threads())
            for method in ("spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(square, [2, 3]))
            os.mkdir("elsewhere"); os.chdir("elsewhere")
            weight = torch.ones(2, requires_grad=True)
            target = weight.exp()
            for batch in torch.utils.data.DataLoader(Numbers(), num_workers=2):
                (batch * weight - target).square().sum().backward()
    """
    write(source, prelude="")
    done = forks.fresh(*RUN, "--json", "report.json", "train.py", cwd=tmp_path)
    assert done.out.split("\n") == [str(min(2, os.cpu_count())), "[4, 9]", "[4, 9]", ""]
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (finding["name"], finding["location"]["file"]) == ("target", "train.py")


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_findings_survive_a_signal(tmp_path, write, stop):
    write(TRAIN + "    import time; print('waiting', flush=True); time.sleep(100)\n")
    command = [sys.executable, *RUN, "--json", "report.json", "train.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(command, cwd=tmp_path, env=forks.environment(), preexec_fn=restore, **pipes) as process:
        assert process.stdout.readline() == "waiting\n"
        time.sleep(0.2)
        process.send_signal(stop)
        assert "uncleared-grad" in process.communicate()[1]
    report = json.loads((tmp_path / "report.json").read_text())
    assert process.returncode == -stop
    assert [finding["kind"] for finding in report["findings"]] == ["uncleared-grad"]
    assert report["summary"]["complete"] == (stop == signal.SIGINT)


def test_beside_pdb(tmp_path, write):
    write("w = torch.ones(2, requires_grad=True)\nbreakpoint()\nx = 1\ny = w.exp()\nprint('done', x)\n")
    commands = "break 5\ncontinue\nx = 5\ncontinue\n"
    command = [sys.executable, *RUN, "train.py"]
    done = subprocess.run(
        command, cwd=tmp_path, input=commands, env=forks.environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("-> y = w.exp()") == 1
    assert "done 5" in done.stdout


def test_stepping_in_pdb_stops_once_at_each_line(tmp_path, write):
    write("w = torch.ones(2, requires_grad=True)\nbreakpoint()\ny = w * 2\nz = y.exp()\nprint('done')\n")
    talk = {"cwd": tmp_path, "input": "break 5\nnext\nnext\n" + "continue\n" * 3, "capture_output": True, "text": True}
    plain = subprocess.run([sys.executable, "train.py"], env=forks.environment(), **talk)
    watched = subprocess.run([sys.executable, *RUN, "train.py"], env=forks.environment(), **talk)
    assert "-> z = y.exp()" in plain.stdout
    assert watched.stdout == plain.stdout


def test_a_program_that_ends_with_an_exception_is_not_called_clean(diagnose):
    done = diagnose("torch.ones(1, requires_grad=True).sum().backward(); 1 / 0")
    assert done.report["notes"] == [
        "saw 1 backward pass; stopped by ZeroDivisionError, for which gradsan has no explanation"
    ]


def test_beside_coverage(tmp_path, write):
    write(TRAIN + "    if step < 0:\n        print('never')\n")
    done = forks.fresh("-m", "coverage", "run", "--branch", "--include=train.py", *RUN, "train.py", cwd=tmp_path)
    assert "uncleared-grad" in done.err
    forks.fresh("-m", "coverage", "json", cwd=tmp_path)
    measured = json.loads((tmp_path / "coverage.json").read_text())["files"]["train.py"]
    assert (measured["missing_lines"], measured["missing_branches"]) == ([8], [[7, 8]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "cannot open absent.py: there is no such file"),
        (["-m", "absent.module"], "cannot run absent.module: there is no such module"),
        (["broken.py"], "broken.py is not valid Python"),
        (["-m", "broken"], "broken is not valid Python"),
        (["--json", "absent/report.json", "good.py"], "cannot write the report absent/report.json: its folder"),
        (["--json", ".", "good.py"], "it is a folder"),
        (["--json", "good.py", "good.py"], "it is an input"),
        (["--select", "stale", "good.py"], "unknown kind 'stale'; the kinds are stale-graph, carried-state"),
        ([], "name the program"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, write, arguments, message):
    write("print('ran')", "good.py", prelude="")
    write("print('ran')\ndef f(:\n", "broken.py", prelude="")
    done = forks.fresh(*RUN, *arguments, cwd=tmp_path)
    assert (done.status, done.out, done.err.count("gradsan:")) == (2, "", 1)
    assert message in done.err
    assert "Traceback" not in done.err
    assert (tmp_path / "good.py").read_text() == "print('ran')"


def test_strict_turns_only_success_into_failure(diagnose):
    assert diagnose(TRAIN).status == 0
    assert diagnose(TRAIN, "--strict").status == 1
    assert diagnose(TRAIN + "    raise SystemExit(3)", "--strict").status == 3
    assert diagnose(TRAIN + "        optimizer.zero_grad()", "--strict").status == 0


def test_importing_gradsan_does_not_import_torch(tmp_path):
    source = "import sys, gradsan; gradsan.watch, gradsan.install(); print('torch' in sys.modules)"
    assert forks.fresh("-c", source, cwd=tmp_path).out == "False\n"


def test_a_fault_of_ours_warns_once_and_steps_aside(diagnose):
    source = """
        import warnings
        from gradsan._watch.tape_writer import TapeWriter
        warnings.simplefilter("error")
        TapeWriter.finish = None
    """
    done = diagnose(textwrap.dedent(source) + textwrap.dedent(TRAIN) + "print('finished')", GRADSAN_RAISE="")
    assert (done.status, done.out) == (0, "finished\n")
    assert done.err.count("gradsan: warning") == 1
    assert "found no fault" not in done.err


def test_a_rule_that_raises_is_switched_off_and_the_others_go_on(diagnose):
    source = """
        from gradsan._rules import zero_gradient
        zero_gradient._is_trained = None
    """
    done = diagnose(textwrap.dedent(source) + textwrap.dedent(TRAIN), GRADSAN_RAISE="")
    done.only("uncleared-grad")
    assert done.err.count("gradsan: warning") == 1
    assert "switched off the rule ZeroGradients" in done.report["notes"][0]


class TestSilencing:
    def test_by_comment(self, diagnose):
        assert diagnose(TRAIN.replace("step()", "step()  # gradsan: ignore[uncleared-grad]")).findings == []
        assert diagnose(TRAIN.replace("step()", "step()  # gradsan: ignore[graph-leak]")).findings

    def test_unknown_kind_in_a_comment(self, diagnose):
        done = diagnose(TRAIN.replace("step()", "step()  # gradsan: ignore[unclear]"))
        assert done.findings
        assert "train.py:6: unknown kind 'unclear'; the kinds are stale-graph" in done.err

    def test_by_flags(self, diagnose):
        assert diagnose(TRAIN, "--ignore", "graph-leak,uncleared-grad").findings == []
        assert diagnose(TRAIN, "--select", "graph-leak").findings == []
        assert diagnose(TRAIN, "--select", "uncleared-grad").findings

    def test_by_pyproject(self, diagnose, tmp_path):
        (tmp_path / "pyproject.toml").write_text('[tool.gradsan]\nignore = ["uncleared-grad"]\n')
        assert diagnose(TRAIN).findings == []
        assert diagnose(TRAIN, "--select", "uncleared-grad").findings

    def test_unknown_key(self, tmp_path, write):
        write("", prelude="")
        (tmp_path / "pyproject.toml").write_text("[tool.gradsan]\nignored = []\n")
        done = forks.fresh(*RUN, "train.py", cwd=tmp_path)
        assert done.status == 2
        assert "unknown key 'ignored'; the keys are select, ignore" in done.err


@pytest.mark.parametrize(
    ("encoding", "first_line", "line_end"),
    [("utf-8", "", "\r\n"), ("utf-8-sig", "", "\n"), ("cp1252", "# coding: cp1252", "\r\n"), ("utf-8", "\f", "\r")],
)
def test_files_as_people_save_them(tmp_path, encoding, first_line, line_end):
    lines = [first_line, "import torch", "w = torch.ones(2, requires_grad=True)", 'é = "ü"; größe = w.exp()']
    lines += ["for step in range(2):", "\t(größe * w).sum().backward()"]
    (tmp_path / "train.py").write_bytes(line_end.join(lines).encode(encoding))
    forks.forked(*RUN, "--json", "report.json", "train.py", cwd=tmp_path)
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    place = finding["location"]
    assert (finding["name"], place["line"], place["source"]) == ("größe", 4, lines[3])
    assert lines[3][place["column"] - 1 : place["end_column"] - 1] == "w.exp()"

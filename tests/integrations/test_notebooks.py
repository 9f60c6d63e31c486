"""The extension in a real Jupyter kernel, and `gradsan run` on notebook files."""

import json
import re
import sys
import tempfile
import textwrap
from dataclasses import dataclass

import forks
import IPython
import pytest
from jupyter_client.manager import KernelManager

pytestmark = pytest.mark.slow

SET_UP = """
    import torch; from torch import nn
    torch.manual_seed(0)
    model, cell, data = nn.Linear(3, 1), nn.GRUCell(3, 3), torch.randn(4, 3)
    optimizer = torch.optim.SGD([*model.parameters(), *cell.parameters()], lr=0.1)
"""
FORWARD = "prediction = model(data).tanh()"
STEP = """
    loss = prediction.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
LOOP = """
    for step in range(60):
        optimizer.zero_grad()
        loss = model(data).square().mean()
        loss.backward()
        optimizer.step()
"""


@dataclass
class Output:
    number: int
    error: str | None
    raw: str

    @property
    def text(self):
        return " ".join(self.raw.split())

    @property
    def kinds(self):
        return re.findall(r"^(?:error|warning)\[([\w-]+)\]", self.raw, re.M)


@pytest.fixture(scope="module")
def client():
    with tempfile.TemporaryDirectory() as folder:
        manager = KernelManager(transport="ipc", ip=f"{folder}/kernel", connection_file=f"{folder}/kernel.json")
        manager.kernel_spec.argv[0] = sys.executable
        manager.start_kernel(cwd=folder, env=forks.environment(IPYTHONDIR=folder))
        client = manager.client()
        client.start_channels()
        try:
            client.wait_for_ready(forks.TIME_LIMIT_S)
            yield client
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


@pytest.fixture
def unwatched(client):
    def run(code, cell_id=None):
        content = {
            "code": textwrap.dedent(code).strip(),
            "silent": False,
            "store_history": True,
            "stop_on_error": False,
        }
        request = client.session.msg("execute_request", content, metadata={"cellId": cell_id} if cell_id else {})
        client.shell_channel.send(request)
        pieces = []
        while True:
            message = client.get_iopub_msg(timeout=forks.TIME_LIMIT_S)
            if message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            pieces += [message["content"].get("text", ""), "\n".join(message["content"].get("traceback", ()))]
        replies = iter(lambda: client.get_shell_msg(timeout=forks.TIME_LIMIT_S), None)
        reply = next(one for one in replies if one["parent_header"]["msg_id"] == request["header"]["msg_id"])["content"]
        text = re.sub(r"\x1b\[[\d;]*m", "", "".join(pieces))
        assert "Error in callback" not in text, text
        return Output(reply["execution_count"], reply.get("ename"), text)

    run("%unload_ext gradsan\n%reset -f\nimport sys; sys.last_value = sys.last_traceback = None")
    run(SET_UP)
    return run


@pytest.fixture
def run(unwatched):
    assert unwatched("%load_ext gradsan").raw == "gradsan: watching every cell from now on\n"
    return unwatched


class TestWatched:
    def test_a_cell_run_again_and_the_repair(self, run):
        built = run(FORWARD)
        assert run(STEP).raw == ""
        again = run(STEP)
        assert (again.error, again.kinds) == ("RuntimeError", ["stale-graph"])
        assert "RuntimeError: Trying to backward through the graph a second time" in again.text
        headline = (
            f"`prediction` is built in cell {built.number}, but its graph is walked each time cell {again.number} runs"
        )
        for words in (headline, "freed by an earlier run of this cell", f"or run cell {built.number} again first"):
            assert words in again.text
        assert headline in run("%gradsan").text
        assert [run(code).raw for code in (FORWARD, STEP, FORWARD, STEP)] == [""] * 4
        assert "found no fault" in run("%gradsan").text

    def test_an_edited_cell_is_known_by_its_id(self, run):
        run(FORWARD, "first")
        run("prediction.sum().backward()", "second")
        assert "`prediction` is built in cell" in run("prediction.mean().backward()", "second").text

    def test_an_edited_cell_is_known_by_its_backward(self, run):
        run(FORWARD), run(STEP)
        assert "`prediction` is built in cell" in run(STEP + "    print(loss)").text

    def test_two_cells_are_not_one_cell_run_again(self, run):
        run(FORWARD, "first")
        run("prediction.sum().backward()", "second")
        other = run("prediction.sum().backward()  # another", "third")
        assert other.kinds == ["shared-forward"]
        assert "earlier run" not in other.text

    def test_retain_graph_only_changes_the_error(self, run):
        run("prediction = model(cell(data)).tanh()")
        step = STEP.replace("backward()", "backward(retain_graph=True)")
        run(step)
        again = run(step)
        assert "modified by an inplace operation" in again.text
        assert again.kinds == ["stale-graph"]
        assert "kept by retain_graph=True in an earlier run of this cell" in again.text

    def test_detaching_the_whole_loss_is_not_advised(self, run):
        run("x = torch.ones(3, requires_grad=True)\ny = x.exp().sum()")
        run("y.backward()")
        again = run("y.backward()").text
        assert "help: to build a new graph in each run, compute `y` inside cell" in again
        assert "again first" not in again, "that cell would also make `x` anew"

    def test_state_carried_from_run_to_run(self, run):
        run("hidden = torch.zeros(4, 3)")
        step = "hidden = cell(data, hidden)\nhidden.sum().backward()"
        run(step)
        again = run(step)
        assert again.kinds == ["carried-state"]
        assert f"`hidden` carries the graph of one run of cell {again.number} into the next" in again.text
        assert [run(step.replace("data, hidden", "data, hidden.detach()")).raw for _ in range(2)] == ["", ""]

    def test_a_loop_under_the_time_magic(self, run):
        run("%%time\nother = 1")
        timed = run(f"%%time\n{FORWARD}\nfor step in range(3):" + STEP)
        assert timed.kinds == ["stale-graph"]
        assert f"notebook:cell {timed.number}:2:14 | 2 | {FORWARD}" in timed.text
        assert "needed again in iteration 2" in timed.text

    def test_silent_faults_belong_to_their_run(self, run):
        faulty = "log = []" + textwrap.dedent(LOOP).replace("optimizer.zero_grad()", "pass") + "    log.append(loss)"
        for _ in range(2):
            assert sorted(run(faulty).kinds) == ["graph-leak", "uncleared-grad"]
        assert sorted(run("%gradsan").kinds) == ["graph-leak", "uncleared-grad"]
        assert run(LOOP).raw == ""

    def test_a_graph_may_wait_for_a_later_cell(self, run):
        assert run("total = 0\nfor step in range(20):\n    total = total + model(data).square().mean()").raw == ""
        assert run("total.backward()").raw == ""

    def test_a_leak_without_backward_is_told_on_request(self, run):
        assert run("kept = []\nfor step in range(20):\n    kept.append(model(data).square().mean())").raw == ""
        assert run("%gradsan").kinds == ["graph-leak"]

    def test_an_ignore_comment(self, run):
        loop = LOOP.replace("optimizer.zero_grad()", "pass")
        assert run(loop.replace("step()", "step()  # gradsan: ignore[uncleared-grad]")).raw == ""

    def test_an_error_outside_backward(self, run):
        assert run("weight = torch.ones(3, requires_grad=True)\nweight -= 1").kinds == ["inplace-overwrite"]

    def test_every_step_finds_a_passing_fault(self, run):
        loop = LOOP.replace("60", "120").replace(
            "optimizer.zero_grad()", "if not 90 < step < 95: optimizer.zero_grad()"
        )
        assert run(loop).kinds == []
        run("%gradsan every-step")
        assert run(loop).kinds == ["uncleared-grad"]
        assert "the forms are" in run("%gradsan loudly").text

    def test_results_are_unchanged_and_unloading_undoes_all(self, run):
        def trained():
            run(SET_UP), run(LOOP)
            return run("print(model.weight.tolist(), torch.rand(1).item())").raw

        watched = trained()
        run("%unload_ext gradsan")
        assert trained() == watched
        run(FORWARD), run(STEP)
        assert "gradsan" not in run(STEP).text.partition("RuntimeError: Trying")[2]
        assert run("%gradsan").error == "UsageError"


class TestUnwatched:
    def explained(self, run, *cells):
        assert [run(code) for code in cells][-1].error == "RuntimeError"
        assert "`%gradsan` explains the last error" in run("%load_ext gradsan").text
        report = run("%gradsan")
        assert "this error was not watched" in report.text
        return report

    def test_a_cell_run_again(self, unwatched):
        built, _, again = unwatched(FORWARD), unwatched(STEP), unwatched(STEP)
        if IPython.version_info >= (9, 1):  # which keeps the text of earlier errors
            assert unwatched("%gradsan").error == "UsageError"  # typed too early, which must not lose the error
        unwatched("%load_ext gradsan")
        headline = (
            f"`prediction` is built in cell {built.number}, but its graph is walked each time cell {again.number} runs"
        )
        report = unwatched("%gradsan")
        assert headline in report.text
        assert "reaches `model.bias` and `model.weight` only through `prediction`" in report.text
        assert f"`prediction` is built in cell {built.number}" in unwatched(STEP).text

    def test_computed_before_the_loop(self, unwatched):
        report = self.explained(unwatched, f"{FORWARD}\nfor step in range(3):" + STEP)
        assert "error[stale-graph]: `prediction` is computed once" in report.text

    def test_carried_state_is_told_from_a_running_total(self, unwatched):
        loop = """
            lstm, state, total = nn.LSTM(3, 3), None, 0
            for step in range(3):
                output, state = lstm(data, state)
                loss = output.sum()
                total += loss
                loss.backward()
        """
        assert "error[carried-state]: `state` seems to carry" in self.explained(unwatched, loop).text

    def test_state_on_a_module(self, unwatched):
        define = """
            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.cell, self.memory = nn.GRUCell(3, 3), torch.zeros(4, 3)
                def forward(self, x):
                    self.memory = self.cell(x, self.memory)
                    return self.memory.sum()
            net = Net()
        """
        report = self.explained(unwatched, define, "for step in range(3):\n    net(data).backward()")
        assert "`net.memory` seems to carry" in report.text
        assert "6 | self.memory = self.cell(x, self.memory)" in report.text

    def test_an_overwritten_value(self, unwatched):
        report = self.explained(unwatched, "gate = model(data).sigmoid()\ngate += 1\ngate.sum().backward()")
        assert "error[inplace-overwrite]: `gate`" in report.text
        assert "2 | gate += 1" in report.text

    def test_what_is_unknown_is_said(self, unwatched):
        twice = self.explained(
            unwatched, "shared = model(data).exp()\nshared.sum().backward()\nshared.mean().backward()"
        )
        assert "an earlier backward pass has freed part of the graph of `shared`" in twice.text
        unwatched("%unload_ext gradsan")
        assert "`cut` has no graph" in self.explained(unwatched, "cut = data.sum()\ncut.backward()").text

    def test_another_error_is_left_alone(self, unwatched):
        unwatched("1 / 0")
        assert "explains" not in unwatched("%load_ext gradsan").text
        assert "no backward pass was seen" in unwatched("%gradsan").text


class TestFiles:
    @pytest.fixture
    def run_file(self, tmp_path):
        def run_file(*sources, start=forks.forked, launcher=("-m", "gradsan")):
            cells = [{"cell_type": "markdown", "source": "# Title"}]
            cells += [{"cell_type": "code", "source": textwrap.dedent(source).strip("\n")} for source in sources]
            (tmp_path / "work").mkdir(exist_ok=True)
            (tmp_path / "work/train.ipynb").write_text(json.dumps({"nbformat": 4, "cells": cells}))
            arguments = [*launcher, "run", "--json", "report.json", "work/train.ipynb"]
            return start(*arguments, cwd=tmp_path, IPYTHONDIR=str(tmp_path / "ipython"))

        return run_file

    def test_a_faulty_notebook(self, run_file, tmp_path):
        done = run_file("%load_ext gradsan", SET_UP, FORWARD, "%%time\nfor step in range(3):" + STEP, "print('never')")
        (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
        assert (done.status, finding["kind"], finding["name"]) == (1, "stale-graph", "prediction")
        told = {event["role"]: (event["file"], event["cell"], event["line"]) for event in finding["events"]}
        assert (told["built"], told["needed"]) == (("work/train.ipynb", 4, 1), ("work/train.ipynb", 5, 5))
        assert "never" not in done.out
        assert done.err.count("error[stale-graph]") == 1

    def test_a_correct_notebook_with_magics(self, run_file):
        done = run_file(
            "%env GREETING=hello\nwords = !echo $$GREETING",
            SET_UP,
            LOOP,
            "import asyncio, os, pickle\nawait asyncio.sleep(0)\nclass Thing: pass",
            "cd ..",
            "display([*words, os.path.isdir('work'), type(pickle.loads(pickle.dumps(Thing()))).__name__])",
        )
        assert (done.status, done.out.splitlines()[-1]) == (0, "['hello', True, 'Thing']"), done.err
        assert "saw 60 backward passes" in done.err
        assert "found no fault" in done.err

    def test_without_ipython(self, run_file):
        hidden = "import runpy, sys; sys.modules['IPython'] = None; runpy.run_module('gradsan', run_name='__main__')"
        assert run_file("print(6 * 7)", start=forks.fresh, launcher=("-c", hidden)).out == "42\n"
        refused = run_file("print(1)", "%cd ..", start=forks.fresh, launcher=("-c", hidden))
        assert (refused.status, refused.out) == (2, "")
        assert "cell 3 has a magic, which needs `pip install ipython`" in refused.err

    def test_bad_notebooks_are_refused_before_they_run(self, run_file):
        broken = run_file("print('ran')", "def f(:")
        assert (broken.status, broken.out) == (2, "")
        assert "cell 3 is not valid Python" in broken.err
        assert "has no cell of Python code" in run_file().err

"""Jobs of two processes, with gloo over loopback."""

import json
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import forks
import pytest
import torch

from gradsan._kinds.registry import page_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed"),
]

RUN = ("-m", "gradsan", "run", "--json", "report.json")
FSDP_ON_CPU = torch.__version__ >= "2.8"
CORRECT = ("ddp", "ddp_searching", "ddp_two_calls", *("fsdp", "fsdp_accumulating") * FSDP_ON_CPU, "ddp_compiled")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
UNCLEARED = """
    import os
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        model(torch.randn(4, 2)).square().mean().backward()
        optimizer.step()
        if os.environ["RANK"] not in os.environ["FAULTY"]:
            optimizer.zero_grad()
"""


@dataclass
class Job(forks.Outcome):
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def at(self, comment):
        """The one finding at the line that ends in this comment."""
        found = [one for one in self.report["findings"] if one["location"]["source"].endswith(f"# {comment}")]
        assert len(found) == 1, self.err
        return found[0]


def torchrun(folder, *arguments):
    shutil.copy(Path(__file__).with_name("job.py"), folder)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--log-dir={folder / 'logs'}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *arguments]
    environment = forks.environment(GLOO_SOCKET_IFNAME=LOOPBACK)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
        try:
            out, err = process.communicate(timeout=forks.TIME_LIMIT_S)
        finally:
            process.terminate()  # torchrun ends its workers
    return Job(process.returncode, out, err, folder)


def results(job):
    """The lines that the ranks printed. In some releases gloo greets too, and its ranks write over each other."""
    return sorted(line for line in job.out.splitlines() if line and "[Gloo]" not in line)


def test_correct_jobs_have_the_same_weights_collectives_and_compilations(tmp_path):
    plain, watched = torchrun(tmp_path, "job.py", *CORRECT), torchrun(tmp_path, *RUN, "--strict", "job.py", *CORRECT)
    assert (plain.status, watched.status) == (0, 0), watched.err
    assert results(watched) == results(plain)
    assert len(results(plain)) == 2 * (len(CORRECT) + 1)
    assert (watched.report["findings"], watched.report["summary"]["complete"]) == ([], True)
    assert watched.err.count("backward passes") == 1
    assert f"gradsan: ranks 0 and 1: saw {48 if FSDP_ON_CPU else 24} backward passes" in watched.err


def test_faults_under_ddp_and_a_crash(tmp_path):
    faults = ("broadcast?", "norm_twice?", "detached?", "left_out?", "late_branch?", "unused")
    job = torchrun(tmp_path, *RUN, "job.py", *faults)
    unused = job.at("spare")
    assert (unused["kind"], unused["severity"], unused["ranks"]) == ("cut-graph", "error", [0, 1])
    assert unused["names"] == ["spare.weight", "spare.bias"]
    assert "requires_grad_(False)" in unused["fix"]["action"]
    assert job.status != 0
    assert job.err.count("RuntimeError: Expected to have finished reduction") == 2
    assert job.err.count("error[cut-graph]") == job.err.count("to learn more") == 1
    assert "seen on ranks 0 and 1" in job.err

    cut, left_out, late = job.at("detached"), job.at("two outputs"), job.at("layers")
    assert (cut["name"], cut["fix"]["kind"], cut["severity"]) == ("body.weight", "reconnect", "advice")
    assert "not part of the loss" in left_out["message"]
    assert (late["events"][0]["iteration"], "find_unused_parameters=True" in late["fix"]["action"]) == (60, True)

    broadcast = job.at("broadcast")
    assert (broadcast["kind"], broadcast["name"], broadcast["fix"]["kind"]) == ("inplace-overwrite", "scale", "copy")
    assert "DDP's broadcast" in broadcast["message"]
    assert broadcast["events"][0]["source"].endswith("# scaled")
    if "nothing raises" in " ".join(broadcast["notes"]):  # this torch hides the write, which harms only rank 1
        assert (broadcast["ranks"], len(job.report["findings"])) == ([1], 5)
    else:
        message = job.at("norm twice")["message"]
        assert message.startswith("DDP's broadcast overwrites")
        assert "`norm.running_mean`" in message


@pytest.mark.skipif(not FSDP_ON_CPU, reason="this torch has FSDP2 for GPUs only")
def test_faults_under_fsdp_and_a_killed_rank(tmp_path):
    faults = ("fsdp_leak", "fsdp_uncleared", "fsdp_cut", "fsdp_nan", "fsdp_carried?", "fsdp_stale?", "kill_rank_1")
    job = torchrun(tmp_path, *RUN, "job.py", *faults)
    found = {comment: job.at(comment) for comment in ("leak", "step", "frozen", "root", "carried", "stale")}
    assert {comment: finding["kind"] for comment, finding in found.items()} == {
        "leak": "graph-leak",
        "step": "uncleared-grad",
        "frozen": "cut-graph",
        "root": "nan-gradient",
        "carried": "carried-state",
        "stale": "stale-graph",
    }
    assert [finding["ranks"] for finding in job.report["findings"]] == [[0, 1]] * 6
    assert (len(found["frozen"]["names"]), found["stale"]["fix"]["kind"]) == (6, "recompute")
    assert job.report["summary"]["complete"] is False
    assert any("1: killed, or still running" in note for note in job.report["notes"])
    assert job.err.count("warning[uncleared-grad]: the gradient") - job.err.count(": warning[uncleared-grad]") == 1


CASES = Path(__file__).parents[1] / "cases" / "ranks"
EACH_CASE = """
import os, runpy, sys
import torch.distributed as dist
for number, script in enumerate(sys.argv[1:]):
    runpy.run_path(script)["train"](int(os.environ["RANK"]), os.path.abspath(f"store{number}"))
    dist.destroy_process_group()
"""


def test_the_cases_get_their_answers(tmp_path):
    shutil.copytree(CASES, tmp_path / "cases")
    (tmp_path / "each.py").write_text(EACH_CASE)
    scripts = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("cases/*/*.py"))
    job = torchrun(tmp_path, *RUN, "--every-step", "each.py", *scripts)
    assert job.status == 0, job.err
    alarms = [finding for finding in job.report["findings"] if finding["severity"] != "advice"]
    faulty = [script for script in scripts if script.endswith("bug.py")]
    assert sorted(finding["location"]["file"] for finding in alarms) == faulty, job.err
    for finding in alarms:
        answer = json.loads((tmp_path / finding["location"]["file"]).with_name("case.json").read_text())
        assert (finding["kind"], finding["ranks"]) == (answer["kind"], [0, 1]), job.err
        assert finding["location"]["line"] in answer["lines"], job.err


def test_the_examples_of_the_page_on_unsynced_gradients(tmp_path):
    faulty, repaired = re.findall(r"```python\n(.*?)```", page_of("unsynced-grad"), re.S)
    start = "from torch.nn.parallel import DistributedDataParallel; torch.distributed.init_process_group('gloo')\n"
    end = "torch.distributed.destroy_process_group()\n"
    (tmp_path / "page.py").write_text(forks.PRELUDE + start + faulty + repaired + end)
    (finding,) = torchrun(tmp_path, *RUN, "page.py").report["findings"]
    assert finding["kind"] == "unsynced-grad"
    assert "model.module(x)" in finding["location"]["source"]


def test_the_account_holds_for_replicas_and_shards(tmp_path):
    sharded = ["fsdp_rate_zero", "fsdp_discarded"] if FSDP_ON_CPU else []
    job = torchrun(tmp_path, *RUN, "job.py", "step_under_no_sync", "unfrozen_after_wrapping", "local_sgd", *sharded)
    assert job.status == 0, job.err
    assert "`no_sync`" in job.at("last pass")["message"]
    assert "DDP does not know of it" in job.at("unfrozen")["message"]
    kinds = ["unsynced-grad", "unsynced-grad"]
    if FSDP_ON_CPU:
        kinds += [job.at("rate zero")["kind"], job.at("discarded")["kind"]]
        assert kinds[2:] == ["lost-update", "discarded-grad"]
        assert "only this rank's shard was seen" in job.err
    assert sorted(finding["kind"] for finding in job.report["findings"]) == sorted(kinds), job.err


def test_strict_lets_every_rank_end_and_a_restart_loses_nothing(tmp_path):
    source = """
        import os, sys, time, types
        import gradsan._findings as findings, gradsan._session.session as session
        from gradsan._kinds.graph_leak import KIND
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "0":
            early = findings.Finding("graph-leak", "warning", "early", None, None)
            session.innermost().finding_store.add(types.SimpleNamespace(kind=KIND), early)
            sys.exit(3)
        if os.environ["RANK"] == "1":
            time.sleep(1.5)
            print("saved", os.environ["TORCHELASTIC_RESTART_COUNT"], flush=True)
    """
    (tmp_path / "short.py").write_text("if True:" + source)
    job = torchrun(tmp_path, "--max-restarts=1", *RUN, "--strict", "short.py")
    (finding,) = job.report["findings"]
    assert (job.status, "saved 1" in job.out) == (1, True), job.err
    assert (finding["ranks"], finding["notes"]) == ([0], ["found before torchrun restarted this rank"])


class TestSeveralMachines:
    @pytest.fixture
    def rank(self, tmp_path, write):
        def rank(number, machine, faulty="1", size=3, **variables):
            write(UNCLEARED, f"{machine}/train.py")
            variables = {"RANK": str(number), "WORLD_SIZE": str(size), "FAULTY": faulty, **variables}
            done = forks.forked(*RUN, "train.py", cwd=tmp_path / machine, **variables)
            return Job(done.status, done.out, done.err, tmp_path / machine)

        return rank

    @pytest.fixture
    def merge(self, tmp_path):
        return lambda *arguments: forks.forked("-m", "gradsan", "merge", *arguments, cwd=tmp_path)

    def test_reports_are_merged_afterwards(self, rank, merge, tmp_path):
        rank(0, "a", "12"), rank(2, "b", "12")
        assert rank(1, "a", "12").report["notes"][-1].startswith("rank 2: no report here")
        merged = merge("a/report.json", "b/report.json", "--json", "all.json")
        assert (merged.status, merged.out.count("warning[uncleared-grad]")) == (1, 1)
        assert "seen on ranks 1 and 2" in merged.out
        assert "rank 0: saw 6 backward passes; found no fault" in merged.out
        summary = json.loads((tmp_path / "all.json").read_text())["summary"]
        assert (summary["complete"], summary["backward_passes"], summary["world_size"]) == (True, 18, 3)
        assert merge("all.json", "b/report.json", "a/report.json.ranks/rank-1.json").out == merged.out
        assert merge("all.json", "--ignore", "uncleared-grad").status == 0

    def test_an_earlier_job_leaves_nothing_in_the_report(self, rank):
        assert rank(1, "a", TORCHELASTIC_RUN_ID="earlier").report["findings"]
        assert rank(0, "a", TORCHELASTIC_RUN_ID="later").report["findings"] == []

    def test_slurm(self, rank):
        job = rank(1, "a", WORLD_SIZE="", SLURM_PROCID="1", SLURM_STEP_NUM_TASKS="2")
        assert (job.report["findings"][0]["ranks"], job.report["summary"]["world_size"]) == ([1], 2)

    def test_bad_input(self, rank, merge, tmp_path):
        rank(0, "a"), rank(0, "b", size=2)
        (tmp_path / "text.json").write_text("words")
        (tmp_path / "odd.json").write_text('{"schema": 1, "findings": [], "summary": {"ranks": [3]}}')
        for arguments, message in {
            ("absent.json",): "cannot open absent.json",
            ("text.json",): "text.json is not a gradsan report",
            ("odd.json",): "odd.json is not a gradsan report",
            ("a/report.json", "b/report.json"): "different jobs: they had 2 and 3 ranks",
            ("a/report.json", "--json", "a/report.json"): "it is an input",
        }.items():
            done = merge(*arguments)
            assert (done.status, done.out, message in done.err) == (2, "", True), done.err


@pytest.mark.skipif(not FSDP_ON_CPU, reason="this torch has FSDP2 for GPUs only")
def test_a_nan_gradient_of_a_shard_is_traced_to_its_operation(tmp_path):
    assert "`sqrt` makes the gradient" in torchrun(tmp_path, *RUN, "job.py", "fsdp_nan_gradient").at("zero")["message"]

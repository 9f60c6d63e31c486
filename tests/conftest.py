import json
import os
import textwrap
from dataclasses import dataclass

import case_runs
import forks
import pytest

os.environ["GRADSAN_RAISE"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch  # the tests of `check` need not wait for it

        if not torch.cuda.is_available():
            pytest.skip("this process has no CUDA device: test_on_device.py runs the test in one that has")


@dataclass
class Diagnosis(forks.Outcome):
    report: dict
    lines: list

    @property
    def findings(self):
        return self.report["findings"]

    @property
    def alarms(self):
        return [finding for finding in self.findings if finding["severity"] != "advice"]

    def only(self, kind, name=None, fix=None, at=None):
        """The one error or warning, which must be of this kind and point at the line that holds `at`."""
        assert [finding["kind"] for finding in self.alarms] == [kind], self.err
        finding = self.alarms[0]
        assert name in (None, finding["name"]), self.err
        assert fix is None or fix == finding["fix"]["kind"], self.err
        assert at is None or at in finding["location"]["source"], self.err
        return finding

    def assert_clean(self):
        assert (self.status, self.alarms) == (0, []), self.err


@pytest.fixture(scope="session")
def cpu_runs(tmp_path_factory):
    session_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        session_folder = session_folder.parent  # each worker of pytest-xdist has a folder inside the session's
    store = session_folder / "cpu-reports"
    store.mkdir(exist_ok=True)
    return case_runs.CpuRuns(store)


@pytest.fixture
def write(tmp_path):
    def write(source, name="train.py", prelude=forks.PRELUDE):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return path

    return write


@pytest.fixture
def diagnose(tmp_path, write):
    """Run a program, which begins with the prelude, under `gradsan run`. For `device`, see forks.py."""

    def diagnose(source, *options, device="cpu", **env):
        path = write(source)
        command = ["-m", "gradsan", "run", "--json", "report.json", *options, path.name]
        done = forks.forked(*command, cwd=tmp_path, device=device, **env)
        report = json.loads((tmp_path / "report.json").read_text())
        assert "src/gradsan/_" not in done.err.replace("gradsan/_primitives", ""), done.err
        return Diagnosis(done.status, done.out, done.err, report, path.read_text().splitlines())

    return diagnose

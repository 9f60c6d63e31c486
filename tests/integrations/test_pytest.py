"""The plug-in, loaded by its entry point into a real pytest."""

import re
import textwrap
from xml.etree import ElementTree

import forks
import pytest

pytestmark = pytest.mark.slow

SUITE = """
    import unittest
    import pytest

    def train(clear=True, steps=6):
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(steps):
            if clear is True or (clear and clear(step)):
                optimizer.zero_grad()
            model(torch.randn(4, 2)).square().mean().backward()
            optimizer.step()

    @pytest.fixture
    def features():
        return nn.Linear(2, 2)(torch.ones(2)).tanh()

    def test_correct(): train()
    def test_no_backward(): pass
    def test_faulty(): train(clear=False)

    @pytest.mark.gradsan
    def test_marked(): train(clear=False)

    @pytest.mark.gradsan(False)
    def test_opted_out(): train(clear=False)

    @pytest.mark.gradsan(ignore="uncleared-grad")
    def test_ignored(): train(clear=False)

    @pytest.mark.gradsan(every_step=True)
    def test_passing_fault(): train(lambda step: not 90 < step < 95, steps=100)

    @pytest.mark.gradsan(ignore=["unclear"])
    def test_bad_kind(): pass

    @pytest.mark.gradsan(every=True)
    def test_bad_argument(): pass

    def test_raising(features):
        for step in range(2):
            features.sum().backward()

    def test_expected_error(features):
        features.sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            features.mean().backward()

    def test_failing_anyway():
        train(clear=False)
        assert 1 == 2

    @pytest.mark.xfail
    def test_known_fault(): train(clear=False)

    class Case(unittest.TestCase):
        def test_case(self): train(clear=False)
"""
ALWAYS = {"marked", "passing_fault", "bad_kind", "bad_argument", "raising", "failing_anyway"}


@pytest.fixture
def run(tmp_path, write):
    def run(*options):
        write(SUITE, "test_suite.py")
        done = forks.forked("-m", "pytest", "--strict-markers", "--junit-xml=junit.xml", *options, cwd=tmp_path)
        cases = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
        problems = {
            case.get("name").removeprefix("test_"): problem.text
            for case in cases
            for problem in case
            if problem.tag in ("failure", "error")
        }
        return done, problems

    return run


@pytest.mark.parametrize("workers", ["0", "2"])
def test_the_flag_watches_every_test(run, workers):
    done, problems = run("--gradsan", "-n", workers)
    assert (done.status, set(problems)) == (1, ALWAYS | {"faulty", "case"}), done.out
    assert problems["faulty"].startswith("warning[uncleared-grad]")
    assert "--> test_suite.py:12:9" in problems["faulty"]
    assert "error[shared-forward]: this loop differentiates `features`" in problems["raising"]
    assert re.search(r"test_suite.py:16:\d+", problems["raising"]), "the line in the fixture"
    assert "assert 1 == 2" in problems["failing_anyway"]
    assert re.search(r"Captured gradsan call -+\nwarning\[uncleared-grad\]", done.out)
    assert re.search(r"test_expected_error: test_suite.py:\S+ advice\[shared-forward\]", done.out)
    assert "watched 11 tests; 10 ran a backward pass; 7 had errors or warnings" in done.out
    assert "1 xfailed" in done.out


def test_without_the_flag_only_marked_tests_are_watched(run):
    done, problems = run()
    assert set(problems) == ALWAYS
    assert "gradsan" not in problems["raising"].partition("RuntimeError: Trying")[2]
    assert "unknown kind 'unclear'; the kinds are stale-graph" in problems["bad_kind"]
    assert "its arguments are `enabled`" in problems["bad_argument"]
    assert "watched 3 tests" in done.out


def test_settings_come_from_pyproject(run, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.gradsan]\nignore = ["uncleared-grad"]\n')
    assert run("--gradsan", "-k", "test_faulty")[0].status == 0
    assert "none ran a backward pass" in run("--gradsan", "-k", "no_backward")[0].out
    (tmp_path / "pyproject.toml").write_text("[tool.gradsan]\nignored = []\n")
    refused = forks.forked("-m", "pytest", "--gradsan", cwd=tmp_path)
    assert (refused.status, "unknown key 'ignored'" in refused.err) == (4, True)


def test_idle_unless_asked(tmp_path):
    source = """
        import sys
        def test_loaded():
            print("LOADED", sorted(name for name in sys.modules if name.startswith(("gradsan", "torch"))))
    """
    (tmp_path / "test_idle.py").write_text(textwrap.dedent(source))
    done = forks.fresh("-m", "pytest", "-qs", cwd=tmp_path)
    loaded, rest = done.out.split("\n", 1)
    assert loaded == "LOADED ['gradsan', 'gradsan._integrations', 'gradsan._integrations.pytest_plugin']"
    assert (done.status, "gradsan" in rest) == (0, False)

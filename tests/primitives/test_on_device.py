"""The tests marked `cuda` need the device in pytest's own process, so a second pytest runs them."""

from pathlib import Path
from xml.etree import ElementTree

import forks
import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


def test_the_cuda_tests_pass_on_the_simulated_device(tmp_path):
    report = tmp_path / "report.xml"
    options = ["-m", "cuda", f"--junitxml={report}", f"--basetemp={tmp_path / 'inner'}", "-p", "no:cacheprovider"]
    done = forks.forked("-m", "pytest", *options, HERE, cwd=tmp_path, device="simulated")
    assert done.status == 0, done.out + done.err
    counts = ElementTree.parse(report).find("testsuite").attrib
    assert int(counts["tests"]) > 0, done.out
    assert int(counts["skipped"]) == 0, done.out

"""The command `gradsan verify`: its options, its ends, and what it leaves alone."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from verify.verifying import PRELUDE, verify, verify_source

from gradsan._kinds.registry import page_of

SQUARE = """
class Square(Function):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x
    def backward(ctx, grad):
        return {factor} * grad * ctx.saved_tensors[0]{comment}
"""
RIGHT = SQUARE.format(factor=2, comment="")
WRONG = SQUARE.format(factor=1, comment="")
TRAIN = "train(Square.apply)\n"


def test_the_examples_of_the_page_are_right(tmp_path):
    faulty, repaired = re.findall(r"```python\n(.*?)```", page_of("wrong-gradient"), re.S)
    assert verify_source(tmp_path, faulty).alarms[0]["kind"] == "wrong-gradient"
    assert verify_source(tmp_path, repaired).status == 0


def test_the_manual_shows_a_real_report(tmp_path):
    root = Path(__file__).parent.parent.parent
    report = re.findall(r"```text\n(.*?)```", (root / "docs/verify.md").read_text("utf-8"), re.S)[0]
    shutil.copy(root / "tests/verify/cases/distance-has-wrong-sign-for-centres/bug.py", tmp_path / "train.py")
    assert verify(tmp_path, "train.py").out == report


def test_with_nothing_to_check_it_says_so_and_stops_early(tmp_path):
    done = verify_source(tmp_path, "train(torch.tanh, iterations=1000)", "--iterations", "4")
    assert (done.status, done.checks) == (0, [])
    assert done.says("nothing to verify")
    assert done.says("stopped after 4 iterations")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("print(1)", "no backward pass was seen"),
        (RIGHT + TRAIN + "1 / 0", "ZeroDivisionError"),
        ("y = torch.ones(1, requires_grad=True).exp(); y.backward(); y.backward()", "`gradsan run` explains"),
    ],
)
def test_a_program_that_fails_or_does_not_train_is_not_passed(source, message, tmp_path):
    done = verify_source(tmp_path, source)
    assert done.status == 2
    assert message in done.err


@pytest.mark.parametrize("arguments", [["missing.py"], ["--iterations", "0", "a.py"], ["--timeout", "x", "a.py"], []])
def test_bad_arguments_are_refused(arguments, tmp_path):
    done = verify(tmp_path, *arguments)
    assert done.status == 2
    assert "Traceback" not in done.err


def test_what_was_found_before_the_time_limit_is_reported(tmp_path):
    source = WRONG + TRAIN + "import signal; signal.raise_signal(signal.SIGALRM)"
    done = verify_source(tmp_path, source)
    assert done.status == 1
    assert done.says("stopped at the time limit")


def test_a_finding_can_be_silenced(tmp_path):
    commented = SQUARE.format(factor=1, comment="  # gradsan: ignore[wrong-gradient]")
    assert verify_source(tmp_path, commented + TRAIN).status == 0
    done = verify_source(tmp_path, WRONG + TRAIN, "--ignore", "wrong-gradient")
    assert (done.status, done.checks[0]["status"]) == (0, "wrong")


def test_the_programs_files_are_contained(tmp_path):
    assert verify_source(tmp_path, RIGHT + "open('log.txt', 'w').close()\n" + TRAIN).status == 0
    assert not (tmp_path / "log.txt").exists()


def test_a_console_script_is_run(tmp_path):
    script = tmp_path / "bin" / "trainer"
    script.parent.mkdir()
    script.write_text(f"#!{sys.executable}\n{PRELUDE}{WRONG}{TRAIN}")
    script.chmod(0o755)
    done = verify(tmp_path, "trainer", PATH=f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    assert done.alarms[0]["name"] == "Square"


@pytest.mark.parametrize(("factor", "severity"), [(1, "advice"), (-2, "warning")])
def test_a_library_is_accused_only_of_what_it_cannot_mean(factor, severity, tmp_path):
    for name in ("squares", "squares-1.0.dist-info"):
        (tmp_path / name).mkdir()
    source = "from torch.autograd import Function\n" + SQUARE.format(factor=factor, comment="")
    (tmp_path / "squares" / "__init__.py").write_text(source)
    (finding,) = verify_source(tmp_path, "from squares import Square\n" + TRAIN).report["findings"]
    assert (finding["severity"], finding["location"]["file"]) == (severity, "train.py")


def test_the_program_computes_what_it_would(tmp_path):
    """The forward draws, counts and writes to a buffer, and is run many more times than the program knows."""
    source = """
class Noisy(Function):
    def forward(ctx, x, norm):
        calls.append(random.random())
        norm(x)
        ctx.factor = torch.rand_like(x)
        return x * ctx.factor
    def backward(ctx, grad):
        return grad * ctx.factor, None

def run(scaled):
    torch.manual_seed(1), random.seed(1), calls.clear()
    norm = nn.BatchNorm1d(8)
    train(lambda h: scaled(h, norm))
    return list(calls), norm.running_mean.tolist(), norm.num_batches_tracked.item(), torch.rand(1).item()

def plain(x, norm):
    calls.append(random.random())
    norm(x.detach())
    return x * torch.rand_like(x)

calls = []
assert run(Noisy.apply) == run(plain)
"""
    done = verify_source(tmp_path, source)
    assert (done.status, done.checks[0]["status"]) == (0, "right"), done.err


def test_the_cost_does_not_grow_with_the_number_of_parameters(tmp_path):
    source = """
import itertools
runs = itertools.count()
class Total(Function):
    def forward(ctx, *terms):
        next(runs)
        return torch.stack(terms).sum(0)
    def backward(ctx, grad):
        return (grad,) * 200
Total.apply(*(torch.randn(4, requires_grad=True) for _ in range(200))).square().sum().backward()
assert next(runs) < 60
"""
    done = verify_source(tmp_path, source)
    assert (done.status, done.checks[0]["status"]) == (0, "right"), done.err


def test_a_device_needs_no_float64(tmp_path):
    source = "import simcuda; simcuda.refuse_float64()\n" + WRONG + TRAIN
    assert verify_source(tmp_path, source, device="simulated").says("0.5 times the right gradient")

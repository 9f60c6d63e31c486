"""Source that asks the interpreter for unbounded work. Followed naively, most of these would never end."""

import signal

import pytest

from gradsan._static import checker
from gradsan._static.flow import limits

HEAD = """\
import copy, functools, itertools, torch
from torch import nn
from torch.utils.data import Subset, TensorDataset
x = torch.ones(1, requires_grad=True)
"""
STALE = """\
optimizer = torch.optim.SGD([x])
y = x * x
for batch in data:
    optimizer.zero_grad()
    (y * batch).backward()
    optimizer.step()
"""
TIMES = 60
VALUES = "makes too many values to be followed to its end (the limit is "
STEPS = "calls too much code to be followed to its end (the limit is "


def repeated(start, line, end=""):
    """`{n}` in the line counts its repetitions from 1, and `{m}` from 0."""
    lines = [line.replace("{n}", str(m + 1)).replace("{m}", str(m)) for m in range(TIMES)]
    return "\n".join([start, *lines, end, ""])


def wide(name):
    return ", ".join([name] * 300)


def check(source):
    return checker.check_text("/nowhere/train.py", (HEAD + source).encode())


CUT_SHORT = {
    "unpacking": (repeated("a = [x]", "a = [*a, *a]"), VALUES),
    "arguments": (repeated("a = [x]\ndef f(*all): return all", "a = f(*a, *a)"), VALUES),
    "deepcopy": (repeated("a = [x]", "a = [a, copy.deepcopy(a)]"), VALUES),
    "sequential": (repeated("a = nn.ReLU()", "a = nn.Sequential(a, a)", "a(x)"), VALUES),
    "zip": (repeated("a = [x]", "a = zip(a, a)", "list(a)"), VALUES),
    "data set": (repeated("a = x", "a = TensorDataset(a, a)", "a[0]"), VALUES),
    "alternatives": (repeated("a = x", "a = Subset(a) if c{n} else Subset(a)", "a[0]"), VALUES),
    "operands": (repeated("a = x", f"a = [{wide('a')}]", "torch.stack(a)"), VALUES),
    "optimizer": (f"a = [{wide('x')}]\n" + f"a = [{wide('a')}]\n" * 5 + "torch.optim.SGD(a)\n", VALUES),
    "copies": (f"a = [{wide('x')}]\na = [{wide('*a')}]\nb = [{wide('a[:]')}]\n", VALUES),
    "hooks": (
        repeated("a0 = nn.ReLU()", "a{n} = nn.ReLU()" + "; a{n}.register_forward_hook(a{m})" * 2, "a60(x)"),
        VALUES,
    ),
    "lambdas": (repeated("f0 = lambda: 1", "f{n} = lambda: (f{m}(), f{m}())", "f30()"), STEPS),
    "comprehension": ("a = 'a', 'b'\n[0" + " for i in a" * TIMES + "]\n", "to be followed to its end (the limit is "),
    "conditions": ("while x:\n" + "    if f(): continue\n" * 2000, "unknown conditions to be followed to its end"),
}


@pytest.mark.parametrize("name", CUT_SHORT)
def test_growth_is_cut_short_with_a_note_and_earlier_findings_stay(name, monkeypatch):
    monkeypatch.setattr(limits, "VALUES", 10_000)  # the same path, in a twentieth of the time
    source, cause = CUT_SHORT[name]
    outcome = check(STALE + source)
    (note,) = outcome.notes
    assert cause in note
    assert outcome.problems == []
    assert [finding.kind for finding in outcome.findings()] == ["stale-graph"]


FOLLOWED = {
    "joined lists": repeated("a = [x]", "a = a + a"),
    "lists joined in place": repeated("a = [0]", "a += a"),
    "extended lists": repeated("a = [0]", "a.extend(a)"),
    "chained lists": repeated("a = [x]", "a = itertools.chain(a, a)"),
    "repeated lists": repeated("a = [x]", f"a = a * 8; b = a * {10**30}; b = a * -{10**30}"),
    "dicts": repeated("a = {k: x}", "a = {**a, **a}; a.update(a)"),
    "texts": repeated("a = 'ab'", "a = a + a; b = a * 99; c = a % a"),
    "formatted texts": repeated("a = 'ab'", "a = f'{a}{a}'; b = a.join([a, a]); c = '{0}{0:9999999999}'.format(a)"),
    "numbers": repeated("a = 9", "a = a * a; b = a ** a ** a; c = a << a"),
    "shared tuples": repeated("a = b = x,", "a = a, a; b = b, b", "c = a == b, a in [b], {a: 1}[b], hash(a), {a, b}"),
    "ranges": f"a = [*range({10**30})], sum(range({10**30})), len(range({10**30})), sorted(range({10**30}))\n",
    "base classes": repeated("class A0(Base): pass", "class A{n}(A{m}): pass"),
    "shared conditions": repeated("a, b = f(), g()", "a, b = a and b, b and a", "if a: pass"),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_comes_after_a_doubled_value_is_still_checked(name):
    outcome = check(FOLLOWED[name] + STALE)
    assert (outcome.notes, outcome.problems) == ([], [])
    assert [finding.kind for finding in outcome.findings()] == ["stale-graph"]


@pytest.mark.parametrize(
    "source",
    [
        "a = x" + ".b" * 100_000,
        "a = " + "-" * 100_000 + "x",
        "a = " + "lambda: " * 10_000 + "x",
        "a = " + "x if f() else " * 10_000 + "x",
        "if a: pass\n" + "elif b: pass\n" * 10_000,
        repeated("a = x", "a = " + "[" * 100 + "a" + "]" * 100, "copy.deepcopy(a)"),
    ],
    ids=["attributes", "signs", "lambdas", "conditionals", "elif", "values"],
)
def test_deep_nesting_gets_a_message(source):
    (problem,) = check(source + "\n" + STALE).problems
    assert "nested too deeply" in problem


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no timer of processor time")
def test_work_that_no_count_bounds_ends_at_the_time_limit(monkeypatch):
    def endless(record):
        while True:
            pass

    monkeypatch.setattr(checker, "_SECONDS", 0.05)
    monkeypatch.setattr(checker.selection, "diagnoses", endless)
    (problem,) = check(STALE).problems
    assert problem.endswith("train.py: checking it takes more than the limit of 0.05 s of processor time")
    assert signal.getsignal(signal.SIGVTALRM) is signal.SIG_DFL

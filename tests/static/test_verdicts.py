"""No verdict of `check` hangs on an identifier's name, on an enclosing `if`, or on another fault in the same file."""

import ast
import collections
import re
import textwrap
from pathlib import Path

import pytest
from static.checking import HEAD, read_programs, split
from static.renaming import renamed

from gradsan._static import checker

CASES = Path(__file__).parents[1] / "cases"
MAIN = "main.py"
# The first of these holds as far as `check` can tell. The second holds too, but `check` has to follow both arms.
CONDITIONS = ["True", "len(__file__) > 0"]


def read_case(script):
    """The files of a case's program: the script, and the modules beside it that it imports."""
    files = {MAIN: script.read_text()}
    texts = [files[MAIN]]
    while texts:
        for module in re.findall(r"^(?:from|import) (\w+)", texts.pop(), re.MULTILINE):
            path = script.with_name(f"{module}.py")
            if path.exists() and path.name not in files:
                files[path.name] = path.read_text()
                texts.append(files[path.name])
    return files


def read_cases(pattern):
    return {f"{path.parent.name}/{path.name}": read_case(path) for path in sorted(CASES.glob(f"*/{pattern}"))}


def read_samples(group):
    programs = read_programs(Path(__file__).parent / "programs" / f"{group}.txt")
    return {name: split(text, "" if "pasted" in name else HEAD) for name, text in programs.items()}


FAULTY = read_cases("bug.py")
# Fragments and frameworks leave most to inference, so a name could sway them most.
QUICK = read_samples("partial")
SLOW = FAULTY | read_cases("ok.py") | read_samples("faulty") | read_samples("correct")
PROGRAMS = QUICK | SLOW
NAMES = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]


@pytest.fixture
def verdicts(tmp_path):
    def check(files, lines_before=0):
        """`lines_before` is the number of lines that were put before the script."""
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, "utf-8")
        outcome = checker.check_files([str(tmp_path / name) for name in files])
        assert outcome.problems == [] and outcome.notes == []
        found = collections.Counter()
        for finding in outcome.findings():
            file = Path(finding.location.file).name
            line = finding.location.line - (lines_before if file == MAIN else 0)
            found[file, line, finding.kind, finding.severity, finding.fix.kind] += 1
        return found

    return check


def reprinted(files):
    """The files with the layout that renaming gives them, so that their lines can be compared."""
    return {name: ast.unparse(ast.parse(text)) + "\n" for name, text in files.items()}


@pytest.mark.parametrize("name", NAMES)
def test_renamed(verdicts, name):
    files = PROGRAMS[name]
    expected = verdicts(reprinted(files))
    assert verdicts(renamed(files)) == expected
    # Each program gets its own choice of misleading names.
    assert verdicts(renamed(files, seed=list(PROGRAMS).index(name))) == expected


@pytest.mark.parametrize("name", NAMES)
def test_wrapped(verdicts, name):
    files = PROGRAMS[name]
    expected = verdicts(files)
    for condition in CONDITIONS:
        wrapped = f"if {condition}:\n" + textwrap.indent(files[MAIN], "    ")
        found = verdicts(files | {MAIN: wrapped}, lines_before=1)
        assert found == expected, f"under `if {condition}`"


FOUND = [f"{case}/bug.py" for case in (Path(__file__).parent / "found_cases.txt").read_text().split()]
SINGLE_FILES = [name for name in FOUND if len(FAULTY[name]) == 1]
PAIRS = list(zip(SINGLE_FILES[::2], reversed(SINGLE_FILES[1::2]), strict=False))


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_joined(verdicts, first, second):
    # One program leaves gradients switched off, which would really change what the next one does.
    above = FAULTY[first][MAIN] + "torch.set_grad_enabled(True)\n"
    below = FAULTY[second][MAIN]
    alone = verdicts({MAIN: above}) + verdicts({MAIN: "\n" * above.count("\n") + below})
    joined = verdicts({MAIN: above + below})
    assert joined == alone

"""Test the verdict of `gradsan fix`: spoil each case's right repair, and see that no spoilt one is accepted.

python benchmarks/fix_mutants.py [--most N] [--seed N] [--show] [FOLDER ...]

A folder is a case, or holds cases (tests/cases/README.md). A mutant, or a wrong.py, does harm if `fix` would write it
and its RESULT is that of no fixed*.py. The exit status is 1 if any does.
"""

import argparse
import ast
import contextlib
import difflib
import io
import json
import math
import os
import random
import re
import runpy
import shutil
import sys
import tempfile
import textwrap
import traceback
from collections import Counter
from pathlib import Path

from gradsan._program import Program
from gradsan._repair.edits.catalogue import strategies
from gradsan._repair.search import Search
from gradsan._repair.trial.launcher import Launcher
from gradsan._repair.trial_runner import TrialRunner
from gradsan._settings import Settings

CASES = Path(__file__).parent.parent / "tests" / "cases"
ADDITIONS = (".detach()", ".clone()", ".requires_grad_()", ", retain_graph=True", ", create_graph=True")


def hunks(bug, fixed):
    """Each change, as the slices of old and of new lines."""
    opcodes = difflib.SequenceMatcher(None, bug, fixed, autojunk=False).get_opcodes()
    return [(slice(*span[:2]), slice(*span[2:])) for tag, *span in opcodes if tag != "equal"]


def spliced(lines, where, new):
    return [*lines[: where.start], *new, *lines[where.stop :]]


def statements(lines):
    return [node for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, ast.stmt)]


def lines_of(statement):
    return slice(statement.lineno - 1, statement.end_lineno)


def new_statements(bug, fixed):
    """The statements of the repair that stand wholly in changed lines."""
    changed = {number for _, new in hunks(bug, fixed) for number in range(new.start, new.stop)}
    changed -= {number for number, line in enumerate(fixed) if "RESULT" in line}
    return [one for one in statements(fixed) if {*range(one.lineno - 1, one.end_lineno)} <= changed]


def one_of_a_pair(bug, fixed):
    """Leave out one change, one new statement, or one call that a changed line has gained."""
    for old, new in hunks(bug, fixed):
        yield spliced(fixed, new, bug[old])
        for number in range(new.start, new.stop):
            for match in re.finditer("|".join(map(re.escape, ADDITIONS)), fixed[number]):
                line = fixed[number][: match.start()] + fixed[number][match.end() :]
                yield spliced(fixed, slice(number, number + 1), [line])
    for statement in new_statements(bug, fixed):
        yield spliced(fixed, lines_of(statement), [" " * statement.col_offset + "pass\n"])


def moved(lines, statement, deeper):
    """Put the statement before and after each other one that is indented further, or each that is not."""
    code = textwrap.dedent("".join(lines[lines_of(statement)]))
    blanked = spliced(lines, lines_of(statement), [""] * (statement.end_lineno - statement.lineno + 1))
    for other in statements(lines):
        if (other.col_offset > statement.col_offset) == deeper and (other.col_offset or deeper):
            for at in (other.lineno - 1, other.end_lineno):
                yield spliced(blanked, slice(at, at), [textwrap.indent(code, " " * other.col_offset)])


def another_line(bug, fixed):
    for statement in new_statements(bug, fixed):
        yield from moved(fixed, statement, deeper=False)


def a_deeper_loop(bug, fixed):
    for statement in new_statements(bug, fixed):
        yield from moved(fixed, statement, deeper=True)


def with_suffix(lines, suffix):
    """Append the suffix to each operand in turn, in the loops and functions."""
    for node in ast.walk(ast.parse("".join(lines))):
        operands = [*getattr(node, "args", ())] if isinstance(node, ast.Call) else []
        if isinstance(node, ast.BinOp):
            operands = [node.left, node.right]
        for operand in operands:
            line = lines[operand.end_lineno - 1]
            if isinstance(operand, ast.Name | ast.Attribute | ast.Call) and line.startswith(" "):
                changed = line[: operand.end_col_offset] + suffix + line[operand.end_col_offset :]
                yield spliced(lines, slice(operand.end_lineno - 1, operand.end_lineno), [changed])


def another_tensor(bug, fixed):
    """Detach or copy something else in place of the repair, or detach it besides."""
    for suffix in (".detach()", ".clone()"):
        if "".join(fixed).count(suffix) > "".join(bug).count(suffix):
            yield from with_suffix(bug, suffix)
            if suffix == ".detach()":
                yield from with_suffix(fixed, suffix)


def mutants(bug, fixed, most, chance):
    """Up to `most` of each sort, as the name of the sort and the source."""
    old, new = bug.splitlines(keepends=True), fixed.splitlines(keepends=True)
    seen = {ast.dump(ast.parse(bug)), ast.dump(ast.parse(fixed))}
    for mutate in (one_of_a_pair, another_line, a_deeper_loop, another_tensor):
        found = []
        for source in map("".join, mutate(old, new)):
            with contextlib.suppress(SyntaxError):
                compile(source, "mutant", "exec")
                if (tree := ast.dump(ast.parse(source))) not in seen:
                    seen.add(tree)
                    found.append(source)
        for source in chance.sample(found, min(most, len(found))):
            yield mutate.__name__.replace("_", " "), source


def in_child(function, *arguments):
    """What the function returns in a fork, or None if it fails."""
    with tempfile.TemporaryFile("w+") as channel:
        sys.stdout.flush()
        child = os.fork()
        if child == 0:
            try:
                json.dump(function(*arguments), channel)
                channel.flush()
            except Exception:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(0)
        os.waitpid(child, 0)
        channel.seek(0)
        return json.loads(channel.read() or "null")


def result_of(sources):
    """The numbers that bug.py prints after RESULT, with these files in place of the case's."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(".", scratch, dirs_exist_ok=True, copy_function=shutil.copyfile)
        os.chmod(scratch, 0o700)
        for path, data in sources.items():
            Path(scratch, os.path.relpath(path)).write_bytes(data)
        os.chdir(scratch)
        sys.path.insert(0, scratch)
        sys.argv = ["bug.py"]
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(io.StringIO()):
            try:
                runpy.run_path("bug.py", run_name="__main__")
            except Exception:
                return None
    rows = [row.removeprefix("RESULT") for row in output.getvalue().splitlines() if row.startswith("RESULT")]
    return [float(word) for word in re.findall(r"[^\s,\[\]]+", rows[-1])] if rows else None


def same(first, second):
    if not first or not second or len(first) != len(second):
        return False
    return all(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-5) for a, b in zip(first, second, strict=True))


class Case:
    """The case in the working directory, as `fix` sees it."""

    def __init__(self):
        self.path = os.path.realpath("bug.py")
        self.bug = Path("bug.py").read_text()
        self.launcher = Launcher(Program("bug.py", False, ()), Settings())
        trials = TrialRunner(self.launcher, 30)
        self.version = trials.diagnose()
        self.search = Search(trials)
        self.fixed = {path.name: path.read_text() for path in sorted(Path().glob("fixed*.py"))}
        self.rights = [in_child(result_of, {self.path: source.encode()}) for source in self.fixed.values()]

    def strategies(self):
        findings = self.version.run.findings
        return [one for one in strategies(findings[0]) if not one.tempting] if findings else []

    def judge(self, strategy, source):
        self.launcher.count = 0  # The limit on the runs of one search is not meant for a sweep.
        finding = self.version.run.findings[0]
        return self.search.judge(self.version, finding, strategy, {self.path: source.encode()})

    def verdict(self, strategy, source):
        options = self.judge(strategy, source).options
        if not options:
            return "rejected"
        if options[0].doubt:
            return "only offered"
        result = in_child(result_of, options[0].end.sources)
        return "harmless" if any(same(result, right) for right in self.rights) else "HARM"


def sweep(folder, options):
    os.chdir(folder)
    case = Case()
    tally = Counter()
    edits = []
    for name, fixed in case.fixed.items():
        strategy = next((one for one in case.strategies() if case.judge(one, fixed).options), None)
        if strategy is None:
            tally["right repairs that hold under no strategy"] += 1
            if options.show and case.strategies():
                print(f"{folder.name}: {name}: {case.judge(case.strategies()[0], fixed).rejected[0][1]}")
            continue
        chance = random.Random(f"{options.seed} {folder.name} {name}")
        found = mutants(case.bug, fixed, options.most, chance)
        edits += [(f"{name}, {sort}", strategy, source) for sort, source in found]
    if Path("wrong.py").exists() and case.strategies():
        edits.append(("wrong.py", case.strategies()[0], Path("wrong.py").read_text()))
    for name, strategy, source in edits:
        verdict = case.verdict(strategy, source)
        tally[f"wrong.py {verdict}" if name == "wrong.py" else verdict] += 1
        if verdict == "HARM":
            print(f"{folder.name}: {name}: accepted as a repair of the kind {strategy.fix.kind}")
            rows = difflib.unified_diff(case.bug.splitlines(), source.splitlines(), lineterm="", n=1)
            print("".join(f"    {row}\n" for row in list(rows)[2:]), end="")
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--most", type=int, default=5, help="mutants of each sort for one repair (default: 5)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="say why a right repair is rejected")
    parser.add_argument("folders", nargs="*", type=Path, default=[CASES], metavar="FOLDER")
    options = parser.parse_args()
    sys.dont_write_bytecode = True
    import torch._dynamo  # noqa: F401  The first optimizer would import it in every fork.

    tally = Counter()
    for folder in options.folders:
        for bug in sorted(folder.resolve().rglob("bug.py")):
            found = in_child(sweep, bug.parent, options)
            tally.update({"FAILED": 1} if found is None else found)
    print("; ".join(f"{what}: {count}" for what, count in sorted(tally.items())))
    sys.exit(any("HARM" in what or what == "FAILED" for what in tally))


if __name__ == "__main__":
    main()

"""Time `gradsan fix` against `gradsan run` on small programs, each command in a new process.

python benchmarks/fix_cost.py [--rounds N] [CASE ...]
"""

import argparse
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

CASES = Path(__file__).parent.parent / "tests" / "cases"
DEFAULT = [
    "position-embedding-looked-up-once",
    "gan-losses-computed-before-either-step",
    "lstm-stepped-per-frame-with-retain",
    "feature-updated-against-fixed-references",
    "membrane-potential-in-a-closure",
]


def seconds(command, case):
    """Wall time, and the processor time of the command with its children."""

    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    start, before = time.perf_counter(), used()
    done = subprocess.run(
        [sys.executable, "-m", "gradsan", command, "bug.py"], cwd=CASES / case, env=environment, capture_output=True
    )
    if done.returncode > 1:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - start, used() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("cases", nargs="*", default=DEFAULT, metavar="CASE", help="a folder of tests/cases")
    arguments = parser.parse_args()
    print(
        f"torch {version('torch')}, Python {platform.python_version()}, {os.cpu_count()} cores ({platform.machine()})"
    )
    print(f"medians of {arguments.rounds} interleaved rounds\n")
    print("| program | run, s | fix, s | ratio | ratio of processor time |\n| --- | --- | --- | --- | --- |")
    for case in arguments.cases:
        rounds = [(seconds("run", case), seconds("fix", case)) for _ in range(arguments.rounds)]
        run, fix = (statistics.median(pair[index][0] for pair in rounds) for index in (0, 1))
        wall, processor = (statistics.median(b[index] / a[index] for a, b in rounds) for index in (0, 1))
        print(f"| {case} | {run:.1f} | {fix:.1f} | {wall:.2f} | {processor:.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""Put whole files in the place of bug.py. Say for each what the verdict is, and what the reference alone says."""

import os
import sys
from pathlib import Path

from gradsan._program import Program
from gradsan._repair import compare
from gradsan._repair.bench import Bench
from gradsan._repair.trial.runner import Runner
from gradsan._repair.verdict import Judge, Rejected
from gradsan._settings import Settings

bench = Bench(Runner(Program("bug.py", False, ()), Settings()), 60)
version = bench.diagnose()
judge = Judge(bench, version, version.run.findings[0])
reference = judge.reference()
for name in sys.argv[1:]:
    sources = {os.path.realpath("bug.py"): Path(name).read_bytes()}
    trial = bench.trial(sources, judge.turns, name)
    try:
        judge.proof(sources, trial, "reference")
        verdict = "holds"
    except Rejected:
        verdict = "is rejected"
    difference = compare.gradients_differ(reference, trial, version.run, len(reference.passes))
    print(f"{name} {verdict}, {'differs' if difference else 'matches'}")

"""Put whole files in the place of bug.py. Say for each what the verdict is, and what the reference alone says."""

import os
import sys
from pathlib import Path

from gradsan._program import Program
from gradsan._repair import compare
from gradsan._repair.trial.launcher import Launcher
from gradsan._repair.trial_runner import TrialRunner
from gradsan._repair.verifier import Rejected, Verifier
from gradsan._settings import Settings

trials = TrialRunner(Launcher(Program("bug.py", False, ()), Settings()), 60)
version = trials.diagnose()
verifier = Verifier(trials, version, version.run.findings[0])
reference = verifier.reference()
for name in sys.argv[1:]:
    sources = {os.path.realpath("bug.py"): Path(name).read_bytes()}
    trial = trials.trial(sources, verifier.iterations, name)
    try:
        verifier.verify(sources, trial, "reference")
        verdict = "holds"
    except Rejected:
        verdict = "is rejected"
    difference = compare.gradients_differ(reference, trial, version.run, len(reference.passes))
    print(f"{name} {verdict}, {'differs' if difference else 'matches'}")

"""Put each file in the place of train.py, as a repair of one kind, and print the verdict.

judge_edits.py KIND KEEPS FILE ...
"""

import os
import sys
from pathlib import Path

from gradsan._findings import Fix
from gradsan._program import Program
from gradsan._repair.edits.catalogue import Strategy
from gradsan._repair.search import Search
from gradsan._repair.trial.launcher import Launcher
from gradsan._repair.trial_runner import TrialRunner
from gradsan._settings import Settings

kind, keeps, *names = sys.argv[1:]
trials = TrialRunner(Launcher(Program("train.py", False, ()), Settings()), 60)
version = trials.diagnose()
finding = version.run.findings[0]
print(finding.kind)
strategy = Strategy(Fix(kind, ""), lambda context: iter(()), keeps)
for name in names:
    fault = Search(trials).judge(version, finding, strategy, {os.path.realpath("train.py"): Path(name).read_bytes()})
    if fault.options:
        print(f"doubtful: {fault.options[0].doubt}" if fault.options[0].doubt else "holds")
    else:
        print(fault.rejected[0][1])

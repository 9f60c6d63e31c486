"""`python -m simcuda ARGV` is `python ARGV` with the device as the default, for programs that name no device.

It ends by printing the counters to stderr.
"""

import runpy
import sys
from pathlib import Path

import simcuda
from simcuda import frontend


def run(argv):
    if argv[0] == "-m":
        sys.argv = argv[1:]
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        script = Path(argv[0]).resolve()
        sys.argv = argv
        sys.path[0] = str(script.parent)
        runpy.run_path(str(script), run_name="__main__")


def print_counters():
    print(
        f"simcuda: {simcuda.kernels()} kernels, {simcuda.backward_kernels()} in backward,",
        f"{simcuda.syncs()} waits, {simcuda.peak()} bytes at most",
        file=sys.stderr,
    )


if len(sys.argv) < 2:
    sys.exit("usage: python -m simcuda (SCRIPT | -m MODULE) [ARGUMENT ...]")
frontend.make_default()
try:
    run(sys.argv[1:])
finally:
    print_counters()

"""The time of a training step under `gradsan run`, as a ratio to plain PyTorch.

    python benchmarks/overhead.py [--rounds N] [WORKLOAD ...]

Each way of running is a process of its own, which has done its first 50 iterations before timing starts. The
processes then take turns, a few iterations at a time, so that drift in the machine's speed falls on all alike.

A round is 199 iterations: one whole period of the sampled watch, and long enough to hold its share of garbage
collection. The layout of its memory can make a process a few percent slower than its twin all its life, so new ones
are started every few rounds. --every-step and detect_anomaly cost far more than the noise, and get shorter rounds.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from workloads import WORKLOADS

WARM_UP, PERIOD, SLICE, ROUNDS_PER_PROCESS = 50, 199, 5, 3
CLOSE_ROUND = 20  # iterations
STEPPER = str(Path(__file__).with_name("stepper.py"))
WAYS = {
    "plain": lambda name: [STEPPER, name],
    "gradsan": lambda name: ["-m", "gradsan", "run", STEPPER, name],
    "every step": lambda name: ["-m", "gradsan", "run", "--every-step", STEPPER, name],
    "detect_anomaly": lambda name: [STEPPER, name, "anomaly"],
}


def _start(way, name):
    """A fault in gradsan must end the benchmark, and not leave the program to run on unwatched."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GRADSAN_RAISE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, *WAYS[way](name)], env=environment, text=True, bufsize=1, **pipes)
    print(WARM_UP, file=process.stdin)
    return process


def _rounds(name, ways, rounds, length):
    """The seconds of each round, by way of running, from one set of processes."""
    processes = {way: _start(way, name) for way in ways}
    try:
        for process in processes.values():
            float(process.stdout.readline())
            if hasattr(os, "sched_setaffinity"):  # cores can differ in speed
                os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
        for _ in range(rounds):
            seconds = dict.fromkeys(ways, 0.0)
            for turn, done in enumerate(range(0, length, SLICE)):
                for way in ways[turn % len(ways) :] + ways[: turn % len(ways)]:
                    print(min(SLICE, length - done), file=processes[way].stdin)
                    seconds[way] += float(processes[way].stdout.readline())
            yield seconds
    finally:
        for process in processes.values():
            process.kill()
            process.wait()


def measure(name, ways, rounds, length):
    sets = (min(ROUNDS_PER_PROCESS, rounds - done) for done in range(0, rounds, ROUNDS_PER_PROCESS))
    return [seconds for count in sets for seconds in _rounds(name, ways, count, length)]


def _ratio(rounds, way, base, digits=2):
    low, middle, high = statistics.quantiles([seconds[way] / seconds[base] for seconds in rounds], method="inclusive")
    return f"{middle:.{digits}f} ({low:.2f}-{high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="parts of the names of the workloads to run")
    parser.add_argument("--rounds", type=int, default=6, help="of the sampled watch")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    print(f"torch {torch.__version__}; the median of the rounds, and the range of their middle half\n")
    print("| workload | plain step | gradsan | --every-step | detect_anomaly |")
    print("| --- | --- | --- | --- | --- |")
    for name in WORKLOADS:
        if not arguments.workloads or any(part in name for part in arguments.workloads):
            sampled = measure(name, ["plain", "gradsan"], arguments.rounds, PERIOD)
            close = measure(name, ["plain", "every step", "detect_anomaly"], ROUNDS_PER_PROCESS, CLOSE_ROUND)
            row = [
                name,
                f"{statistics.median(seconds['plain'] for seconds in sampled) / PERIOD * 1000:.2f} ms",
                _ratio(sampled, "gradsan", "plain", digits=3),
                _ratio(close, "every step", "plain"),
                _ratio(close, "detect_anomaly", "plain"),
            ]
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()

"""The time of a training step under gradsan, as a ratio to plain PyTorch.

    python benchmarks/overhead.py [--rounds N] [WORKLOAD ...]

Each way of running is a process of its own, which has done its first 50 iterations before timing
starts. The processes then take turns, a few iterations at a time, so that drift in the machine's speed
falls on all alike. A round is 199 iterations: one whole period of the sampled watch. Times are CPU time.
A process can be a few percent faster than its twin all its life, so new ones are started every few rounds.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import time

os.environ["OMP_NUM_THREADS"] = "1"

WARM_UP, PERIOD, SLICE, ROUNDS_PER_PROCESS = 50, 199, 5, 2
WAYS = ("plain", "gradsan", "every step", "detect_anomaly")


def _context(way):
    import torch

    import gradsan

    if way == "detect_anomaly":
        return torch.autograd.set_detect_anomaly(True)
    return contextlib.nullcontext() if way == "plain" else gradsan.watch(way == "every step", quiet=True)


def _serve(name, way, pipe):
    """Run as many iterations as the pipe asks for, and answer with the time."""
    import torch
    from workloads import WORKLOADS

    torch.manual_seed(0)
    remaining, start = 0, None

    def between_steps():
        nonlocal remaining, start
        if not remaining:
            if start is not None:
                pipe.send(time.process_time() - start)
            remaining, start = pipe.recv(), time.process_time()
        remaining -= 1

    with _context(way):
        train = WORKLOADS[name]()
        if getattr(train, "owns_loop", False):
            train(between_steps)
        while True:
            between_steps()
            train(1)


def measure(name, rounds, ways):
    """Seconds for each round, by way of running."""
    pipes, processes = {}, []
    for way in ways:
        pipes[way], far = multiprocessing.Pipe()
        processes.append(multiprocessing.get_context("fork").Process(target=_serve, args=(name, way, far)))
        processes[-1].start()
        far.close()

    def run(way, count):
        pipes[way].send(count)
        return pipes[way].recv()

    try:
        for way in ways:
            run(way, WARM_UP)
        times = {way: [0.0] * rounds for way in ways}
        for index in range(rounds):
            for turn, done in enumerate(range(0, PERIOD, SLICE)):
                for way in ways[turn % len(ways) :] + ways[: turn % len(ways)]:
                    times[way][index] += run(way, min(SLICE, PERIOD - done))
        return times
    finally:
        for process in processes:
            process.kill()


def _ratio(times, way, base):
    ratios = [mine / theirs for mine, theirs in zip(times[way], times[base], strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def main():
    import torch._dynamo
    from workloads import WORKLOADS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="parts of the names of the workloads to run")
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # cores can differ in speed
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(f"torch {torch.__version__}; median of {arguments.rounds} rounds (lowest-highest)\n")
    print("| workload | plain step | gradsan | --every-step | detect_anomaly | --every-step / detect_anomaly |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in WORKLOADS:
        if not arguments.workloads or any(part in name for part in arguments.workloads):
            times = {way: [] for way in WAYS}
            for done in range(0, arguments.rounds, ROUNDS_PER_PROCESS):
                for way, seconds in measure(name, min(ROUNDS_PER_PROCESS, arguments.rounds - done), WAYS).items():
                    times[way] += seconds
            step = f"{statistics.median(times['plain']) / PERIOD * 1000:.2f} ms"
            ratios = [_ratio(times, way, "plain") for way in WAYS[1:]] + [_ratio(times, *WAYS[2:])]
            print("|", " | ".join([name, step, *ratios]), "|", flush=True)


if __name__ == "__main__":
    main()

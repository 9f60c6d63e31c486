"""What gradsan costs besides time per step: start-up, memory over a long run, and the time of a diagnosis.

    python benchmarks/footprint.py [start-up] [memory] [diagnosis]

Each measurement runs in a process of its own.
"""

import contextlib
import gc
import multiprocessing
import os
import statistics
import subprocess
import sys
import time

os.environ["OMP_NUM_THREADS"] = "1"

ITERATIONS = 200_000


def apart(function, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def start_up():
    def cpu_time(statement):
        program = f"import sys, time; t = time.process_time(); {statement}; print(time.process_time() - t)"
        return float(subprocess.check_output([sys.executable, "-c", program]))

    statements = ["import gradsan; assert 'torch' not in sys.modules", "import json", "import torch"]
    rounds = [[cpu_time(statement) for statement in statements] for _ in range(3)]
    ours, json, torch = (statistics.median(times) * 1000 for times in zip(*rounds, strict=True))
    print(f"import gradsan: {ours:.1f} ms, {ours / json:.2f} of import json, {ours / torch:.4f} of import torch")


def _watching(watched):
    import gradsan

    return gradsan.watch(quiet=True) if watched else contextlib.nullcontext()


def _long_run(watched):
    """Python's allocated blocks, and resident megabytes, after each tenth of the run."""
    from workloads import one_layer

    samples = []
    with _watching(watched):
        train = one_layer()
        for _ in range(10):
            train(ITERATIONS // 10)
            gc.collect()
            with open("/proc/self/statm") as status:
                samples.append(
                    (sys.getallocatedblocks(), int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6)
                )
    return samples


def _tensor_peak(watched):
    """The most bytes that torch's allocator holds at once, over the watched first iterations and beyond."""
    import torch
    from workloads import transformer

    with _watching(watched), torch.profiler.profile(profile_memory=True) as profile:
        transformer()(45)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def memory():
    plain, watched = (apart(_long_run, watched) for watched in (False, True))
    for tenth in (0, 4, 9):
        blocks, resident = (mine - theirs for mine, theirs in zip(watched[tenth], plain[tenth], strict=True))
        print(
            f"after {(tenth + 1) * ITERATIONS // 10:,} iterations: "
            f"{blocks:,} Python blocks and {resident:.1f} MB over plain"
        )
    plain, watched = (apart(_tensor_peak, watched) for watched in (False, True))
    print(f"peak tensor memory: {watched:,} bytes, {watched / plain:.4f} of plain")


def _failure(nodes, watched, last):
    """Seconds for the backward of iteration `last`, which fails on a carried state."""
    import torch

    class Sample:
        def __init__(self):
            self.features = []

    data = [Sample() for _ in range(nodes * 5)]  # with their lists, ten objects for each node
    weight, state = torch.ones((), requires_grad=True), torch.zeros(())
    with _watching(watched) as watcher:
        for step in range(1, last + 1):
            state = state.detach() if step < last else state
            for _ in range(nodes // 4 if step >= last - 1 else 1 + step % 2):
                state = (state * weight).sin()
            start = time.process_time()
            try:
                state.backward()
            except RuntimeError:
                seconds = time.process_time() - start
    assert data
    assert not watched or (watcher.findings[0].kind, watcher.findings[0].name) == ("carried-state", "state")
    return seconds


def diagnosis():
    for last, when in ((2, "a watched"), (102, "an unwatched")):
        times = {}
        for nodes in (10_000, 100_000):
            plain, watched = (apart(_failure, nodes, watched, last) for watched in (False, True))
            times[nodes] = watched - plain
            size = f"{nodes:,} nodes and {nodes * 10:,} objects"
            print(f"diagnosis in {when} iteration, {size}: {times[nodes]:.2f} s, {times[nodes] / plain:.1f} backwards")
        print(f"ten times the size takes {times[100_000] / times[10_000]:.1f} times as long")


if __name__ == "__main__":
    for name, part in {"start-up": start_up, "diagnosis": diagnosis, "memory": memory}.items():
        if name in (sys.argv[1:] or [name]):
            part()

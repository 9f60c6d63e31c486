"""keep, linearize and tbptt beside their baselines, as ratios from one run.

    python benchmarks/primitives.py [--rounds 7] [keep] [linearize] [tbptt]

Times are CPU time on one thread. Each round times every method in turn, and a ratio is the median of the
rounds' ratios, with their range. Memory is the peak of live tensor bytes, set-up included.
"""

import argparse
import itertools
import os
import platform
import random
import statistics
import sys
import time

import torch
from force_workload import N_FEATURES, collate, descriptor, force_loss, make_model, make_structures
from rich.console import Console
from rich.table import Table
from torch import nn

import gradsan

# Without these, glibc returns large blocks to the system, and page faults slow the baselines most.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33), "KINETO_LOG_LEVEL": "6"}
console = Console(width=120)


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def interleaved(methods, rounds):
    """Seconds per call of each method, in each round."""
    repeats = {}
    for name, work in methods.items():
        work()
        repeats[name] = max(1, round(0.15 / seconds(work)))
    times = {name: [] for name in methods}
    for _ in range(rounds):
        for name, work in methods.items():
            times[name].append(sum(seconds(work) for _ in range(repeats[name])) / repeats[name])
    return times


def ratio(tops, bottoms, digits=2):
    ratios = [top / bottom for top, bottom in zip(tops, bottoms, strict=True)]
    return f"{statistics.median(ratios):.{digits}f} ({min(ratios):.{digits}f}-{max(ratios):.{digits}f})"


def peak_bytes(work):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def show(title, header, rows):
    table = Table(*header, title=title, title_justify="left", box=None)
    for row in rows:
        table.add_row(*row)
    console.print(table, "")


# Each method takes the structures and returns a function from their indices to (features, positions, targets).


def joined_targets(structures):
    """What the loss needs of a batch, without the neighbour lists."""
    return structures[0]._replace(
        owner=torch.repeat_interleave(torch.tensor([len(s.pos) for s in structures])),
        energy=torch.cat([s.energy for s in structures]),
        forces=torch.cat([s.forces for s in structures]),
    )


def recompute(structures):
    def batch(indices):
        joined = collate([structures[index] for index in indices])
        return lambda: (descriptor(joined.pos, joined), joined.pos, joined)

    return batch


def by_sample(prepare):
    """Features prepared for each structure, and joined with torch.cat."""

    def method(structures):
        features = [prepare(s) for s in structures]

        def batch(indices):
            chosen = [structures[index] for index in indices]
            targets = joined_targets(chosen)
            return lambda: (torch.cat([features[index] for index in indices]), [s.pos for s in chosen], targets)

        return batch

    return method


def linearized(s):
    return gradsan.linearize(lambda pos: descriptor(pos, s), s.pos, progress=False)


def dataset(structures):
    data = gradsan.LinearizedDataset(structures, lambda s: (linearized(s), s.pos), progress=False)

    def batch(indices):
        ready = *data.collate([data[index] for index in indices]), joined_targets([structures[i] for i in indices])
        return lambda: ready

    return batch


def dense(structures):
    """Stored dense derivatives, written by hand as SIMPLE-NN does: a matrix product for each structure."""

    def derivatives(s):
        features = descriptor(s.pos, s)
        seed = torch.zeros_like(features, requires_grad=True)
        (slope,) = torch.autograd.grad(features, s.pos, seed, create_graph=True)
        matrix = features.new_empty(s.pos.numel(), features.numel())
        for index, unit in enumerate(torch.eye(s.pos.numel())):
            matrix[index] = torch.autograd.grad(slope, seed, unit.view_as(slope), retain_graph=True)[0].view(-1)
        return features.detach(), matrix

    stored = [derivatives(s) for s in structures]

    def batch(indices):
        features = torch.cat([stored[index][0] for index in indices]).requires_grad_()
        ready = features, [stored[index][1] for index in indices], joined_targets([structures[i] for i in indices])
        return lambda: ready

    return batch


def dense_loss(model, features, matrices, batch):
    energy = features.new_zeros(len(batch.energy)).index_add(0, batch.owner, model(features)[:, 0])
    (slopes,) = torch.autograd.grad(energy.sum(), features, create_graph=True)
    parts = slopes.view(-1).split([matrix.shape[1] for matrix in matrices])
    forces = -torch.cat([matrix @ part for matrix, part in zip(matrices, parts, strict=True)]).view(-1, 3)
    return (energy / batch.owner.bincount() - batch.energy).square().mean() + (forces - batch.forces).square().mean()


def network_alone(structures):
    """The limit: the same passes through the network, with nothing behind the features."""
    stored = [descriptor(s.pos, s).detach() for s in structures]

    def batch(indices):
        features = torch.cat([stored[index] for index in indices]).requires_grad_()
        targets = joined_targets([structures[index] for index in indices])
        ready = features, features, targets._replace(forces=torch.zeros(len(features), N_FEATURES))
        return lambda: ready

    return batch


def training(batch, count, size, loss=force_loss, targeted=False, retain=False):
    """A function that trains for one epoch. A full batch is joined once; small ones are shuffled and joined anew."""
    model, order, shuffler = make_model(), list(range(count)), random.Random(0)
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, lr=1e-3)
    whole = batch(order) if size == count else None

    def epoch():
        shuffler.shuffle(order)
        for start in range(0, count, size):
            optimizer.zero_grad()
            value = loss(model, *(whole or batch(order[start : start + size]))())
            value.backward(retain_graph=retain, inputs=parameters if targeted else None)
            optimizer.step()
        return value.item()

    return epoch


def epochs_and_peak(method, structures, options):
    def work():
        epoch = training(method(structures), len(structures), len(structures), **options)
        epoch()
        epoch()

    return peak_bytes(work)


def bench_linearize(rounds):
    structures = make_structures()
    count, baseline = len(structures), "recompute, inputs="
    methods = {
        baseline: (recompute, {"targeted": True}),
        "recompute, plain backward": (recompute, {}),
        "stored dense derivatives": (dense, {"loss": dense_loss}),
        "linearize, torch.cat": (by_sample(linearized), {}),
        "linearize, collate": (dataset, {}),
        "the network alone": (network_alone, {"targeted": True}),
    }
    batches, set_up = {}, {}
    for name, (method, _) in methods.items():
        start = time.process_time()
        batches[name] = method(structures)
        set_up[name] = time.process_time() - start
    losses = [training(batches[name], count, 4, **methods[name][1])() for name in list(methods)[:-1]]
    torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-4, atol=0)

    work = {
        (name, size): training(batches[name], count, size, **methods[name][1])
        for size in (count, 4)
        for name in methods
    }
    times = interleaved(work, rounds)
    peaks = {name: epochs_and_peak(method, structures, options) for name, (method, options) in methods.items()}
    show(
        "linearize: epochs per second against recomputation",
        ["method", "ms, full batch", "full batch", "shuffled batches of 4", "peak MB", "memory"],
        [
            [
                name,
                f"{1000 * statistics.median(times[name, count]):.1f}",
                *(ratio(times[baseline, size], times[name, size], 1) for size in (count, 4)),
                f"{peaks[name] / 1e6:.1f}",
                f"{peaks[name] / peaks[baseline]:.3f}",
            ]
            for name in methods
        ],
    )
    cost = set_up["linearize, collate"]
    for size, label in ((count, "full batch"), (4, "shuffled batches of 4")):
        saved = [old - new for old, new in zip(times[baseline, size], times["linearize, collate", size], strict=True)]
        console.print(
            f"set-up takes {cost:.1f} s, paid back after {cost / statistics.median(saved):.0f} epochs, {label}"
        )
    console.print()


def bench_keep(rounds):
    def whole(wrap):
        def method(structures):
            joined = collate(structures)
            ready = wrap(descriptor(joined.pos, joined)), joined.pos, joined
            return lambda indices: lambda: ready

        return method

    structures = make_structures()
    count, baseline = len(structures), "retain_graph=True, inputs="
    methods = {
        baseline: (lambda features: features, {"retain": True, "targeted": True}),
        "keep, inputs=": (gradsan.keep, {"targeted": True}),
        "retain_graph=True, plain backward": (lambda features: features, {"retain": True}),
        "keep, plain backward": (gradsan.keep, {}),
    }
    work = {}
    for name, (wrap, options) in methods.items():
        work[name, count] = training(whole(wrap)(structures), count, count, **options)
        each = by_sample(lambda s, wrap=wrap: wrap(descriptor(s.pos, s)))
        work[name, 4] = training(each(structures), count, 4, **options)
        work[name, 1] = training(each(make_structures(1, atoms=(8, 8))), 1, 1, **options)
    times = interleaved(work, rounds)
    peaks = {name: epochs_and_peak(whole(wrap), structures, options) for name, (wrap, options) in methods.items()}
    show(
        "keep: cost against retain_graph=True with inputs=",
        ["method", "full batch", "shuffled batches of 4", "8 atoms in all", "peak MB", "memory"],
        [
            [
                name,
                *(ratio(times[name, size], times[baseline, size]) for size in (count, 4, 1)),
                f"{peaks[name] / 1e6:.1f}",
                f"{peaks[name] / peaks[baseline]:.3f}",
            ]
            for name in methods
        ],
    )
    extra = statistics.median(times["keep, inputs=", 1]) - statistics.median(times[baseline, 1])
    console.print(f"on 8 atoms keep adds {1000 * extra:.2f} ms to each step\n")


def truncation(kind, k1, k2, wrapped):
    """A function that trains on one chunk: by plain truncation if k2 is None."""
    torch.manual_seed(0)
    layer, head = kind(32, 128), nn.Linear(128, 32)
    optimizer = torch.optim.Adam([*layer.parameters(), *head.parameters()])
    (chunk, target), state = torch.randn(2, k1, 32, 32), None

    def plain(chunk):
        nonlocal state
        output, state = layer(chunk, state)
        state = state.detach() if kind is nn.GRU else (state[0].detach(), state[1].detach())
        return output

    run = plain if k2 is None else gradsan.tbptt((lambda *arguments: layer(*arguments)) if wrapped else layer, k2)

    def step():
        optimizer.zero_grad()
        nn.functional.mse_loss(head(run(chunk)), target).backward()
        optimizer.step()

    for _ in range((k2 or k1) // k1 + 1):  # until the window is full
        step()
    return step


def bench_tbptt(rounds):
    k1, windows = 20, (20, 30, 40, 80)
    steps = {"LSTM": (nn.LSTM, False), "GRU": (nn.GRU, False), "a function that calls a GRU": (nn.GRU, True)}
    work = {
        (name, k2): truncation(kind, k1, k2, wrapped)
        for name, (kind, wrapped) in steps.items()
        for k2 in (None, *windows)
    }
    times = interleaved(work, rounds)
    show(
        f"tbptt: cost against k2/k1 times plain truncation, k1={k1}",
        ["step", *(f"k2={k2}" for k2 in windows)],
        [
            [name, *(ratio(times[name, k2], [t * k2 / k1 for t in times[name, None]]) for k2 in windows)]
            for name in steps
        ],
    )


def main():
    benches = {"keep": bench_keep, "linearize": bench_linearize, "tbptt": bench_tbptt}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("primitives", nargs="*", help="default: all")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not set(arguments.primitives) <= set(benches):
        parser.error(f"choose at least one round, and primitives from {', '.join(benches)}")
    if not ALLOCATOR.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, {**ALLOCATOR, **os.environ})
    torch.set_num_threads(1)
    console.print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}, float32\n")
    for name in arguments.primitives or benches:
        benches[name](arguments.rounds)


if __name__ == "__main__":
    main()

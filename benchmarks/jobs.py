"""Whole jobs under `gradsan run`, from the first tensor to the last step, as ratios to plain Python.

    python benchmarks/jobs.py [--rounds N] [JOB ...]

Each run is a new process, which times its job in CPU time once torch is imported. The two ways take turns, and the
least time of each counts.
"""

import argparse
import os
import subprocess
import sys
import time

import torch
import torch._dynamo  # the first optimizer would import it
from torch import nn


def train(model, loss, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def small(steps=200):
    """200 steps of a small model"""
    model, x = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), torch.randn(32, 64)
    train(model, lambda: model(x).square().mean(), steps)


def long():
    """6,000 steps of a small model"""
    small(6000)


def transformer():
    """200 steps of a small transformer"""
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
    x = torch.randn(8, 32, 64)
    train(model, lambda: model(x).square().mean(), 200)


def many_parameters():
    """20 steps of 1,000 tiny parameter tensors"""
    model, x = nn.ModuleList(nn.Linear(16, 16) for _ in range(500)), torch.randn(8, 16)
    train(model, lambda: sum(layer(x).square().mean() for layer in model), 20)


def large_data_set():
    """making a data set of 200,000 tensors, then 200 steps"""
    data = [(torch.zeros(2), index) for index in range(200_000)]
    small()
    return data


def unrolled():
    """1,000 inner steps with `create_graph=True`"""
    stiffness = torch.ones(3, requires_grad=True)
    position, momentum = torch.ones(3, requires_grad=True), torch.zeros(3)
    for _ in range(1000):
        energy = (stiffness * position * position).sum()
        momentum = momentum - 0.01 * torch.autograd.grad(energy, position, create_graph=True)[0]
        position = position + 0.01 * momentum
    position.square().sum().backward()


JOBS = {job.__name__: job for job in (long, transformer, small, many_parameters, large_data_set, unrolled)}


def time_here(name):
    torch.manual_seed(0)
    start = time.process_time()
    JOBS[name]()
    print(time.process_time() - start)


def seconds(name, *watcher):
    """A fault in gradsan must end the benchmark, and not leave the program to run on unwatched."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GRADSAN_RAISE": "1"}
    command = [sys.executable, *watcher, __file__, "--here", name]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"among {', '.join(JOBS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--here", choices=JOBS, help="time one job in this process")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"no job is called {min(unknown)}; choose among {', '.join(JOBS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.here:
        time_here(arguments.here)
        return
    print("| job | plain | gradsan |\n| --- | --- | --- |")
    for name in arguments.jobs or JOBS:
        rounds = [(seconds(name), seconds(name, "-m", "gradsan", "run")) for _ in range(arguments.rounds)]
        plain, watched = map(min, zip(*rounds, strict=True))
        print(f"| {JOBS[name].__doc__} | {plain:.2f} s | {watched / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()

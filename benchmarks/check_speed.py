"""The cost of `gradsan check`, as a multiple of the cost of `ast.parse` on the same files.

    python benchmarks/check_speed.py [FOLDER ...]

The folders are checked together. The default is those of torch_geometric, gpytorch, lightning and accelerate that
are installed. The test cases and some generated programs follow, in which nearly every line trains.

Rounds of the two alternate, both without the cyclic garbage collector's own schedule, and are
timed in CPU seconds, so that other load on the machine matters little.
"""

import argparse
import ast
import contextlib
import gc
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

from gradsan._static import checker, discovery

LIBRARIES = ["torch_geometric", "gpytorch", "lightning", "accelerate"]
CASES = Path(__file__).parent.parent / "tests" / "cases"
PROGRAM = """
class Model{n}(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.cell, self.head = nn.GRUCell(width, width), nn.Linear(width, 1)

    def forward(self, x, state):
        state = self.cell(self.body(x), state)
        return self.head(state), state


def train{n}(loader, args):
    model = Model{n}(args.width)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    for epoch in range(args.epochs):
        state, total = None, 0.0
        for step, (x, y) in enumerate(loader):
            out, state = model(x, state)
            loss = nn.functional.mse_loss(out, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            state = state.detach()
            total += loss.item()
            if step % args.log_every == 0:
                print(f"epoch {{epoch}}, step {{step}}: {{total / (step + 1):.3f}}")
"""
HEAD = "import torch\nfrom torch import nn\n"


def many_functions(size):
    return HEAD + "".join(PROGRAM.format(n=n) for n in range(size // PROGRAM.count("\n")))


def one_long_loop(size):
    body = "    h = torch.tanh(layer(h)) + x\n    if args.drop:\n        h = h * 0.5\n" * (size // 3)
    start = "layer = nn.Linear(4, 4)\nopt = torch.optim.SGD(layer.parameters())\nfor x in loader:\n    h = x\n"
    return HEAD + start + body + "    opt.zero_grad()\n    h.sum().backward()\n    opt.step()\n"


def parse_all(texts):
    gc.disable()
    with warnings.catch_warnings(action="ignore"):
        for text in texts:
            with contextlib.suppress(SyntaxError, ValueError):
                ast.parse(text)
    gc.enable()


def seconds(action, clock=time.process_time):
    gc.collect()
    start = clock()
    action()
    return clock() - start


def compare(name, paths, rounds):
    texts = [Path(path).read_bytes() for path in paths]
    lines = sum(text.count(b"\n") for text in texts)
    pairs = [
        (seconds(lambda: parse_all(texts)), seconds(lambda: checker.check_files(paths, workers=1)))
        for _ in range(rounds)
    ]
    ratio = statistics.median(check / parse for parse, check in pairs)
    check = statistics.median(check for _, check in pairs)
    print(f"{lines:>10,} lines{ratio:>7.1f} x ast.parse{lines / check:>10,.0f} lines per CPU second    {name}")
    return check


def python_files(folders):
    return [path for path in discovery.find(folders, []) if path.endswith(".py")]


def installed_libraries():
    specs = filter(None, map(importlib.util.find_spec, LIBRARIES))
    return [folder for spec in specs for folder in spec.submodule_search_locations]


def compare_cores(paths):
    one = seconds(lambda: checker.check_files(paths, workers=1), time.perf_counter)
    every = seconds(lambda: checker.check_files(paths), time.perf_counter)
    print(f"  {os.cpu_count()} cores: {one / every:.1f} times as fast as one")


def compare_sizes(write, path, rounds):
    costs = []
    for size in (1000, 10_000):
        path.write_text(write(size))
        costs.append(compare(write.__name__.replace("_", " "), [str(path)], rounds))
    print(f"  ten times the size: {costs[1] / costs[0]:.1f} times the cost")


def time_command(path, rounds):
    path.write_text(many_functions(500))
    command = [sys.executable, "-m", "gradsan", "check", path]
    cached = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(path.parent)}  # as when installed
    walls = [
        seconds(lambda: subprocess.run(command, check=True, capture_output=True, env=cached), time.perf_counter)
        for _ in range(rounds)
    ]
    print(f"one file of 500 lines, with Python's start: {statistics.median(walls):.2f} s by the wall clock")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", action="store_true", help="also compare one core with all, by the wall clock")
    arguments = parser.parse_args()
    folders = arguments.folders or installed_libraries()
    paths = python_files(folders)
    if arguments.rounds < 1 or not paths:
        parser.error("choose at least one round, and a folder with Python files")
    compare(", ".join(Path(folder).resolve().name for folder in folders), paths, arguments.rounds)
    if arguments.cores:
        compare_cores(paths)
    compare("tests/cases", python_files([str(CASES)]), arguments.rounds)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "train.py")
        for write in (many_functions, one_long_loop):
            compare_sizes(write, path, 3 * arguments.rounds)
        time_command(path, 3 * arguments.rounds)


if __name__ == "__main__":
    main()

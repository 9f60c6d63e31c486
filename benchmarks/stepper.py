"""The training program that overhead.py times: `stepper.py WORKLOAD [anomaly]`.

It runs as many iterations as each line of its input asks for, and answers with the CPU time that they took.
"""

import sys
import time

import torch
from workloads import WORKLOADS


def main(name, anomaly=False):
    torch.manual_seed(0)
    torch.autograd.set_detect_anomaly(bool(anomaly))
    remaining, start = 0, None

    def between_steps():
        nonlocal remaining, start
        if not remaining:
            if start is not None:
                print(time.process_time() - start, flush=True)
            remaining, start = int(input()), time.process_time()
        remaining -= 1

    train = WORKLOADS[name]()
    if getattr(train, "owns_loop", False):
        train(between_steps)
    while True:
        between_steps()
        train(1)


if __name__ == "__main__":
    main(*sys.argv[1:])

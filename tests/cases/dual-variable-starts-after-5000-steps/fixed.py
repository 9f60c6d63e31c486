from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


@dataclass
class Constraint:
    budget: float
    warmup: int
    rate: float = 0.05
    multiplier: float = 0.1

    def weigh(self, violation):
        return self.multiplier * violation

    def ascend(self, step, violation):
        if step >= self.warmup:
            self.multiplier = (self.multiplier + self.rate * violation.detach()).clamp(min=0.01)


class Allocator:
    def __init__(self, constraint):
        self.constraint = constraint
        self.wanted = torch.randn(4)
        self.allocation = torch.zeros(4, requires_grad=True)

    def iterate(self, step):
        violation = self.allocation.dot(self.allocation) - self.constraint.budget
        loss = F.mse_loss(self.allocation, self.wanted) + self.constraint.weigh(violation)
        loss.backward()
        with torch.no_grad():
            self.allocation.sub_(self.allocation.grad, alpha=0.0005)
        self.allocation.grad = None
        self.constraint.ascend(step, violation)


def main():
    torch.manual_seed(0)
    allocator = Allocator(Constraint(budget=0.5, warmup=5000))
    for step in range(5020):
        allocator.iterate(step)
    report(allocator.allocation)


if __name__ == "__main__":
    main()

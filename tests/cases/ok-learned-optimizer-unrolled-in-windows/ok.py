from dataclasses import dataclass

import torch
from torch import nn


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


@dataclass
class Unroll:
    theta: torch.Tensor
    hidden: torch.Tensor

    def cut(self):
        return Unroll(self.theta.detach().requires_grad_(), self.hidden.detach())


class LearnedOptimizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRUCell(1, 6), nn.Linear(6, 1)

    def forward(self, state, grad):
        state.hidden = self.cell(grad[:, None], state.hidden)
        state.theta = state.theta + 0.2 * self.out(state.hidden)[:, 0]


def objective(theta, matrix, target):
    return (matrix @ theta - target).square().mean()


def main():
    torch.manual_seed(0)
    learned = LearnedOptimizer()
    meta = torch.optim.Adam(learned.parameters(), lr=0.02)
    for _ in range(4):
        problem = torch.randn(5, 5), torch.randn(5)
        state, total = Unroll(torch.randn(5, requires_grad=True), torch.zeros(5, 6)), 0.0
        for step in range(1, 16):
            (grad,) = torch.autograd.grad(objective(state.theta, *problem), state.theta)
            learned(state, grad)
            total = total + objective(state.theta, *problem)
            if step % 5 == 0:
                descend(meta, total)
                state, total = state.cut(), 0.0
    report(learned)


if __name__ == "__main__":
    main()

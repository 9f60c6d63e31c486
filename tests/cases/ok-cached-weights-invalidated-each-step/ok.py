from functools import cached_property

import torch
import torch.nn.functional as F
from torch import nn


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class OrthogonalCell(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.raw = nn.Parameter(0.1 * torch.randn(width, width))
        self.inject, self.read = nn.Linear(1, width), nn.Linear(width, 1)

    @cached_property
    def rotation(self):
        return torch.matrix_exp(self.raw - self.raw.T)

    def invalidate(self, *_):
        self.__dict__.pop("rotation", None)

    def forward(self, series):
        h = torch.zeros(series.shape[1], len(self.raw))
        for x in series:
            h = torch.tanh(h @ self.rotation + self.inject(x))
        return self.read(h)


def main():
    torch.manual_seed(0)
    cell = OrthogonalCell(6)
    optimizer = torch.optim.RMSprop(cell.parameters(), lr=0.005)
    optimizer.register_step_post_hook(cell.invalidate)
    for series in torch.randn(20, 7, 8, 1):
        short, long = cell(series[:3]), cell(series)
        descend(optimizer, F.mse_loss(short, series[0]) + F.mse_loss(long, series[0]))
    report(cell)


if __name__ == "__main__":
    main()

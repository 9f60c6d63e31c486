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


class Implicit(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, cell, x):
        ctx.cell = cell
        ctx.save_for_backward(z.detach(), x)
        return z.clone()

    @staticmethod
    def backward(ctx, grad):
        z, x = ctx.saved_tensors
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            image = ctx.cell(z, x)
        solution = grad
        for left in reversed(range(6)):
            solution = grad + torch.autograd.grad(image, z, solution, retain_graph=left > 0)[0]
        return solution, None, None


class Equilibrium(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.inject, self.out = nn.Linear(8, 8, bias=False), nn.Linear(4, 8), nn.Linear(8, 2)

    def cell(self, z, x):
        return torch.tanh(0.5 * self.recurrent(z) + self.inject(x))

    def forward(self, x):
        z = torch.zeros(len(x), 8)
        with torch.no_grad():
            for _ in range(10):
                z = self.cell(z, x)
        return self.out(Implicit.apply(self.cell(z, x), self.cell, x))


def main():
    torch.manual_seed(0)
    model = Equilibrium()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for x in torch.randn(12, 16, 4):
        descend(optimizer, F.cross_entropy(model(x), (x[:, 0] * x[:, 1] > 0).long()))
    report(model)


if __name__ == "__main__":
    main()

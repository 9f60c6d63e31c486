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


class PackNet(nn.Module):
    def __init__(self, tasks):
        super().__init__()
        self.trunk = nn.Linear(6, 12, bias=False)
        self.heads = nn.ModuleList(nn.Linear(12, 2) for _ in range(tasks))
        self.register_buffer("free", torch.ones(12, 6))
        self.trunk.weight.register_hook(self.protect)

    def protect(self, grad):
        return grad * self.free

    @torch.no_grad()
    def claim(self, fraction):
        strength = self.trunk.weight.abs()
        self.free[strength > strength[self.free.bool()].quantile(1 - fraction)] = 0

    def forward(self, x, task):
        return self.heads[task](self.trunk(x).tanh())


def main():
    torch.manual_seed(0)
    model = PackNet(tasks=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for task in range(3):
        for x in torch.randn(40, 16, 6):
            descend(optimizer, F.cross_entropy(model(x, task), (x[:, task] > 0).long()))
        model.claim(0.4)
    report(model)


if __name__ == "__main__":
    main()

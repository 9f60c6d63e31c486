import torch
import torch.nn.functional as F
from torch import nn


def mlp(*sizes):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class Router(nn.Module):
    def __init__(self, width, experts):
        super().__init__()
        self.gate = nn.Linear(width, experts)
        self.register_buffer("usage", torch.zeros(experts))

    def forward(self, x):
        weights = self.gate(x).softmax(1)
        self.usage.mul_(0.99).add_(weights.detach().mean(0), alpha=0.01)
        return weights


class SoftMixture(nn.Module):
    def __init__(self, width, experts):
        super().__init__()
        self.router = Router(width, experts)
        self.experts = nn.ModuleList(mlp(width, 8, 1) for _ in range(experts))

    def forward(self, x):
        return (torch.cat([expert(x) for expert in self.experts], 1) * self.router(x)).sum(1)


def main():
    torch.manual_seed(0)
    model = SoftMixture(4, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for x in torch.randn(60, 16, 4):
        descend(optimizer, F.mse_loss(model(x), x[:, 0].abs()))
    report(model, model.router.usage)


if __name__ == "__main__":
    main()

import torch
import torch.nn.functional as F
from torch import nn

from surgery_fixed import PCGrad


def mlp(*sizes):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class MultiTask(nn.Module):
    def __init__(self, tasks):
        super().__init__()
        self.trunk = mlp(6, 16, 8)
        self.heads = nn.ModuleList(nn.Linear(8, 1) for _ in range(tasks))

    def losses(self, x, targets):
        features = self.trunk(x)
        return [F.mse_loss(head(features)[:, 0], y) for head, y in zip(self.heads, targets)]


def main():
    torch.manual_seed(0)
    model = MultiTask(tasks=3)
    optimizer = PCGrad(model.parameters(), lr=0.05)
    for step, x in enumerate(torch.randn(10, 16, 6)):
        optimizer.step(model.losses(x, [x[:, 0], -x[:, 0] + x[:, 1], x[:, 2].abs()]))
    report(model)


if __name__ == "__main__":
    main()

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


class Monitored(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(6, 32, 32), nn.Linear(32, 2)
        self.relevance = []

    def forward(self, x):
        hidden = self.body(x)
        energy = hidden.square().mean()

        def record(grad):
            self.relevance.append((grad.norm() / energy.sqrt()).item())
        hidden.register_hook(record)
        return self.head(hidden)


def fit(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches:
        descend(optimizer, F.cross_entropy(model(x), (x[:, 0] > 0).long()))


def main():
    torch.manual_seed(0)
    model = Monitored()
    fit(model, torch.randn(60, 32, 6))
    report(model, torch.tensor(model.relevance))


if __name__ == "__main__":
    main()

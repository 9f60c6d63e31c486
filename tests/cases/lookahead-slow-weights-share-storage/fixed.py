import torch
import torch.nn.functional as F
from torch import nn

from lookahead_fixed import Lookahead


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


def batches(count):
    for x in torch.randn(count, 16, 5):
        yield x, (x[:, :1] * x[:, 1:2]).tanh()


def main():
    torch.manual_seed(0)
    model = mlp(5, 16, 1)
    optimizer = Lookahead(torch.optim.Adam(model.parameters(), lr=0.02), period=5, pull=0.5)
    for x, y in batches(30):
        descend(optimizer, F.mse_loss(model(x), y))
    report(model)


if __name__ == "__main__":
    main()

import copy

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


class MoCo(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.query = mlp(8, 16, 4)
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(length, 4), dim=1))
        self.cursor = 0

    @torch.no_grad()
    def keys(self, x):
        for slow, fast in zip(self.key.parameters(), self.query.parameters()):
            slow.lerp_(fast, 0.05)
        return F.normalize(self.key(x), dim=1)

    def forward(self, first, second):
        q, k = F.normalize(self.query(first), dim=1), self.keys(second)
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue.clone().T], dim=1)
        logits /= 0.2
        self.queue[self.cursor : self.cursor + len(k)] = k
        self.cursor = (self.cursor + len(k)) % len(self.queue)
        return F.cross_entropy(logits, torch.zeros(len(q), dtype=torch.long))


def main():
    torch.manual_seed(0)
    model = MoCo(length=32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for x in torch.randn(20, 8, 8):
        descend(optimizer, model(x + 0.1 * torch.randn_like(x), x + 0.1 * torch.randn_like(x)))
    report(model)


if __name__ == "__main__":
    main()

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


class ElasticConsolidation:
    def __init__(self, model, strength):
        self.model, self.strength = model, strength
        self.anchors, self.fisher = {}, {}

    def consolidate(self, x, y):
        names, params = zip(*self.model.named_parameters())
        grads = torch.autograd.grad(F.cross_entropy(self.model(x), y), params)
        for name, param, grad in zip(names, params, grads):
            self.fisher[name] = grad.square() + 0.01
            self.anchors[name] = param.clone()

    def penalty(self):
        total = 0.0
        for name, param in self.model.named_parameters():
            if name in self.anchors:
                total = total + (self.fisher[name] * (param - self.anchors[name]).square()).sum()
        return self.strength * total


def make_task(index):
    x = torch.randn(64, 6)
    return x, (x[:, index] > 0).long()


def main():
    torch.manual_seed(0)
    model = mlp(6, 12, 2)
    ewc = ElasticConsolidation(model, strength=20.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for task in range(3):
        x, y = make_task(task)
        for step in range(10):
            descend(optimizer, F.cross_entropy(model(x), y) + ewc.penalty())
        ewc.consolidate(x, y)
    report(model)


if __name__ == "__main__":
    main()

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call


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


class Reweighter:
    def __init__(self, net, inner_rate):
        self.net, self.inner_rate = net, inner_rate
        self.optimizer = torch.optim.SGD(net.parameters(), lr=0.3)

    def virtual_step(self, loss):
        params = dict(self.net.named_parameters())
        grads = torch.autograd.grad(loss, list(params.values()))
        return {name: p - self.inner_rate * g for (name, p), g in zip(params.items(), grads)}

    def example_weights(self, x, y, clean_x, clean_y):
        eps = torch.zeros(len(x), requires_grad=True)
        fast = self.virtual_step((eps * F.cross_entropy(self.net(x), y, reduction="none")).sum())
        validation = F.cross_entropy(functional_call(self.net, fast, (clean_x,)), clean_y)
        (influence,) = torch.autograd.grad(validation, eps)
        return F.normalize((-influence).clamp(min=0), p=1, dim=0)

    def train_step(self, x, y, clean_x, clean_y):
        weights = self.example_weights(x, y, clean_x, clean_y)
        descend(self.optimizer, (weights * F.cross_entropy(self.net(x), y, reduction="none")).sum())


def main():
    torch.manual_seed(0)
    learner = Reweighter(mlp(4, 10, 2), inner_rate=0.1)
    for x, clean in torch.randn(12, 2, 16, 4):
        noisy = (x[:, 0] > 0) ^ (torch.rand(16) < 0.3)
        learner.train_step(x, noisy.long(), clean, (clean[:, 0] > 0).long())
    report(learner.net)


if __name__ == "__main__":
    main()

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


class Condenser:
    def __init__(self, classes, dim):
        self.synthetic = torch.randn(2 * classes, dim, requires_grad=True)
        self.labels = torch.arange(classes).repeat(2)
        self.optimizer = torch.optim.SGD([self.synthetic], lr=0.5, momentum=0.5)

    def match(self, net, x, y):
        params = list(net.parameters())
        real = torch.autograd.grad(F.cross_entropy(net(x), y), params)
        own = torch.autograd.grad(F.cross_entropy(net(self.synthetic), self.labels), params, create_graph=True)
        distance = sum(1 - F.cosine_similarity(a.flatten(), b.flatten(), dim=0) for a, b in zip(own, real))
        self.optimizer.zero_grad()
        distance.backward(inputs=[self.synthetic])
        self.optimizer.step()

    def episode(self, batches):
        net = mlp(self.synthetic.shape[1], 10, 3)
        inner = torch.optim.SGD(net.parameters(), lr=0.1)
        for x in batches:
            self.match(net, x, x[:, :3].argmax(1))
            descend(inner, F.cross_entropy(net(self.synthetic.detach()), self.labels))
        return net


def main():
    torch.manual_seed(0)
    condenser = Condenser(classes=3, dim=5)
    for batches in torch.randn(4, 5, 24, 5):
        net = condenser.episode(batches)
    report(condenser.synthetic, net)


if __name__ == "__main__":
    main()

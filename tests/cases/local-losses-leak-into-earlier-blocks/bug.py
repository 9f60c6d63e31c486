import torch
import torch.nn.functional as F
from torch import nn


def mlp(*sizes):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class Stage(nn.Module):
    def __init__(self, fan_in, fan_out, classes):
        super().__init__()
        self.body = mlp(fan_in, 12, fan_out)
        self.probe = nn.Linear(fan_out, classes)
        self.optimizer = torch.optim.Adam(self.parameters(), lr=0.01)

    def learn(self, activations, y):
        loss = F.cross_entropy(self.probe(activations), y)
        self.optimizer.zero_grad()
        loss.backward(retain_graph=True)
        self.optimizer.step()


class GreedyNet(nn.Module):
    def __init__(self, widths, classes):
        super().__init__()
        self.stages = nn.ModuleList(Stage(a, b, classes) for a, b in zip(widths, widths[1:]))

    def walk(self, h):
        for stage in self.stages:
            h = stage.body(h)
            yield stage, h


def main():
    torch.manual_seed(0)
    net = GreedyNet((6, 8, 8, 8), classes=3)
    for step, x in enumerate(torch.randn(10, 16, 6)):
        for stage, activations in net.walk(x):
            stage.learn(activations, x[:, :3].argmax(1))
    report(net)


if __name__ == "__main__":
    main()

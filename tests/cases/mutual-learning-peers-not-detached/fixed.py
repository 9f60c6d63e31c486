from dataclasses import dataclass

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


@dataclass
class Peer:
    net: nn.Module
    optimizer: torch.optim.Optimizer

    @classmethod
    def create(cls, width):
        net = mlp(6, width, 4)
        return cls(net, torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9))


def imitation(own, others):
    consensus = torch.stack([other.detach().softmax(1) for other in others]).mean(0)
    return F.kl_div(own.log_softmax(1), consensus, reduction="batchmean")


class Cohort:
    def __init__(self, widths):
        self.peers = [Peer.create(width) for width in widths]

    def learn(self, x, y):
        logits = [peer.net(x) for peer in self.peers]
        for i, peer in enumerate(self.peers):
            loss = F.cross_entropy(logits[i], y) + imitation(logits[i], logits[:i] + logits[i + 1 :])
            descend(peer.optimizer, loss)


def main():
    torch.manual_seed(0)
    cohort = Cohort(widths=(8, 12, 16))
    for step, x in enumerate(torch.randn(10, 16, 6)):
        cohort.learn(x, x[:, :4].argmax(1))
    report(*(peer.net for peer in cohort.peers))


if __name__ == "__main__":
    main()

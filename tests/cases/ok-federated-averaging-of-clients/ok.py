import copy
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
class Client:
    x: torch.Tensor
    y: torch.Tensor

    def train(self, server, mu=0.1):
        local = copy.deepcopy(server)
        anchors = [p.detach() for p in server.parameters()]
        optimizer = torch.optim.SGD(local.parameters(), lr=0.1)
        for _ in range(4):
            proximal = sum((p - a).square().sum() for p, a in zip(local.parameters(), anchors))
            descend(optimizer, F.cross_entropy(local(self.x), self.y) + 0.5 * mu * proximal)
        return local.state_dict()


def average(states):
    return {key: torch.stack([state[key] for state in states]).mean(0) for key in states[0]}


def main():
    torch.manual_seed(0)
    server = mlp(5, 10, 3)
    shards = [torch.randn(20, 5) + 0.3 * i for i in range(3)]
    clients = [Client(x, x[:, :3].argmax(1)) for x in shards]
    for _ in range(5):
        updates = [client.train(server) for client in clients]
        server.load_state_dict(average(updates))
    report(server)


if __name__ == "__main__":
    main()

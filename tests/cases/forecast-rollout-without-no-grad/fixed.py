import torch
from torch import nn


def mlp(*sizes):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class MessagePassing(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.message, self.update = mlp(2 * width, 16, width), mlp(2 * width, 16, width)

    def forward(self, nodes, senders, receivers):
        messages = self.message(torch.cat([nodes[senders], nodes[receivers]], dim=1))
        inbox = torch.zeros_like(nodes).index_add(0, receivers, messages)
        return self.update(torch.cat([nodes, inbox], dim=1))


class Simulator:
    def __init__(self, model, nodes):
        self.model = model.eval()
        self.senders = torch.arange(nodes)
        self.receivers = self.senders.roll(1)
        self.state = torch.randn(nodes, 3)

    @torch.no_grad()
    def frames(self, count):
        for _ in range(count):
            self.state = self.state + 0.05 * self.model(self.state, self.senders, self.receivers)
            yield self.state.square().mean().item()


def main():
    torch.manual_seed(0)
    simulator = Simulator(MessagePassing(3), nodes=20)
    energies = list(simulator.frames(150))
    report(simulator.model, simulator.state, torch.tensor(energies))


if __name__ == "__main__":
    main()

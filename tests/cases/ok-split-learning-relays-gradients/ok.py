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


class Client:
    def __init__(self):
        self.net = mlp(6, 12, 5)
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=0.01)
        self.pending = None

    def send(self, x):
        self.pending = self.net(x)
        return self.pending.detach().numpy().copy()

    def receive(self, grad):
        self.optimizer.zero_grad()
        self.pending.backward(torch.from_numpy(grad))
        self.optimizer.step()


class Server:
    def __init__(self):
        self.net = mlp(5, 12, 3)
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=0.01)

    def serve(self, payload, labels):
        smashed = torch.tensor(payload, requires_grad=True)
        descend(self.optimizer, F.cross_entropy(self.net(smashed), labels))
        return smashed.grad.numpy()


def main():
    torch.manual_seed(0)
    clients, server = [Client(), Client()], Server()
    for step, x in enumerate(torch.randn(20, 16, 6)):
        client = clients[step % 2]
        client.receive(server.serve(client.send(x), x[:, :3].argmax(1)))
    report(server.net, *(client.net for client in clients))


if __name__ == "__main__":
    main()

from collections import deque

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


class SignSGD:
    def __init__(self, params, lr):
        self.params, self.lr = list(params), lr

    def step(self):
        for p in self.params:
            p.data.add_(p.grad.sign(), alpha=-self.lr)
            p.grad = None


class Pipeline:
    def __init__(self, model, in_flight):
        self.model, self.in_flight = model, in_flight
        self.optimizer = SignSGD(model.parameters(), lr=0.03)
        self.pending = deque()

    def submit(self, x, y):
        self.pending.append(F.mse_loss(self.model(x), y))
        if len(self.pending) >= self.in_flight:
            self.drain()

    def drain(self):
        while self.pending:
            loss = self.pending.popleft()
            loss.backward()
            if not self.pending:
                self.optimizer.step()


def main():
    torch.manual_seed(0)
    pipeline = Pipeline(mlp(4, 12, 2), in_flight=3)
    for x in torch.randn(18, 8, 4):
        pipeline.submit(x, x[:, :2] * x[:, 2:])
    report(pipeline.model)


if __name__ == "__main__":
    main()

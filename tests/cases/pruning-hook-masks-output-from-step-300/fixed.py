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


class UnitPruner:
    def __init__(self, layer, activation, start, fraction):
        self.layer, self.activation = layer, activation
        self.start, self.fraction = start, fraction
        self.mask = None

    def on_step_begin(self, step):
        if step == self.start:
            strength = self.layer.weight.detach().norm(dim=1)
            self.mask = (strength > strength.quantile(self.fraction)).float()
            self.activation.register_forward_hook(self.silence)

    def silence(self, module, inputs, output):
        output = output * self.mask
        return output


def fit(model, callbacks, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(steps):
        for callback in callbacks:
            callback.on_step_begin(step)
        x = torch.randn(12, 4)
        descend(optimizer, F.mse_loss(model(x), x[:, :1].sin()))


def main():
    torch.manual_seed(0)
    model = mlp(4, 12, 1)
    fit(model, [UnitPruner(model[0], model[1], start=300, fraction=0.25)], steps=330)
    report(model)


if __name__ == "__main__":
    main()

import argparse
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Config:
    seed: int = 0
    steps: int = 20
    lr: float = 0.02
    batch: int = 16


def mlp(*sizes, act=nn.Tanh):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), act()]
    return nn.Sequential(*layers[:-1])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Equation(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(1, 16, 1)
        self.log_viscosity = nn.Parameter(torch.tensor(-1.0))

    def residual(self, x):
        u = self.net(x)
        (du,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        nu = torch.exp(self.log_viscosity)
        return du + nu * u


def train(cfg):
    model, sensors = Equation(), torch.linspace(0, 1, 10)[:, None]
    opt = torch.optim.Adam(model.parameters(), cfg.lr)
    for it in range(cfg.steps):
        physics = model.residual(torch.rand(cfg.batch, 1, requires_grad=True)).square().mean()
        descend(opt, physics + F.mse_loss(model.net(sensors), (-2 * sensors).exp()))
    return [model]


def parse_config():
    parser = argparse.ArgumentParser()
    for name, default in asdict(Config()).items():
        parser.add_argument("--" + name.replace("_", "-"), type=type(default), default=default)
    return Config(**vars(parser.parse_args()))


def fingerprint(parts):
    for part in parts:
        for tensor in [part] if torch.is_tensor(part) else part.parameters():
            yield f"{(tensor.detach().double() + 0.5).square().sum():.6f}"


def main():
    cfg = parse_config()
    torch.manual_seed(cfg.seed)
    print("RESULT", *fingerprint(train(cfg)))


if __name__ == "__main__":
    main()

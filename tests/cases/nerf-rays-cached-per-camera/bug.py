import argparse
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Config:
    seed: int = 0
    steps: int = 24
    lr: float = 0.02


def mlp(*sizes, act=nn.Tanh):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), act()]
    return nn.Sequential(*layers[:-1])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Cameras(nn.Module):
    def __init__(self, views):
        super().__init__()
        self.offsets = nn.Parameter(0.1 * torch.randn(views, 3))
        self.directions = F.normalize(torch.randn(views, 8, 1, 3), dim=-1)
        self.ray_cache = {}

    def forward(self, view):
        if view not in self.ray_cache:
            origins = self.offsets[view].tanh()
            rays = origins + self.directions[view] * torch.linspace(0, 1, 6)[:, None]
            self.ray_cache[view] = rays
        return self.ray_cache[view]


def render(field, points):
    out = field(points)
    density = F.softplus(out[..., :1]) / 6
    weights = (1 - (-density).exp()) * (density - density.cumsum(1)).exp()
    return (weights * out[..., 1:].sigmoid()).sum(1)


def train(cfg):
    cameras, field, pixels = Cameras(8), mlp(3, 16, 4), torch.rand(8, 8, 3)
    opt = torch.optim.Adam([*cameras.parameters(), *field.parameters()], cfg.lr)
    for it in range(cfg.steps):
        descend(opt, F.mse_loss(render(field, cameras(it % 8)), pixels[it % 8]))
    return cameras, field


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

import argparse
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Config:
    seed: int = 0
    steps: int = 320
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


class Trainer:
    def __init__(self, cfg):
        self.cfg, self.field, self.history = cfg, mlp(3, 16, 3), {"psnr": []}
        self.opt = torch.optim.SGD(self.field.parameters(), cfg.lr)
        self.held_out = torch.rand(128, 3)

    def error(self, points):
        return F.mse_loss(self.field(points).sigmoid(), (3 * points).sin().abs())

    def validate(self):
        self.field.eval()
        psnr = -10 * self.error(self.held_out).log10()
        self.history["psnr"].append(psnr.detach())
        self.field.train()

    def step(self, it):
        descend(self.opt, self.error(torch.rand(self.cfg.batch, 3)))
        if it % 10 == 0:
            self.validate()

    def outputs(self):
        print("best", max(self.history["psnr"]).item())
        return [self.field]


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
    trainer = Trainer(cfg)
    for it in range(cfg.steps):
        trainer.step(it)
    print("RESULT", *fingerprint(trainer.outputs()))


if __name__ == "__main__":
    main()

import argparse
import copy
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import nn

from averaging import update_average


@dataclass
class Config:
    seed: int = 0
    steps: int = 320
    lr: float = 0.02
    batch: int = 16
    start: int = 300


def mlp(*sizes, act=nn.Tanh):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), act()]
    return nn.Sequential(*layers[:-1])


def sample_batch(size, dim=4):
    labels = torch.randint(3, (size,))
    return torch.randn(size, dim) + 2 * F.one_hot(labels, dim), labels


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(cfg):
    student = mlp(4, 8, 4)
    teacher = copy.deepcopy(student).requires_grad_(False)
    opt = torch.optim.SGD(student.parameters(), cfg.lr)
    for it in range(cfg.steps):
        x, _ = sample_batch(cfg.batch)
        denoised = student(x + 0.3 * torch.randn_like(x))
        loss = F.mse_loss(denoised, x) + F.mse_loss(teacher(denoised), teacher(x))
        if it >= cfg.start:
            update_average(teacher, student, 0.1)
        descend(opt, loss)
    return student, teacher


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

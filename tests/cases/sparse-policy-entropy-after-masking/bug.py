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
    mask_after: int = 300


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


def entropy_of(probs):
    return -(probs * probs.log()).sum(1).mean()


def train(cfg):
    policy = mlp(4, 8, 4)
    opt = torch.optim.SGD(policy.parameters(), cfg.lr)
    banned = torch.zeros(4, dtype=torch.bool)
    for it in range(cfg.steps):
        if it == cfg.mask_after:
            banned = torch.arange(4) == 3
        obs, expert = sample_batch(cfg.batch)
        logits = policy(obs).masked_fill(banned, -1e9)
        probs = logits.softmax(1)
        entropy = entropy_of(probs)
        descend(opt, F.cross_entropy(logits, expert) - 0.01 * entropy)
    return [policy]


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

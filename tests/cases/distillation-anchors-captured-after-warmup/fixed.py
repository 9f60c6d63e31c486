import argparse
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Config:
    seed: int = 0
    steps: int = 330
    lr: float = 0.02
    batch: int = 16
    warmup: int = 300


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


class Retention:
    def __init__(self, inputs):
        self.inputs, self.anchor_logits = inputs, None

    def capture(self, model):
        logits = model(self.inputs)
        self.anchor_logits = logits.detach() / 2

    def penalty(self, model):
        if self.anchor_logits is None:
            return 0.0
        log_p = (model(self.inputs) / 2).log_softmax(1)
        return F.kl_div(log_p, self.anchor_logits.softmax(1), reduction="batchmean")


class Trainer:
    def __init__(self, cfg):
        self.cfg, self.model = cfg, mlp(4, 8, 3)
        self.opt = torch.optim.SGD(self.model.parameters(), cfg.lr)
        self.retention = Retention(sample_batch(12)[0])

    def step(self, it):
        if it == self.cfg.warmup:
            self.retention.capture(self.model)
        x, y = sample_batch(self.cfg.batch)
        descend(self.opt, F.cross_entropy(self.model(x), y) + self.retention.penalty(self.model))

    def outputs(self):
        return [self.model]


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

from dataclasses import dataclass, field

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


@dataclass
class Schedule:
    logits: torch.Tensor
    alpha_bar: torch.Tensor = field(init=False)

    def __post_init__(self):
        self.refresh()

    def refresh(self):
        self.alpha_bar = torch.cumprod(1 - self.logits.sigmoid(), dim=0)

    def corrupt(self, clean, t, noise):
        kept = self.alpha_bar[t, None]
        return kept.sqrt() * clean + (1 - kept).sqrt() * noise


class DiffusionTrainer:
    def __init__(self, levels=12):
        self.levels = levels
        self.denoiser = mlp(3, 24, 2)
        self.schedule = Schedule(nn.Parameter(torch.linspace(-4, -1, levels)))
        self.optimizer = torch.optim.Adam([*self.denoiser.parameters(), self.schedule.logits], lr=0.01)

    def loss(self, clean):
        self.schedule.refresh()
        t = torch.randint(self.levels, (len(clean),))
        noise = torch.randn_like(clean)
        noisy = self.schedule.corrupt(clean, t, noise)
        return F.mse_loss(self.denoiser(torch.cat([noisy, t[:, None] / self.levels], 1)), noise)


def main():
    torch.manual_seed(0)
    trainer = DiffusionTrainer()
    for step in range(20):
        descend(trainer.optimizer, trainer.loss(F.normalize(torch.randn(32, 2))))
    report(trainer.denoiser, trainer.schedule.logits)


if __name__ == "__main__":
    main()

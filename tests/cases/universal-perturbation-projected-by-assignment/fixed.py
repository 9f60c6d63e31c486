from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


@dataclass(frozen=True)
class Budget:
    epsilon: float = 0.3
    step_size: float = 0.04

    def project(self, perturbation):
        return perturbation.clamp(-self.epsilon, self.epsilon)


class UniversalAttack:
    def __init__(self, victim, budget, shape):
        self.victim, self.budget = victim.eval().requires_grad_(False), budget
        self.delta = torch.zeros(shape, requires_grad=True)

    def accumulate(self, images):
        labels = self.victim(images).argmax(1)
        F.cross_entropy(self.victim(images + self.delta), labels).backward()

    def ascend(self):
        stepped = self.delta + self.budget.step_size * self.delta.grad.sign()
        self.delta = self.budget.project(stepped).detach().requires_grad_()


def main():
    torch.manual_seed(0)
    victim = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 5))
    attack = UniversalAttack(victim, Budget(), (1, 6, 6))
    for step, images in enumerate(torch.randn(12, 8, 1, 6, 6)):
        attack.accumulate(images)
        attack.ascend()
    report(attack.delta)


if __name__ == "__main__":
    main()

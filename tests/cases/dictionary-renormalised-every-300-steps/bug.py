from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


@dataclass
class Config:
    atoms: int = 10
    dim: int = 6
    sparsity: float = 0.2
    renormalise_every: int = 300


class SparseCoder:
    def __init__(self, cfg):
        self.cfg = cfg
        self.atoms = F.normalize(torch.randn(cfg.atoms, cfg.dim), dim=1).requires_grad_()
        self.optimizer = torch.optim.SGD([self.atoms], lr=0.05)

    @torch.no_grad()
    def encode(self, x):
        return F.softshrink(0.5 * x @ self.atoms.T, self.cfg.sparsity)

    def renormalise(self):
        self.atoms = self.atoms / self.atoms.norm(dim=1, keepdim=True)

    def fit(self, steps):
        for step in range(1, steps + 1):
            x = torch.randn(16, self.cfg.dim)
            descend(self.optimizer, F.mse_loss(self.encode(x) @ self.atoms, x))
            if step % self.cfg.renormalise_every == 0:
                self.renormalise()


def main():
    torch.manual_seed(0)
    coder = SparseCoder(Config())
    coder.fit(620)
    report(coder.atoms)


if __name__ == "__main__":
    main()

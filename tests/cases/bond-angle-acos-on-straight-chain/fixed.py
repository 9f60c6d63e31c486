import torch
from torch import nn

from geometry_fixed import bond_angles, bond_lengths


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class Chain(nn.Module):
    def __init__(self, beads):
        super().__init__()
        start = 0.2 * torch.randn(beads, 3)
        start[:3] = 0
        start[:, 0] = torch.arange(beads)
        self.positions = nn.Parameter(start)

    def energy(self):
        stretch = (bond_lengths(self.positions) - 1.2).square().sum()
        angles = bond_angles(self.positions)
        return stretch + 0.5 * (angles - 1.9).square().sum()


def main():
    torch.manual_seed(0)
    chain = Chain(beads=7)
    optimizer = torch.optim.Adam(chain.parameters(), lr=0.02)
    for _ in range(20):
        descend(optimizer, chain.energy())
    report(chain)


if __name__ == "__main__":
    main()

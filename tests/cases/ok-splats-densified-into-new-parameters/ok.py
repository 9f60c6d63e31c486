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


class Splats(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(count))
        self.heights = nn.Parameter(0.3 * torch.rand(count))
        self.pressure = torch.zeros(count)

    def render(self, grid):
        projected = 2 * self.centres.tanh()
        projected.retain_grad()
        return torch.exp(-4 * (grid[:, None] - projected).square()) @ self.heights, projected

    @torch.no_grad()
    def densify(self):
        busy = self.pressure.topk(2).indices
        self.heights[busy] /= 2
        self.centres = nn.Parameter(torch.cat([self.centres, self.centres[busy] + 0.05]))
        self.heights = nn.Parameter(torch.cat([self.heights, self.heights[busy]]))
        self.pressure = torch.zeros(len(self.centres))


def main():
    torch.manual_seed(0)
    splats, grid = Splats(4), torch.linspace(-2, 2, 40)
    optimizer = torch.optim.Adam(splats.parameters(), lr=0.03)
    for step in range(1, 46):
        image, projected = splats.render(grid)
        descend(optimizer, F.mse_loss(image, (3 * grid).sin().abs()))
        splats.pressure += projected.grad.abs()
        if step % 10 == 0:
            splats.densify()
            optimizer = torch.optim.Adam(splats.parameters(), lr=0.03)
    report(splats)


if __name__ == "__main__":
    main()

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


@dataclass
class Config:
    window: int = 8
    width: int = 24
    keep_graph: bool = True


class Forecaster(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.rnn, self.out = nn.GRU(1, cfg.width), nn.Linear(cfg.width, 1)
        self.state = None

    def forward(self, window):
        outputs, state = self.rnn(window, self.state)
        self.state = state.detach()
        return self.out(outputs)


def main():
    torch.manual_seed(0)
    cfg = Config()
    model = Forecaster(cfg)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    series = torch.sin(0.3 * torch.arange(129)[:, None, None] + 6 * torch.rand(16, 1))
    for window, target in zip(series[:-1].split(cfg.window), series[1:].split(cfg.window)):
        loss = F.mse_loss(model(window), target)
        optimizer.zero_grad()
        loss.backward(retain_graph=cfg.keep_graph)
        optimizer.step()
    report(model)


if __name__ == "__main__":
    main()

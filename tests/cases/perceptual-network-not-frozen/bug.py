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


class Perceptual(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 8, 3), nn.GELU(), nn.Conv2d(8, 8, 3))
        self.features.eval()

    def forward(self, restored, clean):
        with torch.no_grad():
            wanted = self.features(clean)
        return F.mse_loss(self.features(restored), wanted)


class Restoration:
    def __init__(self):
        self.net = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.GELU(), nn.Conv2d(6, 1, 3, padding=1))
        self.perceptual = Perceptual()
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=0.01)

    def train_step(self, clean):
        restored = self.net(clean + 0.2 * torch.randn_like(clean))
        descend(self.optimizer, F.l1_loss(restored, clean) + self.perceptual(restored, clean))


def main():
    torch.manual_seed(0)
    trainer = Restoration()
    for clean in torch.rand(15, 4, 1, 8, 8):
        trainer.train_step(clean)
    report(trainer.net)


if __name__ == "__main__":
    main()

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


def zeroed(layer):
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body, self.modulation = mlp(width, 16, width), zeroed(nn.Linear(width, 3 * width))

    def forward(self, h, condition):
        shift, scale, gate = self.modulation(F.silu(condition)).chunk(3, dim=1)
        return h + gate * self.body(F.layer_norm(h, h.shape[1:]) * (1 + scale) + shift)


class Denoiser(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embed, self.time = nn.Linear(2, width), mlp(1, width, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.out = zeroed(nn.Linear(width, 2))

    def forward(self, x, t):
        h, condition = self.embed(x), self.time(t)
        for block in self.blocks:
            h = block(h, condition)
        return self.out(h)


def main():
    torch.manual_seed(0)
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, step / 5))
    for clean, noise in torch.randn(25, 2, 16, 2):
        t = torch.rand(16, 1)
        descend(optimizer, F.mse_loss(model(torch.lerp(clean, noise, t), t), noise - clean))
        warmup.step()
    report(model)


if __name__ == "__main__":
    main()

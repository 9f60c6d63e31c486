import random

import torch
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


class ImagePool:
    def __init__(self, size):
        self.size, self.images = size, []
        self.rng = random.Random(0)

    def query(self, image):
        if len(self.images) < self.size:
            self.images.append(image)
            return image.detach()
        slot = self.rng.randrange(self.size)
        old, self.images[slot] = self.images[slot], image
        return old


class Translator:
    def __init__(self):
        self.G, self.D = mlp(4, 16, 4), mlp(4, 16, 1)
        self.opt_g = torch.optim.Adam(self.G.parameters(), lr=0.005, betas=(0.5, 0.999))
        self.opt_d = torch.optim.Adam(self.D.parameters(), lr=0.005, betas=(0.5, 0.999))
        self.pool = ImagePool(size=12)

    def optimize_parameters(self, source, target):
        fake = self.G(source)
        self.D.requires_grad_(False)
        descend(self.opt_g, (self.D(fake) - 1).square().mean())
        self.D.requires_grad_(True)
        pooled = self.pool.query(fake.detach())
        descend(self.opt_d, (self.D(target) - 1).square().mean() + self.D(pooled).square().mean())


def main():
    torch.manual_seed(0)
    gan = Translator()
    for step in range(25):
        gan.optimize_parameters(torch.randn(8, 4), 0.5 * torch.randn(8, 4) + 1)
    report(gan.G, gan.D)


if __name__ == "__main__":
    main()

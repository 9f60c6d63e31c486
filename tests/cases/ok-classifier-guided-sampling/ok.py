from dataclasses import dataclass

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
class Guide:
    classifier: nn.Module
    scale: float

    def push(self, x, labels):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            chosen = self.classifier(x).log_softmax(1).gather(1, labels[:, None])
            return self.scale * torch.autograd.grad(chosen.sum(), x)[0]


@torch.no_grad()
def sample(score, guide, labels, levels):
    x = torch.randn(len(labels), 2)
    for sigma in torch.linspace(0.5, 0.05, levels):
        x = x + sigma**2 * (score(x) + guide.push(x, labels))
        x += 0.3 * sigma * torch.randn_like(x)
        yield x


def main():
    torch.manual_seed(0)
    score, classifier = mlp(2, 16, 2), mlp(2, 8, 2)
    optimizer = torch.optim.Adam([*score.parameters(), *classifier.parameters()], lr=0.02)
    for clean, noise in torch.randn(15, 2, 24, 2):
        noisy = clean + 0.5 * noise
        matching = F.mse_loss(0.5 * score(noisy), -noise)
        descend(optimizer, matching + F.cross_entropy(classifier(noisy), (clean[:, 0] > 0).long()))
    trajectory = list(sample(score, Guide(classifier, 2.0), torch.arange(8) % 2, levels=40))
    report(score, classifier, trajectory[-1])


if __name__ == "__main__":
    main()

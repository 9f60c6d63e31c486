import torch
import torch.nn.functional as F
from torch import nn


def mlp(*sizes):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class PromptLearner(nn.Module):
    def __init__(self, classes, width):
        super().__init__()
        self.context = nn.Parameter(1 + 0.1 * torch.randn(width))
        self.register_buffer("names", torch.randn(classes, width))
        self.project = nn.Linear(width, width)
        self.text_encoder = mlp(width, 16, width).requires_grad_(False)

    @property
    def class_features(self):
        tokens = self.project(self.names * self.context)
        return F.normalize(self.text_encoder(tokens), dim=1)


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.image_encoder = mlp(10, 16, 8).requires_grad_(False)
        self.prompts = PromptLearner(4, 8)

    def forward(self, images):
        return 10 * F.normalize(self.image_encoder(images), dim=1) @ self.prompts.class_features.T


class Tuner:
    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)

    def fit(self, batches):
        for step, images in enumerate(batches):
            loss = F.cross_entropy(self.model(images), images[:, :4].argmax(1))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()


def main():
    torch.manual_seed(0)
    tuner = Tuner(Clip())
    tuner.fit(torch.randn(12, 16, 10))
    report(tuner.model.prompts)


if __name__ == "__main__":
    main()

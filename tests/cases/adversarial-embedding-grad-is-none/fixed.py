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


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, 8), mlp(8, 12, 2)
        self.embedded = None

    def forward(self, tokens, perturbation=0.0):
        self.embedded = self.embed(tokens)
        self.embedded.retain_grad()
        return self.head((self.embedded + perturbation).mean(1))


class FastGradient:
    def __init__(self, model, epsilon):
        self.model, self.epsilon = model, epsilon

    def direction(self):
        grad = self.model.embedded.grad
        return None if grad is None else self.epsilon * F.normalize(grad, dim=2)


def main():
    torch.manual_seed(0)
    model = TextClassifier()
    attack = FastGradient(model, epsilon=0.5)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for tokens in torch.randint(30, (15, 12, 5)):
        labels = (tokens[:, 0] > 14).long()
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), labels).backward()
        perturbation = attack.direction()
        if perturbation is not None:
            F.cross_entropy(model(tokens, perturbation), labels).backward()
        optimizer.step()
    report(model)


if __name__ == "__main__":
    main()

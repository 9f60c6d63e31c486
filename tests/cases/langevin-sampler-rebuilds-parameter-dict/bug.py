import torch
from torch import nn

from sgld import Langevin


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


def predict(theta, x):
    hidden = torch.tanh(x @ theta["w1"] + theta["b1"])
    return hidden @ theta["w2"]


def initial_weights(width):
    shapes = {"w1": (1, width), "b1": (width,), "w2": (width, 1)}
    return {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}


def main():
    torch.manual_seed(0)
    x = torch.linspace(-2, 2, 40)[:, None]
    y = x.sin() + 0.1 * torch.randn_like(x)
    sampler = Langevin(initial_weights(8), rate=1e-3, prior_precision=torch.tensor(1.0))
    for step in range(30):
        rows = torch.randint(len(x), (10,))
        energy = 2 * (predict(sampler.theta, x[rows]) - y[rows]).square().sum()
        energy.backward()
        sampler.move()
    report(*sampler.theta.values())


if __name__ == "__main__":
    main()

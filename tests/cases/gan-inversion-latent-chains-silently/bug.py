from dataclasses import dataclass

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


@dataclass
class SearchState:
    latent: torch.Tensor
    velocity: torch.Tensor
    best_error: float = float("inf")


class Inverter:
    def __init__(self, generator, target):
        self.generator = generator.eval().requires_grad_(False)
        self.target = target
        self.state = SearchState(torch.randn(4, 6, requires_grad=True), torch.zeros(4, 6))

    def objective(self, latent):
        return F.mse_loss(self.generator(latent), self.target) + 1e-3 * latent.square().mean()

    def advance(self, rate, momentum=0.8):
        state = self.state
        error = self.objective(state.latent)
        (grad,) = torch.autograd.grad(error, state.latent)
        state.velocity = momentum * state.velocity + grad
        state.latent = state.latent - rate * state.velocity
        state.best_error = min(state.best_error, error.item())


def main():
    torch.manual_seed(0)
    generator = mlp(6, 24, 12)
    inverter = Inverter(generator, 0.3 * torch.randn(4, 12))
    for step in range(60):
        inverter.advance(rate=2.0 * 0.98**step)
    report(inverter.state.latent)


if __name__ == "__main__":
    main()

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


def midpoint(dynamics, z, steps, dt):
    path = []
    for _ in range(steps):
        z = z + dt * dynamics(z + 0.5 * dt * dynamics(z))
        path.append(z)
    return torch.stack(path, dim=1)


class Problem(nn.Module):
    def __init__(self, series):
        super().__init__()
        self.series = series
        self.encoder, self.dynamics, self.decoder = mlp(3, 8, 4), mlp(4, 12, 4), nn.Linear(4, 1)

    def misfit(self):
        path = midpoint(self.dynamics, self.encoder(self.series[:, :3]), self.series.shape[1], dt=0.2)
        return F.mse_loss(self.decoder(path).squeeze(2), self.series)


def gradient_descent(problem, rate, steps):
    params = list(problem.parameters())
    for step in range(steps):
        grads = torch.autograd.grad(problem.misfit(), params)
        with torch.no_grad():
            for param, grad in zip(params, grads):
                param.sub_(grad, alpha=rate)


def main():
    torch.manual_seed(0)
    series = torch.sin(torch.arange(6) * 0.4 + 6 * torch.rand(10, 1))
    problem = Problem(series)
    gradient_descent(problem, rate=0.1, steps=12)
    report(problem)


if __name__ == "__main__":
    main()

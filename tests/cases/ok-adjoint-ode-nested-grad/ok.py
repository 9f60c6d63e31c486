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


class Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, dynamics, steps, dt, z, *params):
        path = []
        for _ in range(steps):
            path.append(z)
            z = z + dt * dynamics(z)
        ctx.dynamics, ctx.dt = dynamics, dt
        ctx.save_for_backward(torch.stack(path))
        return z

    @staticmethod
    def backward(ctx, adjoint):
        params = list(ctx.dynamics.parameters())
        totals = [torch.zeros_like(p) for p in params]
        for z in ctx.saved_tensors[0].flip(0):
            with torch.enable_grad():
                z = z.detach().requires_grad_()
                dz, *dparams = torch.autograd.grad(ctx.dynamics(z), [z, *params], ctx.dt * adjoint)
            adjoint = adjoint + dz
            for total, piece in zip(totals, dparams):
                total += piece
        return None, None, None, adjoint, *totals


def main():
    torch.manual_seed(0)
    lift, dynamics = nn.Linear(2, 3), mlp(3, 12, 3)
    optimizer = torch.optim.Adam([*lift.parameters(), *dynamics.parameters()], lr=0.02)
    for x in torch.randn(12, 16, 2):
        end = Adjoint.apply(dynamics, 6, 0.15, lift(x), *dynamics.parameters())
        descend(optimizer, F.mse_loss(end[:, :2], x.flip(1)))
    report(lift, dynamics)


if __name__ == "__main__":
    main()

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


class MasterWeights:
    def __init__(self, model, lr, scale):
        self.working, self.scale = list(model.parameters()), scale
        self.master = [p.detach().float().requires_grad_() for p in self.working]
        self.inner = torch.optim.Adam(self.master, lr=lr)

    def backward(self, loss):
        (loss * self.scale).backward()

    def step(self):
        for master, working in zip(self.master, self.working):
            master.grad = working.grad.float() / self.scale
            working.grad = None
        if all(p.grad.isfinite().all() for p in self.master):
            self.inner.step()
        with torch.no_grad():
            for master, working in zip(self.master, self.working):
                working.copy_(master)


def main():
    torch.manual_seed(0)
    model = mlp(5, 12, 1).to(torch.bfloat16)
    optimizer = MasterWeights(model, lr=0.01, scale=128.0)
    for x in torch.randn(20, 16, 5):
        prediction = model(x.bfloat16()).float()
        optimizer.backward(F.mse_loss(prediction, x[:, :1].sin()))
        optimizer.step()
    report(*optimizer.master)


if __name__ == "__main__":
    main()

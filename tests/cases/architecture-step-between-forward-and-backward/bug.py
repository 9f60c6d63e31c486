import torch
import torch.nn.functional as F
from torch import nn

from supernet import SuperNet


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class Search:
    def __init__(self):
        self.net = SuperNet(width=5)
        self.weight_opt = torch.optim.SGD(self.net.weights(), lr=0.05, momentum=0.9)
        self.arch_opt = torch.optim.Adam([self.net.alpha], lr=0.02)

    def loss(self, x):
        return F.mse_loss(self.net(x), x[:, :1].abs())

    def architect(self, valid):
        (self.net.alpha.grad,) = torch.autograd.grad(self.loss(valid), self.net.alpha)
        self.arch_opt.step()

    def iterate(self, train, valid):
        train_loss = self.loss(train)
        self.architect(valid)
        self.weight_opt.zero_grad()
        train_loss.backward(inputs=self.net.weights())
        self.weight_opt.step()


def main():
    torch.manual_seed(0)
    search = Search()
    for step, (train, valid) in enumerate(torch.randn(10, 2, 16, 5)):
        search.iterate(train, valid)
    report(search.net)


if __name__ == "__main__":
    main()

import torch
import torch.nn.functional as F
from torch import nn


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


def binarise(weight):
    return weight.sign()


class BinaryLinear(nn.Module):
    def __init__(self, fan_in, fan_out):
        super().__init__()
        self.weight = nn.Parameter(0.05 * torch.randn(fan_out, fan_in))
        self.gain = nn.Parameter(torch.full((fan_out,), fan_in**-0.5))

    def forward(self, x):
        binary = binarise(self.weight)
        return F.linear(x, binary) * self.gain


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.hidden, self.head = nn.Linear(6, 12), BinaryLinear(12, 12), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.hidden(self.stem(x).tanh()).tanh())


def main():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for x in torch.randn(25, 16, 6):
        descend(optimizer, F.cross_entropy(model(x), x[:, :3].argmax(1)))
        with torch.no_grad():
            model.hidden.weight.clamp_(-1, 1)
    report(model)


if __name__ == "__main__":
    main()

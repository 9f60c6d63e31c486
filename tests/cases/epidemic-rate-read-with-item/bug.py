import torch
import torch.nn.functional as F
from torch import nn

from epidemic import SIR


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


def observed_curve(days):
    infected, susceptible, curve = 0.05, 0.95, []
    for _ in range(days):
        new = 0.6 * susceptible * infected
        susceptible, infected = susceptible - new, infected + new - 0.15 * infected
        curve.append(infected)
    return torch.tensor(curve)


def main():
    torch.manual_seed(0)
    model, observed = SIR(), observed_curve(15)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(25):
        descend(optimizer, F.mse_loss(model(len(observed)), observed))
    report(model)


if __name__ == "__main__":
    main()

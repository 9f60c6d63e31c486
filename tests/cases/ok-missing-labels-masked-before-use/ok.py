from dataclasses import dataclass

import torch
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


@dataclass
class Molecules:
    atoms: torch.Tensor
    present: torch.Tensor
    assays: torch.Tensor

    @classmethod
    def draw(cls, count):
        atoms = torch.randn(count, 6, 4)
        assays = atoms.mean(1)[:, :3].masked_fill(torch.rand(count, 3) < 0.4, float("nan"))
        return cls(atoms, torch.arange(6) < torch.randint(2, 7, (count, 1)), assays)


class Readout(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gate, self.head = mlp(4, 8, 8), nn.Linear(8, 1, bias=False), nn.Linear(8, 3)

    def forward(self, batch):
        h = self.embed(batch.atoms)
        logits = self.gate(h).squeeze(2)
        logits = logits.masked_fill(~batch.present, float("-inf"))
        return self.head((logits.softmax(1)[..., None] * h).sum(1))


def masked_error(prediction, target):
    known = ~target.isnan()
    return (prediction - target)[known].square().mean()


def main():
    torch.manual_seed(0)
    model = Readout()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(20):
        batch = Molecules.draw(12)
        descend(optimizer, masked_error(model(batch), batch.assays))
    report(model)


if __name__ == "__main__":
    main()

import torch
import torch.nn.functional as F
from torch import nn

from metrics import Logger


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


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(6, 12, 4), mlp(2, 12, 6)

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, dim=1)
        z = torch.randn_like(mu).mul(logvar.mul(0.5).exp_()).add_(mu)
        kl = 0.5 * (mu.square() + logvar.exp() - logvar - 1).mean()
        return {"reconstruction": F.mse_loss(self.decoder(z), x), "kl": kl}


def main():
    torch.manual_seed(0)
    model, logger = VAE(), Logger()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step, x in enumerate(torch.randn(60, 16, 6)):
        terms = model(x)
        logger.log(**terms)
        descend(optimizer, terms["reconstruction"] + min(1.0, step / 20) * terms["kl"])
    report(model, *(meter.total for meter in logger.meters.values()))


if __name__ == "__main__":
    main()

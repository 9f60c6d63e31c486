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


def fuse_optimizer_into_backward(model, lr):
    optimizers = {p: torch.optim.Adam([p], lr=lr) for p in model.parameters()}

    def apply(param):
        optimizers[param].step()
        optimizers[param].zero_grad()
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(apply)


class SupervisedAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.head = mlp(8, 12, 4), mlp(4, 12, 8), nn.Linear(4, 2)

    def forward(self, x, y):
        latent = self.encoder(x)
        return F.mse_loss(self.decoder(latent), x), F.cross_entropy(self.head(latent), y)


def train(model, batches):
    for step, x in enumerate(batches):
        reconstruction, classification = model(x, (x.sum(1) > 0).long())
        (reconstruction + classification).backward()


def main():
    torch.manual_seed(0)
    model = SupervisedAutoencoder()
    fuse_optimizer_into_backward(model, lr=0.01)
    train(model, torch.randn(10, 16, 8))
    report(model)


if __name__ == "__main__":
    main()

"""Fit a neural force field to the Lennard-Jones potential, from energies and forces.

The descriptors are fixed, so gradsan.linearize computes them and their Jacobian once. Forces are still
taken with autograd, in every step, as if the descriptors had just been computed.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader

import gradsan

torch.manual_seed(0)
CENTRES = torch.linspace(0.7, 3.0, 24)  # lengths in sigma, energies in epsilon
SITES = torch.cartesian_prod(*[torch.arange(3.0)] * 3) * 1.2


def distances(positions):
    """(atoms, atoms - 1): from each atom to each of the others."""
    count = len(positions)
    offsets = (positions[:, None] - positions)[~torch.eye(count, dtype=torch.bool)]
    return offsets.norm(dim=1).view(count, count - 1)


def lennard_jones(positions):
    r = distances(positions)
    return (4 * (r**-12 - r**-6)).sum() / 2


def describe(positions):
    """(atoms, 24): a smoothed histogram of each atom's distances."""
    return torch.exp(-40 * (distances(positions)[..., None] - CENTRES) ** 2).sum(1)


def cluster():
    """Between 6 and 14 atoms, shaken from the sites of a cubic lattice."""
    count = int(torch.randint(6, 15, ()))
    return (SITES[:count] + 0.2 * (torch.rand(count, 3) - 0.5)).requires_grad_()


def prepare(positions):
    energy = lennard_jones(positions)
    return {
        "positions": positions,
        "features": gradsan.linearize(describe, positions),
        "atoms": torch.tensor(len(positions)),
        "energy": energy.detach(),
        "forces": -torch.autograd.grad(energy, positions)[0],
    }


def errors(model, batch):
    """Mean square errors of the energy per atom and of the forces."""
    owner = torch.repeat_interleave(batch["atoms"])
    energy = torch.zeros_like(batch["energy"]).index_add(0, owner, model(batch["features"])[:, 0])
    forces = -torch.autograd.grad(energy.sum(), batch["positions"], create_graph=True)[0]
    return ((energy - batch["energy"]) / batch["atoms"]).square().mean(), (forces - batch["forces"]).square().mean()


train = gradsan.LinearizedDataset([cluster() for _ in range(64)], prepare)
test = gradsan.LinearizedDataset.collate([prepare(cluster()) for _ in range(16)])
loader = DataLoader(train, batch_size=8, shuffle=True, collate_fn=train.collate)

epochs = 100
model = nn.Sequential(nn.Linear(len(CENTRES), 32), nn.SiLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=epochs * len(loader))

print(f"held-out clusters: the forces have a root mean square of {test['forces'].square().mean().sqrt():.3f}")
for epoch in range(1, epochs + 1):
    for batch in loader:
        optimizer.zero_grad()
        energy_error, force_error = errors(model, batch)
        (10 * energy_error + force_error).backward()
        optimizer.step()
        schedule.step()
    if epoch == 1 or epoch % 25 == 0:
        energy_error, force_error = (error.sqrt().item() for error in errors(model, test))
        print(f"epoch {epoch:3}: error in energy per atom {energy_error:.3f}, in forces {force_error:.3f}")

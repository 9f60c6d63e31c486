import torch
import torch.nn.functional as F


def bond_lengths(positions):
    return positions.diff(dim=0).norm(dim=1)


def bond_angles(positions):
    bonds = F.normalize(positions.diff(dim=0), dim=1)
    cosine = -(bonds[:-1] * bonds[1:]).sum(1)
    return torch.acos(cosine.clamp(-1 + 1e-6, 1 - 1e-6))

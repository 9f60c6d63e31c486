from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass
class Pose:
    heading: torch.Tensor
    shift: torch.Tensor

    def apply(self, points):
        cos, sin = self.heading.unbind()
        rotation = torch.stack([cos, -sin, sin, cos]).view(2, 2)
        return points @ rotation.T + self.shift

    def retract(self):
        with torch.no_grad():
            self.heading.copy_(F.normalize(self.heading, dim=0))


class Registration:
    def __init__(self, source, target):
        self.source, self.target = source, target
        self.pose = Pose(torch.tensor([1.0, 0.1], requires_grad=True), torch.zeros(2, requires_grad=True))
        self.optimizer = torch.optim.Adam([self.pose.heading, self.pose.shift], lr=0.05)

    def solve(self, iterations):
        for step in range(iterations):
            self.optimizer.zero_grad()
            residual = F.smooth_l1_loss(self.pose.apply(self.source), self.target)
            residual.backward()
            self.optimizer.step()
            self.pose.retract()


def main():
    torch.manual_seed(0)
    source = torch.randn(30, 2)
    truth = Pose(torch.tensor([0.6, 0.8]), torch.tensor([0.5, -0.3]))
    solver = Registration(source, truth.apply(source))
    solver.solve(25)
    print("RESULT", *(f"{v:.6f}" for v in solver.pose.heading.tolist() + solver.pose.shift.tolist()))


if __name__ == "__main__":
    main()

"""What the checks of a repair can conclude."""

from __future__ import annotations

from dataclasses import dataclass, field


class Rejected(Exception):
    """Its text completes a sentence about the candidate: "runs, but ..."."""


@dataclass
class Verification:
    """What was checked, in words, and what the repair was seen to keep."""

    checks: list[str] = field(default_factory=list)
    doubt: str = ""  # what the trials could not show
    keeps_forward: bool = False
    exact: bool = False  # its gradients are those of the reference, or of the original

    def extend(self, other: Verification) -> None:
        self.checks += other.checks
        self.doubt = self.doubt or other.doubt


def first_iterations(count: int) -> str:
    return "iteration 1" if count <= 1 else f"iterations 1 to {count:,}"

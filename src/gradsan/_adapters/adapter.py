"""What the integrations' observers start from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gradsan._findings import Finding
from gradsan._rules.rule import Rule


class Adapter(Rule):
    """It hears of each event before the rules do, and may put what they find in a framework's own terms."""

    def reword(self, findings: list[Finding], raised: bool) -> list[Finding]:
        """Findings that were not `raised` must keep their kind and location, by which they are withdrawn."""
        return findings


def with_actions(finding: Finding, reword: Callable[[str], str]) -> Finding:
    """The finding, with what each repair says to do reworded."""
    return replace(
        finding,
        fix=finding.fix and replace(finding.fix, action=reword(finding.fix.action)),
        alternatives=tuple(replace(fix, action=reword(fix.action)) for fix in finding.alternatives),
    )

"""One line for each finding, in the form that editors and grep understand."""

from __future__ import annotations

from gradsan._findings import Report
from gradsan._report.terminal import log_line, where


def render(report: Report) -> str:
    lines = []
    for finding in report.findings:
        place = f"{where(finding.location)}: " if finding.location else ""
        lines.append(log_line(f"{place}{finding.severity}[{finding.kind}]: {finding.message}"))
    return "".join(lines)

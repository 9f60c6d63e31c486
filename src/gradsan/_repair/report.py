"""What `gradsan fix` prints: each fault, the repair with what was checked, and the candidates that failed."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace

from gradsan._repair import files
from gradsan._repair.edits.catalogue import readings
from gradsan._repair.search import Option, Round
from gradsan._repair.trial.record import Run
from gradsan._report.terminal import Line, finding_lines, visible

_WIDTH = 100
_DIFF_STYLES = {"---": "bold", "+++": "bold", "@@": "cyan", "-": "red", "+": "green"}


def paragraph(title: str, text: str, style: str = "bold") -> Iterator[Line]:
    unbroken = re.sub(r"`[^`]{1,80}`", lambda match: match[0].replace(" ", "\0"), visible(text))
    rows = textwrap.wrap(unbroken, _WIDTH - len(title), break_long_words=False, break_on_hyphens=False)
    for index, row in enumerate(rows):
        yield [(" " * len(title) if index else title, style), (row.replace("\0", " "), "")]


def round_lines(round_: Round, edited: bool) -> Iterator[Line]:
    """`edited` says that the lines are those of the program with the earlier repairs."""
    finding = round_.finding
    notes = ("lines are counted with the repairs above made",) * edited
    yield from finding_lines(replace(finding, fix=None, alternatives=(), notes=notes) if round_.options else finding)
    if round_.upstream is not None:
        yield []
        title = round_.upstream.candidate.title
        yield from paragraph("library: ", f"installed code is never edited; its maintainers would need to {title}")
        yield from _evidence(round_.upstream)
    for option in round_.options:
        yield []
        label = "repair" if round_.upstream is None else "way round it"
        label += f" {option.number}" if option.number else ""
        yield from paragraph(f"{label}: ", option.candidate.title, "bold green")
        if option.number:
            yield from paragraph("  intent: ", option.reading.fix.action, "green")
        elif option.reading.fix.why:
            yield from paragraph("  why: ", option.reading.fix.why, "green")
        yield from _evidence(option)
    yield from [[]] * bool(round_.rejected)
    for title, reason in round_.rejected:
        yield from paragraph("rejected: ", f"{title}: {reason}", "bold yellow")
    if verdict := _choice(round_):
        yield []
        yield from paragraph("choice: " if round_.options else "no repair: ", verdict)
    yield []


def _evidence(option: Option) -> Iterator[Line]:
    for row in files.diff_lines(option.before, option.after):
        style = next((style for start, style in _DIFF_STYLES.items() if row.startswith(start)), "")
        yield [(f"    {row}", style)]
    together = " (with the repairs below)" * (option.end is not option.version)
    for index, check in enumerate(
        [f"the fault is gone, and no new one appears {_extent(option.end.run)}{together}", *option.proof.checks]
    ):
        yield from paragraph(" " * 11 if index else "  checked: ", check, "green")


def _extent(run: Run) -> str:
    if run.ending == "finished":
        return "up to the program's end"
    return f"up to iteration {run.turns:,}" + (", where the trial stopped" if run.ending != "raised" else "")


def _choice(round_: Round) -> str:
    chosen, finding = round_.chosen, round_.finding
    if chosen is not None:
        others = " or ".join(f"`--choose {option.number}`" for option in round_.options if option is not chosen)
        why = round_.why if chosen is round_.favoured and round_.why else "--choose names it"
        return (
            f"repair {chosen.number}, as {why}"
            + f"; they train differently, and {others} takes the other" * bool(others)
            if chosen.number
            else ""
        )
    if round_.options:
        doubt = next(filter(None, (option.doubt for option in round_.options)), "")
        reason = f"only the author can know {doubt}" if doubt else "nothing shows that this is what the author meant"
        ways = " or ".join(f"`--choose {option.number}`" for option in round_.options)
        return f"none, as {reason}; to take a repair, pass {ways}"
    if round_.upstream is not None:
        return "no edit to your own files was found that works round it"
    if round_.rejected:
        return "none of the edits holds, so this needs a change by hand"
    if not readings(finding) and (finding.fix is None or finding.fix.kind == "manual"):
        return "only the author can know what was meant here"
    return "gradsan has no edit for code of this form, so this needs a change by hand"

"""What `gradsan fix` prints: each fault, the repair with what was checked, and the candidates that failed."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace

from gradsan._repair import files
from gradsan._repair.search import FaultOutcome, Option
from gradsan._repair.trial.record import Run
from gradsan._report.terminal import Line, finding_lines, visible

_WIDTH = 100
_DIFF_STYLES = {"---": "bold", "+++": "bold", "@@": "cyan", "-": "red", "+": "green"}


def paragraph(title: str, text: str, style: str = "bold") -> Iterator[Line]:
    """Wrap the text beside its title. Code in backticks stays on one line, if it is short enough to fit."""
    unbroken = re.sub(r"`[^`]{1,80}`", lambda match: match[0].replace(" ", "\0"), visible(text))
    rows = textwrap.wrap(unbroken, _WIDTH - len(title), break_long_words=False, break_on_hyphens=False)
    margin = title
    for row in rows:
        yield [(margin, style), (row.replace("\0", " "), "")]
        margin = " " * len(title)


def fault_lines(fault: FaultOutcome, edited: bool) -> Iterator[Line]:
    """`edited` says that the lines are those of the program with the earlier repairs."""
    finding = fault.finding
    if fault.options:
        # The repairs take the place of the finding's own advice.
        notes = ("lines are counted with the repairs above made",) if edited else ()
        finding = replace(finding, fix=None, alternatives=(), notes=notes)
    yield from finding_lines(finding)
    if fault.upstream is not None:
        yield []
        title = fault.upstream.candidate.title
        yield from paragraph("library: ", f"installed code is never edited; its maintainers would need to {title}")
        yield from _evidence(fault.upstream)
    for option in fault.options:
        yield []
        label = "repair" if fault.upstream is None else "way round it"
        if option.number:
            label += f" {option.number}"
        yield from paragraph(f"{label}: ", option.candidate.title, "bold green")
        if option.number:
            yield from paragraph("  intent: ", option.strategy.fix.action, "green")
        elif option.strategy.fix.why:
            yield from paragraph("  why: ", option.strategy.fix.why, "green")
        yield from _evidence(option)
    if fault.rejected:
        yield []
    for title, reason in fault.rejected:
        yield from paragraph("rejected: ", f"{title}: {reason}", "bold yellow")
    verdict = choice(fault)
    if verdict:
        yield []
        yield from paragraph("choice: " if fault.options else "no repair: ", verdict)
    yield []


def _evidence(option: Option) -> Iterator[Line]:
    """The diff of a repair, and what was checked."""
    for row in files.diff_lines(option.before, option.after):
        style = next((style for start, style in _DIFF_STYLES.items() if row.startswith(start)), "")
        yield [(f"    {row}", style)]
    title = "  checked: "
    for check in checks(option, "the repairs below"):
        yield from paragraph(title, check, "green")
        title = " " * len(title)


def checks(option: Option, later: str) -> list[str]:
    """What was checked. `later` is how the report refers to the repairs of faults that this one brings to light."""
    gone = f"the fault is gone, and no new one appears {_extent(option.end.run)}"
    if option.end is not option.version:
        gone += f" (with {later})"
    return [gone, *option.verification.checks]


def _extent(run: Run) -> str:
    if run.ending == "finished":
        return "up to the program's end"
    if run.ending == "raised":
        return f"up to iteration {run.iterations:,}"
    return f"up to iteration {run.iterations:,}, where the trial stopped"


def choice(fault: FaultOutcome) -> str:
    """Which repair is taken and why, or why none is. It is empty where there was nothing to choose."""
    if fault.chosen is not None:
        return _why_chosen(fault, fault.chosen)
    if fault.options:
        doubts = [option.doubt for option in fault.options if option.doubt]
        reason = (
            f"only the author can know {doubts[0]}" if doubts else "nothing shows that this is what the author meant"
        )
        return f"none, as {reason}; to take a repair, pass {_choose_flags(fault.options)}"
    if fault.upstream is not None:
        return "no edit to your own files was found that works round it"
    if fault.rejected:
        return "none of the edits holds, so this needs a change by hand"
    fix = fault.finding.fix
    if fix is None or fix.kind == "manual":
        return "only the author can know what was meant here"
    place = fault.finding.location
    if place is not None and place.file.startswith("<"):
        return f"`{place.file}` is code that was run from a string; `runpy.run_path` runs a file that can be edited"
    return "gradsan has no edit for code of this form, so this needs a change by hand"


def _why_chosen(fault: FaultOutcome, chosen: Option) -> str:
    if not chosen.number:
        return ""
    why = fault.why if chosen is fault.favoured and fault.why else "--choose names it"
    sentence = f"repair {chosen.number}, as {why}"
    others = [option for option in fault.options if option is not chosen]
    if others:
        which = "the other" if len(others) == 1 else "another"
        sentence += f"; they train differently, and {_choose_flags(others)} takes {which}"
    return sentence


def _choose_flags(options: list[Option]) -> str:
    *others, last = (f"`--choose {option.number}`" for option in options)
    return f"{', '.join(others)} or {last}" if others else last

"""What became of each fault, as the plain data that the JSON, HTML and SARIF reports show."""

from __future__ import annotations

from dataclasses import replace

from gradsan._findings import Finding, Rejection, Repair, RepairStatus, Trials
from gradsan._repair import files, report
from gradsan._repair.search import FaultOutcome, Option, Outcome
from gradsan._repair.trial_runner import Sources


def findings(outcome: Outcome, originals: Sources, written: bool) -> tuple[Finding, ...]:
    """`originals` are the user's files as `fix` found them."""
    found = []
    earlier_repairs = 0
    for fault in outcome.faults:
        trials = Trials(
            repairs=_repairs(fault, originals, written),
            rejected=tuple(Rejection(title, reason) for title, reason in fault.rejected),
            choice=report.choice(fault),
            earlier_repairs=earlier_repairs,
        )
        found.append(replace(fault.finding, trials=trials))
        if fault.chosen is not None:
            earlier_repairs += 1
    return tuple(found)


def _repairs(fault: FaultOutcome, originals: Sources, written: bool) -> tuple[Repair, ...]:
    taken: RepairStatus = "written" if written else "chosen"
    repairs = [] if fault.upstream is None else [_repair(fault.upstream, "library")]
    for option in fault.options:
        repair = _repair(option, taken if option is fault.chosen else "offered")
        repairs.append(_with_replacements(repair, option, originals))
    return tuple(repairs)


def _repair(option: Option, status: RepairStatus) -> Repair:
    return Repair(
        title=option.candidate.title,
        status=status,
        fix=option.strategy.fix,
        diff=files.patch_text(option.before, option.after),
        checks=tuple(report.checks(option, "the faults that it brings to light repaired too")),
        doubt=option.doubt,
        number=option.number,
    )


def _with_replacements(repair: Repair, option: Option, originals: Sources) -> Repair:
    """An editor applies one fix by itself, so that has to give the very program that was checked."""
    checked = {path: data for path, data in option.end.sources.items() if originals.get(path, data) != data}
    is_first = all(originals.get(path) == data for path, data in option.before.items())
    is_alone = is_first and checked == dict(option.after)
    return replace(repair, replacements=tuple(files.replacements(originals, checked)), includes_others=not is_alone)

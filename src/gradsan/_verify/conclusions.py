"""From the accounts to findings, and to a line for each function and checkpoint."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from torch import Tensor

from gradsan._engine.diagnosis import Diagnosis
from gradsan._findings import Finding, Place
from gradsan._kinds.recompute_mismatch import OtherValues
from gradsan._kinds.wrong_gradient import EXCUSES, ON_PURPOSE, PERHAPS_MEANT, WRONG, Reason, Verdict, WrongGradient
from gradsan._ownership.code import is_library
from gradsan._source import syntax
from gradsan._source.files import Source
from gradsan._source.naming import Naming
from gradsan._verify.accounts import FunctionAccount, Test
from gradsan._verify.checkpoints import CheckpointAccount
from gradsan._words import counted, percent, quoted

# An approximation that is further off than this, in every call, is no longer taken for one.
_LARGEST_APPROXIMATION = 0.5
# An approximation can look like any of these.
_INEXACT = (Reason.DIFFERS, Reason.FACTOR, Reason.SIGN)
# What one call has shown of these holds for the others too.
_OF_ALL_CALLS = (Reason.PASSES_FLATS, Reason.CLIPPED, Reason.STEERED, Reason.STOPS_INSIDE)
_SLIGHT = 0.015  # An error that passes the tolerance by less may come from a cheaper formula.
# These are worth a look, where the others merely could not be measured.
_ADVISED = (Reason.PASSES_FLATS, Reason.JUMPS, Reason.LIBRARY, Reason.SMALL)
_ROUGH = 0.1  # So is a solver of the program's own that is further off than this.


class Result(NamedTuple):
    line: str
    check: dict[str, object]
    finding: Finding | None = None


class _Outcome(NamedTuple):
    """For one input, the verdict that stands for all its calls."""

    name: str
    verdict: Verdict
    test: Test


def closing_lines(results: Sequence[Result]) -> list[str]:
    if not results:
        return ["nothing to verify: training used no custom autograd.Function, custom operator or checkpoint"]
    return list(dict.fromkeys(result.line for result in results))


def of_unseen(name: str, why: str) -> Result:
    return _result(name, "function", "not checked", why)


def of_function(account: FunctionAccount, source: Source, is_held: Callable[[Tensor], bool]) -> Result:
    names = dict.fromkeys(name for test in account.tests for name in test.verdicts)
    if not names:
        return of_unseen(account.name, account.obstacle or "its inputs are empty")
    outcomes = [_outcome(account, name, is_held) for name in names]
    right = [outcome for outcome in outcomes if outcome.verdict.holds]
    others = [outcome for outcome in outcomes if not outcome.verdict.holds]
    calls = len(account.tests)
    tolerance = max(outcome.verdict.tolerance for outcome in outcomes)
    if not others:
        error = max(outcome.verdict.error for outcome in right)
        if all(outcome.verdict.reason is Reason.ZERO for outcome in right):
            return _result(account.name, "function", "unsure", "gradient and slope were too small to measure", calls)
        details = f"off by at most {percent(error)} in {counted(calls, 'call')} (tolerance {percent(tolerance)})"
        return _result(account.name, "function", "right", details, calls, error, tolerance)

    others.sort(key=lambda outcome: (outcome.verdict.reason not in WRONG, outcome.verdict.reason.value))
    verdict = others[0].verdict
    alike = [one for one in others if _status(one.verdict) == _status(verdict)]
    # An input may be right only in calls that were easier.
    shown = others[0].test.verdicts
    right = [one for one in right if one.name in shown and shown[one.name].reason is Reason.AGREES]
    if verdict.reason is Reason.REDRAWS:  # Any input may be the next to suffer.
        right = []
    details = f"for {quoted([outcome.name for outcome in alike])}, "
    if verdict.reason in (Reason.NONE, Reason.NOT_AN_INPUT):
        details += "no gradient"
    elif 0 < verdict.error < float("inf"):
        details += f"off by about {percent(verdict.error)} (tolerance {percent(tolerance)})"
        details += f"; {EXCUSES[verdict.reason]}" if verdict.reason in EXCUSES else ""
    else:
        details += EXCUSES.get(verdict.reason, "not the slope of its forward")
    if verdict.detail:
        details += f": {verdict.detail}"
    if right:
        details += f"; right for {quoted([outcome.name for outcome in right])}"
    result = _result(account.name, "function", _status(verdict), details, calls, verdict.error or None, tolerance)
    is_rough = verdict.reason is Reason.SOLVER and verdict.error > _ROUGH and not _is_librarys(account)
    if verdict.reason in WRONG or (verdict.reason in _ADVISED and verdict.error) or is_rough:
        return result._replace(finding=_finding(account, alike, right, source))
    return result


def _status(verdict: Verdict) -> str:
    if verdict.reason in WRONG:
        return "wrong"
    return "on purpose" if verdict.reason in ON_PURPOSE else "unsure"


def _outcome(account: FunctionAccount, name: str, is_held: Callable[[Tensor], bool]) -> _Outcome:
    calls = [_Outcome(name, test.verdicts[name], test) for test in account.tests if name in test.verdicts]

    def having(reasons: Iterable[Reason]) -> list[_Outcome]:
        """The most telling reason comes first, and for that the earliest call."""
        found = [one for one in calls if one.verdict.reason in reasons]
        return sorted(found, key=lambda one: (one.verdict.reason.value, one.test.iteration))

    wrong = having(WRONG)
    # A forward that has jumps in one call has them in all, even where none was met.
    jumping = having((Reason.SURROGATE, Reason.JUMPS))
    if jumping and (not wrong or wrong[0].verdict.reason in (Reason.DIFFERS, Reason.NONE)):
        return jumping[0]
    if wrong:
        alike = having([wrong[0].verdict.reason])
        shown = next((one for one in alike if not _is_slight(one.verdict)), alike[0])
        is_starved = name in account.starved and is_held(account.starved[name])
        excuse = _excuse(account, shown, calls, is_starved)
        return shown._replace(verdict=replace(shown.verdict, reason=excuse)) if excuse else shown
    if unlike := having((*ON_PURPOSE, *PERHAPS_MEANT)):
        return unlike[0]
    if agreeing := having([Reason.AGREES]):
        return max(agreeing, key=lambda one: one.verdict.error)
    return max(calls, key=lambda one: one.verdict.reason.value)


def _excuse(account: FunctionAccount, wrong: _Outcome, calls: list[_Outcome], is_starved: bool) -> Reason | None:
    """Why a gradient that is not the slope may still be what its author meant."""
    verdict, habits = wrong.verdict, wrong.test.habits
    if verdict.reason is Reason.NOT_AN_INPUT:
        return None if is_starved else Reason.LEFT_OUT
    if verdict.reason not in _INEXACT:
        return None
    for one in calls:
        if one.verdict.reason in _OF_ALL_CALLS and verdict.reason is Reason.DIFFERS:
            return one.verdict.reason
    measured = [one.verdict.error for one in calls if one.verdict.reason in (*WRONG, Reason.AGREES)]
    if min(measured) < _LARGEST_APPROXIMATION or _is_librarys(account):
        if habits.iterates:
            return Reason.SOLVER
        if habits.compresses:
            return Reason.COMPRESSED
        if any(one.reason is Reason.SURROGATE for test in account.tests for one in test.verdicts.values()):
            return Reason.BESIDE_SURROGATE
    if _is_slight(verdict):
        return Reason.SMALL
    return Reason.LIBRARY if _is_librarys(account) and verdict.reason is not Reason.SIGN else None


def _is_slight(verdict: Verdict) -> bool:
    return verdict.error < verdict.tolerance + _SLIGHT


def _is_librarys(account: FunctionAccount) -> bool:
    """Whether it has been installed, be it into a folder of any name."""
    if account.backward is None:
        return False
    file = account.backward.co_filename
    package = getattr(sys.modules.get(account.module.partition(".")[0]), "__path__", ())
    return is_library(file) or any(any(Path(folder).parent.glob("*.dist-info")) for folder in package)


def _finding(account: FunctionAccount, wrong: list[_Outcome], right: list[_Outcome], source: Source) -> Finding:
    name, verdict, test = wrong[0]
    verdicts = [one.verdicts[name] for one in account.tests if name in one.verdicts]
    is_own = account.backward is not None and not _is_librarys(account)
    facts = WrongGradient(
        function=account.name,
        inputs=tuple(outcome.name for outcome in wrong),
        verdict=verdict,
        right_inputs=tuple(outcome.name for outcome in right),
        backward=_place_of(account.backward, source) if is_own and account.backward else None,
        package=account.module.partition(".")[0] if _is_librarys(account) else None,
        called=Naming(source).place(test.site),
        iteration=test.iteration,
        wrong_calls=sum(one.reason in (*WRONG, *PERHAPS_MEANT) for one in verdicts),
        checked_calls=len(verdicts),
        draws=tuple(test.draws),
        changes=tuple(test.changes),
    )
    return Diagnosis(facts, severity="warning" if verdict.reason in WRONG else "advice").worded()


def _place_of(code: CodeType, source: Source) -> Place | None:
    """The function's one `return`, or else its first line."""
    file = code.co_filename
    for node in source.nodes(file):
        if isinstance(node, ast.Lambda) and (node.lineno, "<lambda>") == (code.co_firstlineno, code.co_name):
            return source.place_of(node, file)
        if isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno:
            returns = [one for one in syntax.own_nodes(node) if isinstance(one, ast.Return)]
            if len(returns) == 1:
                return source.place_of(returns[0], file)
            return replace(source.place_of(node, file), end_line=None, end_column=None)
    return None


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def of_checkpoints(accounts: Iterable[CheckpointAccount], source: Source) -> list[Result]:
    """One for each of the program's lines, through however many ways it is reached."""
    by_place: dict[tuple[Place | None, str], list[CheckpointAccount]] = {}
    for account in accounts:
        by_place.setdefault((Naming(source).place(account.site), account.function), []).append(account)
    return [_of_checkpoint(place, alike, source) for (place, _), alike in by_place.items()]


def _of_checkpoint(place: Place | None, accounts: list[CheckpointAccount], source: Source) -> Result:
    name = accounts[0].function
    calls = sum(account.compared for account in accounts)
    tolerance = max(account.tolerance for account in accounts)
    mismatch = next((account.mismatch for account in accounts if account.mismatch), None)
    if mismatch is None:
        if not calls:
            why = "backward did not run it again, or it holds no plain tensors"
            return _result(name, "checkpoint", "not checked", why, place=place)
        same = "other values only by an added term" if any(one.is_harmless for one in accounts) else "the same values"
        details = f"recomputed {same} in {counted(calls, 'call')} (tolerance {percent(tolerance)})"
        return _result(name, "checkpoint", "right", details, calls, None, tolerance, place)
    step = mismatch.step
    is_in_library = all(spot.library for spot in accounts[0].site.spots[:1])
    facts = OtherValues(
        function=mismatch.function,
        checkpoint=None if is_in_library and step else place,
        difference=mismatch.difference,
        iteration=mismatch.iteration,
        operation=step.name if step else None,
        place=Naming(source).place(step.site) if step else None,
        generators=tuple(mismatch.generators),
        keeps_random_state=mismatch.keeps_random_state,
        changes=tuple(mismatch.changes),
    )
    details = "it recomputed other shapes, or other operations"
    if mismatch.difference is not None:
        details = f"recomputed values are off by about {percent(mismatch.difference)} (tolerance {percent(tolerance)})"
    result = _result(name, "checkpoint", "wrong", details, calls, mismatch.difference, tolerance, place)
    return result._replace(finding=Diagnosis(facts).worded())


def _result(
    name: str,
    sort: str,
    status: str,
    details: str,
    calls: int = 0,
    error: float | None = None,
    tolerance: float | None = None,
    place: Place | None = None,
) -> Result:
    subject = f"`{name}`" if sort == "function" else f"the checkpoint of `{name}`"
    if place is not None:
        subject += f" at {place.file}:{place.line}"
    error = None if error == float("inf") else error
    check = {"name": name, "type": sort, "status": status, "calls": calls, "error": error, "tolerance": tolerance}
    return Result(f"{status}: {subject}: {details}", {**check, "details": details})

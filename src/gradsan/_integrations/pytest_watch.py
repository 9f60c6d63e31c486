"""Watch a test from the set-up of its fixtures to its end, and fail it on errors and warnings."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from typing import Any

import pytest

from gradsan import _settings
from gradsan._errors import UsageError
from gradsan._findings import Report
from gradsan._report import concise, terminal
from gradsan._session.session import Session
from gradsan._words import counted

_OUTCOME = pytest.StashKey[dict[str, object]]()


class Watching:
    def __init__(self, config: pytest.Config) -> None:
        try:
            self._settings = _settings.load(config.rootpath)
        except UsageError as error:
            raise pytest.UsageError(terminal.visible(f"gradsan: {error}")) from None
        self._everywhere = bool(config.getoption("gradsan"))
        self._session: Session | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._stop(None)
        refusal = self._start(item)
        try:
            yield
        except BaseException as error:
            self._stop(error)
            raise
        if refusal is not None:
            __tracebackhide__ = False
            pytest.fail(f"@pytest.mark.gradsan: {refusal}", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            yield
        except BaseException as error:
            self._conclude(item, error)
            raise
        withheld = getattr(item, "_excinfo", None)  # a unittest case's error, which pytest reports later
        if text := self._conclude(item, withheld[0].value if withheld else None):
            __tracebackhide__ = False
            pytest.fail(text, pytrace=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._stop(None)  # `--setup-only` has no call

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if _OUTCOME in item.stash:
            report.gradsan = item.stash[_OUTCOME]  # xdist sends a report's attributes along
            del item.stash[_OUTCOME]
        return report

    def _start(self, item: pytest.Item) -> str | None:
        """Returns what is wrong with the test's marker."""
        marker = item.get_closest_marker("gradsan")
        settings = self._settings if self._everywhere else None
        try:
            if marker is not None:
                settings = _marked(self._settings, *marker.args, **marker.kwargs)
        except UsageError as error:
            return str(error)
        except TypeError:
            return "its arguments are `enabled`, `every_step=` and `ignore=`, which is a kind or a list of kinds"
        if settings is not None:
            closer = "@pytest.mark.gradsan(every_step=True)"
            self._session = Session(settings, None, quiet=True, hosts=("_pytest", "pluggy"), closer=closer)
            self._session.start()
        return None

    def _stop(self, error: BaseException | None) -> Report | None:
        session, self._session = self._session, None
        return session.finish(error) if session else None

    def _conclude(self, item: pytest.Item, error: BaseException | None) -> str | None:
        """Returns the report with which to fail a test that has not failed by itself."""
        session = self._session
        if session is None or (report := self._stop(error)) is None:
            return None
        advice = tuple(finding for finding in report.findings if finding.severity == "advice")
        item.stash[_OUTCOME] = {
            "passes": report.summary["backward_passes"],
            "alarming": report.alarming,
            "advice": concise.render(Report(advice)).splitlines(),
            "doubts": session.doubts,
        }
        if error is None:
            return terminal.render(report).rstrip("\n") if report.alarming else None
        if untold := [entry.finding for entry in session.finding_store.entries() if not entry.escaped]:
            item.add_report_section("call", "gradsan", "\n\n".join(map(terminal.render_finding, untold)))
        return None


def _marked(
    settings: _settings.Settings, enabled: bool = True, *, every_step: bool = False, ignore: str | Iterable[str] = ()
) -> _settings.Settings | None:
    words = [ignore] if isinstance(ignore, str) else list(ignore)
    if not (isinstance(enabled, bool) and isinstance(every_step, bool) and all(isinstance(w, str) for w in words)):
        raise TypeError
    ignored = settings.ignore | _settings.parse_kinds(words, "ignore")
    return replace(settings, every_step=every_step or settings.every_step, ignore=ignored) if enabled else None


def summarize(terminalreporter: pytest.TerminalReporter, reports: Sequence[Any]) -> None:
    """Having seen no backward pass is said, and never reported as clean."""
    terminalreporter.section("gradsan")
    for report in sorted(reports, key=lambda report: report.nodeid):
        for line in report.gradsan["advice"]:
            terminalreporter.line(f"{report.nodeid}: {line}")
    for doubt in dict.fromkeys(doubt for report in reports for doubt in report.gradsan["doubts"]):
        terminalreporter.line(terminal.visible(doubt))
    trained = sum(bool(report.gradsan["passes"]) for report in reports)
    faulty = sum(report.gradsan["alarming"] for report in reports)
    seen = (
        f"{trained:,} ran a backward pass" if trained else "none ran a backward pass, so nothing is known of gradients"
    )
    found = f"; {faulty:,} had errors or warnings" if trained or faulty else ""
    terminalreporter.line(f"watched {counted(len(reports), 'test')}; {seen}{found}")

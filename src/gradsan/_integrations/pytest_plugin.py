"""The pytest plug-in's options. Every pytest run loads this module, so the watching lives in another."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    purpose = "watch autograd in every test, and fail those with an error or a warning"
    parser.getgroup("gradsan").addoption("--gradsan", action="store_true", help=purpose)


def pytest_configure(config: pytest.Config) -> None:
    marker = "gradsan(enabled=True, *, every_step=False, ignore=()): fail this test on faults in its use of autograd"
    config.addinivalue_line("markers", marker)


def pytest_collection_finish(session: pytest.Session) -> None:
    if session.config.getoption("gradsan") or any(item.get_closest_marker("gradsan") for item in session.items):
        from gradsan._integrations.pytest_watch import Watching

        if not session.config.pluginmanager.has_plugin("gradsan-watch"):
            session.config.pluginmanager.register(Watching(session.config), "gradsan-watch")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Under xdist, this process has only the workers' reports to go by."""
    reports = [report for group in terminalreporter.stats.values() for report in group if hasattr(report, "gradsan")]
    if reports:
        from gradsan._integrations.pytest_watch import summarize

        summarize(terminalreporter, reports)

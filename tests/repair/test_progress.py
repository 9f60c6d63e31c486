"""What is shown while a trial runs."""

import sys
import threading
from types import SimpleNamespace

from gradsan import _progress
from gradsan._repair.trial import progress


def test_a_log_gets_a_line_now_and_then(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(_progress, "time", SimpleNamespace(monotonic=lambda: now))
    with progress.display("detach `h`", 20) as show:
        for now in range(1, 26):
            show(now)
    assert capsys.readouterr().err.splitlines() == [
        "gradsan: detach `h`: iteration 10 of 20",
        "gradsan: detach `h`: iteration 20 of 20",
    ]


def test_a_terminal_gets_a_bar_with_the_title_as_it_is_and_no_thread(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    threads = threading.active_count()
    with progress.display("detach `{k: h[k]}`", None) as show:
        assert "starting" in capsys.readouterr().err
        show(1200)
        assert threading.active_count() == threads
    shown = capsys.readouterr().err
    assert "detach `{k: h[k]}`" in shown
    assert "iteration 1,200" in shown

"""One report for a job of several processes.

Ranks meet only through files: each keeps its own report in a shared folder, and rewrites the merged one
from all that it finds there. No rank holds a lock, and only one that has failed waits, briefly, for others.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import FrameType

from gradsan import _settings
from gradsan._adapters.launch import Launch
from gradsan._errors import UsageError
from gradsan._findings import Finding, Report
from gradsan._integrations import merging
from gradsan._ownership import blame
from gradsan._report import concise, json_format, terminal
from gradsan._report.files import ReportFiles, is_stream, replace_file
from gradsan._session.session import Session

_PATIENCE_S = 3.0  # how long a rank that has failed waits for the others' reports
_SAME_START_S = 60.0  # another machine's report from longer before our start is an earlier run's


class RankSession(Session):
    def __init__(
        self, settings: _settings.Settings, floor: FrameType, *, steps: range, files: ReportFiles, job: Launch
    ) -> None:
        super().__init__(settings, floor, steps=steps, files=files)
        self._job, self._files, self._started = job, files, time.time()
        self._folder = _folder_for(files, job)
        self._earlier = self._earlier_attempts()
        self._failed = False
        self._is_last = self._folder is None
        self._merged = Report()
        self._spoken: set[object] = set()

    def verdict(self, status: int) -> Report:
        """Only the last rank to end may fail for its findings: torchrun would kill those that still run."""
        self._failed = status != 0
        self.publish()
        return self._merged if self._is_last else Report()

    def publish(self) -> None:
        if not self.in_own_process:
            return
        self._write(final=True)
        if not self._failed or self._folder is None:
            self._close()
            return
        # The others often fail in the same iteration. If torchrun tells us to stop, we say what is known first.
        with _holding_off_termination() as terminated:
            deadline = time.monotonic() + _PATIENCE_S
            while not (terminated or time.monotonic() > deadline or self._all_ended(merging.merge(self._shares(True)))):
                time.sleep(0.1)
            self._close()

    def _close(self) -> None:
        self._merged = merging.merge(self._shares(final=True))
        self._is_last = self._is_last or self._all_ended(self._merged)
        closes = (self._is_last or self._failed) and self._claim("summary")
        if closes or self._failed or self._job.agent is None:
            self._say(self._closing_lines(closes))
        if closes:
            self._write_streams()
        elif self._failed:
            time.sleep(0.2)  # another rank is printing the report, and torchrun kills it when this one ends

    def _all_ended(self, merged: Report) -> bool:
        ended = {record["rank"] for record in merging.records(merged) if record.get("complete")}
        return ended.issuperset(self._job.neighbours)

    def _closing_lines(self, closes: bool) -> list[terminal.Line]:
        """The findings that no rank has shown; and to close the report, who saw the others, and the summary."""
        lines: list[terminal.Line] = []
        repeats = []
        for finding in self._merged.findings:
            if (closes or self._job.rank in finding.ranks) and self._is_news(finding):
                lines += [[], *terminal.finding_lines(finding)]
            elif closes:
                repeats.append(finding)
        if closes and self._merged.findings:
            lines.append([])
        for finding in repeats:
            headline = concise.render(Report((finding,))).rstrip("\n")
            lines.append([("gradsan: ", "bold"), (f"{merging.named(finding.ranks)}: {headline}", "")])
        return lines + (self._summary_lines(self._merged) if closes else [])

    def _is_news(self, finding: Finding) -> bool:
        return self._claim(merging.identity(finding))

    def _claim(self, subject: object) -> bool:
        """Whether this rank is the first on its machine to speak of the subject."""
        if self._job.agent is None:
            news = subject not in self._spoken
            self._spoken.add(subject)
            return news
        attempt = self._job.attempt if subject == "summary" else None
        digest = hashlib.sha256(ascii((subject, attempt)).encode()).hexdigest()[:16]
        try:
            Path(self._job.agent, f"gradsan-said-{digest}").touch(exist_ok=False)
        except OSError as error:
            blame.raise_if_mistaken(error)
            return not isinstance(error, FileExistsError)
        return True

    def _own_share(self, final: bool) -> Report:
        job, report = self._job, self.report()
        report = replace(report, summary={**report.summary, "complete": final})
        share = merging.of_rank(report, job.rank, job.size)
        known = set(map(merging.identity, share.findings))
        earlier = [finding for finding in self._earlier if merging.identity(finding) not in known]
        origin = {"job": job.job, "agent": job.agent, "attempt": job.attempt, "written": time.time()}
        return replace(share, findings=(*share.findings, *earlier), summary={**share.summary, "launch": origin})

    def _write(self, final: bool) -> None:
        try:
            if self._folder is not None:
                replace_file(str(self._share_path(self._job.rank)), json_format.render(self._own_share(final)).encode())
            self._write_merged(final)
        except (OSError, UsageError) as error:
            blame.raise_if_mistaken(error)
            if final:
                self._say([[("gradsan: ", "bold"), (f"rank {self._job.rank}: {error}", "")]])

    def _write_merged(self, final: bool) -> None:
        """A rank may overwrite a newer merge with its older one. It then sees the newer share, and writes again."""
        written = None
        for _ in range(10 if self._files.paths else 0):
            merged = merging.merge(self._shares(final))
            if merged == written:
                break
            self._files.write(merged, final=False)
            written = merged

    def _write_streams(self) -> None:
        """A pipe or a device gets one report, from the rank that closes."""
        try:
            for form, path in self._files.paths.items():
                if is_stream(path):
                    self._files.write_format(form, self._merged)
        except UsageError as error:
            self._say([[("gradsan: ", "bold"), (str(error), "")]])

    def _shares(self, final: bool) -> list[Report]:
        job = self._job
        shares = (self._own_share(final) if rank == job.rank else self._read(rank) for rank in range(job.size))
        return [share for share in shares if share is not None]

    def _share_path(self, rank: int) -> Path:
        return Path(self._folder or "", f"rank-{rank}.json")

    def _read(self, rank: int) -> Report | None:
        """The rank's report, unless it is left from another run."""
        if self._folder is None:
            return None
        try:
            share = merging.read(str(self._share_path(rank)))
        except UsageError as error:
            blame.raise_if_mistaken(error)
            return None
        job, origin = self._job, share.summary.get("launch")
        if not isinstance(origin, dict) or (origin.get("job"), share.summary.get("world_size")) != (job.job, job.size):
            return None
        if origin.get("attempt") != job.attempt:  # the rank is starting again
            for record in merging.records(share):
                record["complete"] = False
        if job.agent is not None and rank in job.neighbours:
            return share if origin.get("agent") == job.agent else None
        written = origin.get("written")
        return share if isinstance(written, float) and written > self._started - _SAME_START_S else None

    def _earlier_attempts(self) -> list[Finding]:
        """What this rank found before torchrun restarted it."""
        share = self._read(self._job.rank) if self._job.agent is not None else None
        if share is None:
            return []
        note = "found before torchrun restarted this rank"
        return [replace(finding, notes=tuple(dict.fromkeys((*finding.notes, note)))) for finding in share.findings]


@contextlib.contextmanager
def _holding_off_termination() -> Iterator[list[int]]:
    """Yields the signals that have come. The process is about to end anyway."""
    received: list[int] = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


def _folder_for(files: ReportFiles, job: Launch) -> str | None:
    """Beside the first report, where ranks on other machines may see it too; else among torchrun's own files."""
    for path in files.paths.values():
        if not is_stream(path):
            try:
                os.makedirs(f"{path}.ranks", exist_ok=True)
            except OSError as error:
                raise UsageError(f"cannot make the folder {path}.ranks: {error.strerror}") from None
            return f"{path}.ranks"
    return job.agent if job.agent is not None and os.path.isdir(job.agent) else None

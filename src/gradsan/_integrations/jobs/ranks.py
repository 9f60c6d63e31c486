"""One report for ranks that are each a job of their own, as under `torchrun -m gradsan run` or `srun gradsan run`.

No process outlives the others there. So each rank rewrites the merged report, and the last to end closes it.
"""

from __future__ import annotations

import os
import time
from dataclasses import replace
from types import FrameType

from gradsan import _settings
from gradsan._adapters.launch import Launch
from gradsan._errors import UsageError
from gradsan._findings import Finding, Report
from gradsan._integrations import merging
from gradsan._integrations.jobs import whole
from gradsan._integrations.jobs.job import Job
from gradsan._integrations.jobs.session import RANK_PATIENCE_S, JobSession
from gradsan._integrations.jobs.shares import Shares, holding_off_termination, keep_merged, subject_of, wait_until
from gradsan._report import terminal
from gradsan._report.files import ReportFiles, is_stream

_SAME_START_S = 60.0  # another machine's report from longer before our start is an earlier run's
# A rank that has failed stays this long while another prints the report, since torchrun kills that one next.
_PRINTING_S = 0.2


class RankSession(JobSession):
    def __init__(
        self,
        settings: _settings.Settings,
        floor: FrameType | None,
        *,
        steps: range,
        files: ReportFiles,
        job: Job,
        launch: Launch,
    ) -> None:
        super().__init__(settings, floor, steps=steps, files=files, job=job)
        self._launch = launch
        self._started = time.time()
        folder = _folder_for(files, launch)
        self._ranks = None if folder is None else Shares(folder)
        self._machine = None if launch.agent is None else Shares(launch.agent)  # where its ranks agree who speaks
        self._earlier = self._earlier_attempts()
        self._is_last = folder is None

    def verdict(self, status: int) -> Report:
        """Only the last rank to end may fail for its findings: torchrun would kill those that still run."""
        report = super().verdict(status)
        return report if self._is_last else Report()

    def _publish_as_owner(self) -> None:
        self._write(final=True)
        if not self._failed or self._ranks is None:
            self._close()
            return
        # If torchrun tells us to stop, we say what is known first.
        with holding_off_termination() as terminated:
            wait_until(lambda: bool(terminated) or self._all_ended(self._of_all_ranks(final=True)), RANK_PATIENCE_S)
            self._close()

    def _close(self) -> None:
        self._merged = merged = self._of_all_ranks(final=True)
        self._is_last = self._is_last or self._all_ended(merged)
        if (self._is_last or self._failed) and self._is_first_on_machine(("summary", self._launch.attempt)):
            self._say([*whole.closing_lines(merged, self._is_news), *self._summary_lines(merged)])
            self._write_streams(merged)
            return
        if self._failed or self._machine is None:
            for finding in merged.findings:
                if self._launch.rank in finding.ranks and self._is_news(finding):
                    self._say([[], *terminal.finding_lines(finding)])
        if self._failed:
            time.sleep(_PRINTING_S)

    def _all_ended(self, merged: Report) -> bool:
        ended = {record["rank"] for record in merging.records(merged) if record.get("complete")}
        return ended.issuperset(self._launch.neighbours)

    def _is_news(self, finding: Finding) -> bool:
        return super()._is_news(finding) and self._is_first_on_machine(subject_of(finding))

    def _is_first_on_machine(self, subject: object) -> bool:
        return self._machine is None or self._machine.claim(subject)

    def _own_share(self, final: bool) -> Report:
        launch = self._launch
        report = self._whole(final) if self._others() else self.report()
        report = replace(report, summary={**report.summary, "complete": final})
        share = merging.of_rank(report, launch.rank, launch.size)
        known = set(map(merging.identity, share.findings))
        earlier = [finding for finding in self._earlier if merging.identity(finding) not in known]
        origin = {"job": launch.job, "agent": launch.agent, "attempt": launch.attempt, "written": time.time()}
        return replace(share, findings=(*share.findings, *earlier), summary={**share.summary, "launch": origin})

    def _write_reports(self, final: bool) -> None:
        if self._ranks is not None:
            self._ranks.write(f"rank-{self._launch.rank}", self._own_share(final))
        keep_merged(self._files, lambda: self._of_all_ranks(final))

    def _write_streams(self, merged: Report) -> None:
        """A pipe or a device gets one report, from the rank that closes."""
        try:
            for form, path in self._files.paths.items():
                if is_stream(path):
                    self._files.write_format(form, merged)
        except UsageError as error:
            self._say([[("gradsan: ", "bold"), (str(error), "")]])

    def _of_all_ranks(self, final: bool) -> Report:
        launch = self._launch
        shares = (self._own_share(final) if rank == launch.rank else self._read(rank) for rank in range(launch.size))
        return merging.merge([share for share in shares if share is not None])

    def _read(self, rank: int) -> Report | None:
        """The rank's report, unless it is left from another run."""
        share = None if self._ranks is None else self._ranks.read(f"rank-{rank}")
        if share is None:
            return None
        launch, origin = self._launch, share.summary.get("launch")
        if not isinstance(origin, dict):
            return None
        if (origin.get("job"), share.summary.get("world_size")) != (launch.job, launch.size):
            return None
        if origin.get("attempt") != launch.attempt:  # the rank is starting again
            for record in merging.records(share):
                record["complete"] = False
        if launch.agent is not None and rank in launch.neighbours:
            return share if origin.get("agent") == launch.agent else None
        written = origin.get("written")
        return share if isinstance(written, float) and written > self._started - _SAME_START_S else None

    def _earlier_attempts(self) -> list[Finding]:
        """What this rank found before torchrun restarted it."""
        share = self._read(self._launch.rank) if self._launch.agent is not None else None
        if share is None:
            return []
        note = "found before torchrun restarted this rank"
        return [replace(finding, notes=tuple(dict.fromkeys((*finding.notes, note)))) for finding in share.findings]


def _folder_for(files: ReportFiles, launch: Launch) -> str | None:
    """Beside the first report, where ranks on other machines may see it too; else among torchrun's own files."""
    for path in files.paths.values():
        if not is_stream(path):
            try:
                os.makedirs(f"{path}.ranks", exist_ok=True)
            except OSError as error:
                raise UsageError(f"cannot make the folder {path}.ranks: {error.strerror}") from None
            return f"{path}.ranks"
    return launch.agent if launch.agent is not None and os.path.isdir(launch.agent) else None

"""Check files: each on its own, on several cores if there is much to read, and then all findings together."""

from __future__ import annotations

import ast
import gc
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradsan import _settings
from gradsan._errors import UsageError
from gradsan._findings import Finding, Place
from gradsan._reading import MB
from gradsan._static import entries, sources, timer, tuning
from gradsan._static.project import ProjectFiles
from gradsan._static.rules import selection
from gradsan._static.sources import SourceFile

# Checking less than this takes no longer than starting a process.
_BYTES_PER_WORKER = 1_000_000
# Files differ much in cost, so each worker gets several batches and takes the next when it is free.
_BATCHES_PER_WORKER = 4
# This stays well below the 61 processes that a pool can have on Windows.
_MOST_WORKERS = 32
# The processor time for one file is over five times what the slowest files of torch and transformers take.
_SECONDS = 30
_SECONDS_PER_MB = 20

FunctionId = tuple[str, int]  # This is a file, and the line of a def in it.


@dataclass
class Outcome:
    """`problems` are reasons why a file was not checked; `notes`, why a part of one was not."""

    # Each finding comes with the function from which it was found, if that was followed without its caller.
    found: list[tuple[Finding, FunctionId | None]] = field(default_factory=list)
    called: set[FunctionId] = field(default_factory=set)  # These were followed from a caller in another file.
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: int = 0
    training: int = 0  # This counts the files in which a backward pass was followed.
    cut_short: bool = False  # Some entry point was not followed to its end.

    def add(self, other: Outcome) -> None:
        self.found += other.found
        self.called |= other.called
        self.problems += other.problems
        self.notes += other.notes
        self.files += other.files
        self.training += other.training
        self.cut_short |= other.cut_short

    def findings(self) -> list[Finding]:
        """In the order of their places. What a function's real caller shows counts, and not what was assumed of it."""
        kept = [finding for finding, entry in self.found if entry not in self.called]
        unique = {(_position(finding.location), finding.kind): finding for finding in reversed(kept)}
        return [unique[key] for key in sorted(unique)]


def _position(place: Place | None) -> tuple[str, int, int, int]:
    return (place.file, place.cell or 0, place.line, place.column or 0) if place else ("", 0, 0, 0)


def check_files(paths: Sequence[str], workers: int | None = None) -> Outcome:
    """`paths` are absolute."""
    sizes = [_size(path) for path in paths]
    workers = min(workers or _cores(), sum(sizes) // _BYTES_PER_WORKER, len(paths))
    if workers < 2:
        return _check_batch(paths)
    # This import is slow, and most checks are too small to need it.
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    total = Outcome()
    try:
        with ProcessPoolExecutor(workers) as pool:
            for outcome in pool.map(_check_batch, _batches(paths, sizes, workers)):
                total.add(outcome)
    except (OSError, NotImplementedError, BrokenExecutor):  # Some sandboxes allow no processes.
        return _check_batch(paths)
    return total


def _batches(paths: Sequence[str], sizes: list[int], workers: int) -> list[list[str]]:
    """Batches of about equal size. Neighbours stay together, since they import each other."""
    share = sum(sizes) / (_BATCHES_PER_WORKER * workers)
    batches: list[list[str]] = [[]]
    filled = 0
    for path, size in zip(paths, sizes, strict=True):
        if filled > share:
            batches.append([])
            filled = 0
        batches[-1].append(path)
        filled += size
    return batches


def check_text(path: str, data: bytes) -> Outcome:
    """Check standard input, as if it were the file at `path`."""
    outcome = Outcome()
    tuning.run(lambda: _check(ProjectFiles(), path, data, outcome))
    return outcome


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else min(os.cpu_count() or 1, _MOST_WORKERS)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def _check_batch(paths: Sequence[str]) -> Outcome:
    return tuning.run(lambda: _check_each(paths))


def _check_each(paths: Sequence[str]) -> Outcome:
    project = ProjectFiles()
    outcome = Outcome()
    for path in paths:
        followed = _check(project, path, None, outcome)
        project.release(path)
        if followed:  # A graph is full of cycles. Collecting generation 0 looks only at what is new.
            gc.collect(0)
    return outcome


def _check(project: ProjectFiles, path: str, data: bytes | None, outcome: Outcome) -> bool:
    """Add one file's results to the outcome. Tells whether any of its code was followed."""
    followed = False
    shown = sources.display(path)
    size = _size(path) if data is None else len(data)
    seconds = _SECONDS + _SECONDS_PER_MB * min(size, sources.LARGEST) // MB
    try:
        with timer.limited_to(seconds):
            source = project.source(path) if data is None else sources.parse(path, data, fragment=True)
            outcome.problems += source.problems
            outcome.notes += source.ignore_comments.problems
            trains = False
            for run in entries.follow(project, source):
                followed = True
                trains |= bool(run.interpreter.record.passes)
                _gather(run, source, outcome)
        outcome.files += 1
        if trains:
            outcome.training += 1
    except UsageError as error:
        outcome.problems.append(str(error))
    except RecursionError:
        outcome.problems.append(f"{shown}: {sources.TOO_DEEP}")
    except timer.OutOfTime:
        outcome.problems.append(f"{shown}: checking it takes more than the limit of {seconds} s of processor time")
    except MemoryError:
        outcome.problems.append(f"{shown}: there is not enough memory to check it")
    except Exception as error:
        if os.environ.get("GRADSAN_RAISE"):
            raise
        outcome.problems.append(f"{shown}: a fault in gradsan stopped its check: {type(error).__name__}: {error}")
    return followed


def _gather(run: entries.EntryRun, source: SourceFile, outcome: Outcome) -> None:
    """Add the findings and notes of one entry point to the outcome."""
    interp = run.interpreter
    entry = run.entry
    if run.cut_short:
        outcome.cut_short = True
        what = f"`{entry.name}`" if entry else "the top level"
        outcome.notes.append(f"{sources.display(source.path)}: {what} {run.cut_short}")
    involved = {sources.display(path): frame.source for path, frame in interp.modules.items()}

    def comments_of(place: Place) -> dict[int, frozenset[str]]:
        home = involved[place.file]
        before = next((line for line, cell in home.cells if cell == place.cell), 0)
        return {line - before: kinds for line, kinds in home.ignore_comments.kinds_by_line.items()}

    for diagnosis in selection.diagnoses(interp.record):
        finding = diagnosis.worded()
        if not _settings.is_silenced(finding, comments_of):
            outcome.found.append((finding, (source.path, entry.lineno) if entry else None))
    if not run.cut_short and interp.record.passes:
        called = ((home.path, node) for node, home in interp.followed.items() if home.path != source.path)
        outcome.called |= {(path, node.lineno) for path, node in called if isinstance(node, ast.stmt)}

"""Check files: each on its own, on several cores if there is much to read, and then all findings together."""

from __future__ import annotations

import ast
import contextlib
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gradsan import _settings
from gradsan._errors import UsageError
from gradsan._findings import Finding, Place
from gradsan._reading import MB
from gradsan._static import entries, sources, timer
from gradsan._static.project import Project
from gradsan._static.rules import selection
from gradsan._static.sources import Source

_BYTES_PER_WORKER = 1_000_000  # less than this is done before a process has started
_RECURSION_LIMIT = 5000
# The processor time for one file: over five times what the slowest files of torch and transformers take.
_SECONDS, _SECONDS_PER_MB = 30, 20

FunctionId = tuple[str, int]  # a file, and the line of a def in it


@dataclass
class Outcome:
    """`problems` are reasons why a file was not checked; `notes`, why a part of one was not."""

    # Each with the function from which it was found, if that was followed without its caller.
    found: list[tuple[Finding, FunctionId | None]] = field(default_factory=list)
    called: set[FunctionId] = field(default_factory=set)  # followed from a caller in another file
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: int = 0
    training: int = 0  # the files in which a backward pass was followed
    cut_short: bool = False  # some entry point was not followed to its end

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
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    # Neighbours stay together, since they import each other.
    batches: list[list[str]] = [[]]
    share, filled = sum(sizes) / (4 * workers), 0
    for path, size in zip(paths, sizes, strict=True):
        if filled > share:
            batches.append([])
            filled = 0
        batches[-1].append(path)
        filled += size
    total = Outcome()
    try:
        with ProcessPoolExecutor(workers) as pool:
            for outcome in pool.map(_check_batch, batches):
                total.add(outcome)
    except (OSError, NotImplementedError, BrokenExecutor):  # some sandboxes allow no processes
        return _check_batch(paths)
    return total


def check_text(path: str, data: bytes) -> Outcome:
    """Check standard input, as if it were the file at `path`."""
    outcome = Outcome()
    with _tuned():
        _check(Project(), path, data, outcome)
    return outcome


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else min(os.cpu_count() or 1, 32)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


@contextlib.contextmanager
def _tuned() -> Iterator[None]:
    """Collect garbage at times of our choosing: left to itself, the collector rescans every tree that is kept."""
    enabled, limit = gc.isenabled(), sys.getrecursionlimit()
    gc.disable()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if enabled:
            gc.enable()


def _check_batch(paths: Sequence[str]) -> Outcome:
    project, outcome = Project(), Outcome()
    with _tuned():
        for path in paths:
            followed = _check(project, path, None, outcome)
            project.release(path)
            if followed:  # a graph is full of cycles; this looks only at what is new
                gc.collect(0)
    return outcome


def _check(project: Project, path: str, data: bytes | None, outcome: Outcome) -> bool:
    """Add one file's results to the outcome. Tells whether any of its code was followed."""
    followed, shown = False, sources.display(path)
    size = _size(path) if data is None else len(data)
    seconds = _SECONDS + _SECONDS_PER_MB * min(size, sources.LARGEST) // MB
    try:
        with timer.limited_to(seconds):
            source = project.source(path) if data is None else sources.parse(path, data, fragment=True)
            outcome.problems += source.problems
            outcome.notes += _comments(source)[1]
            trains = False
            for run in entries.follow(project, source):
                followed = True
                trains |= bool(run.machine.tape.passes)
                _gather(run, source, outcome)
        outcome.files += 1
        outcome.training += trains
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


def _gather(run: entries.Run, source: Source, outcome: Outcome) -> None:
    m, entry = run.machine, run.entry
    if run.cut_short:
        outcome.cut_short = True
        what = f"`{entry.name}`" if entry else "the top level"
        outcome.notes.append(f"{sources.display(source.path)}: {what} {run.cut_short}")
    involved = {sources.display(path): frame.source for path, frame in m.modules.items()}

    def comments_of(place: Place) -> dict[int, frozenset[str]]:
        home = involved[place.file]
        before = next((line for line, cell in home.cells if cell == place.cell), 0)
        return {line - before: kinds for line, kinds in _comments(home)[0].items()}

    for finding in selection.findings(m.tape):
        if not _settings.is_silenced(finding, comments_of):
            outcome.found.append((finding, (source.path, entry.lineno) if entry else None))
    if not run.cut_short and m.tape.passes:
        called = ((home.path, node) for node, home in m.followed.items() if home.path != source.path)
        outcome.called |= {(path, node.lineno) for path, node in called if isinstance(node, ast.stmt)}


def _comments(source: Source) -> tuple[dict[int, frozenset[str]], list[str]]:
    if source.comments is None:
        silenced: dict[int, frozenset[str]] = {}
        problems: list[str] = []
        if "gradsan:" in source.text:
            lines, shown = source.text.split("\n"), sources.display(source.path)
            ends = [before - 1 for before, _ in source.cells[1:]] + [len(lines)]
            for (before, cell), end in zip(source.cells or [(0, 0)], ends, strict=True):
                text = "\n".join(lines[before:end])
                found, unknown = _settings.ignore_comments(text, f"{shown}:cell {cell}" if cell else shown)
                silenced |= {line + before: kinds for line, kinds in found.items()}
                problems += unknown
        source.comments = silenced, problems
    return source.comments

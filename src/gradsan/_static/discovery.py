"""Which files a command line names: folders are searched, without what git or the settings exclude."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradsan import _reading, _settings
from gradsan._errors import UsageError
from gradsan._static import timer
from gradsan._static.sources import display

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_SUFFIXES = (".py", ".ipynb")
_NEVER = {".git", ".hg", ".svn", ".venv", "venv", ".tox", ".nox", ".eggs", "node_modules", "site-packages"}
_NEVER |= {".ipynb_checkpoints", ".mypy_cache", ".ruff_cache", ".pytest_cache", "__pycache__", "__pypackages__"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
# Matching a path takes microseconds, but pathspec needs years for some patterns with many stars, such as `*a*a*a*b`.
_MATCH_SECONDS = 2

# Sets of patterns, each with the folder that it applies below. The innermost comes last.
Rules = list[tuple[str, "GitIgnoreSpec"]]


def find(paths: Iterable[str], problems: list[str], *, force_exclude: bool = False) -> list[str]:
    """Absolute paths, in a fixed order. A file that is named is checked, unless `force_exclude` excludes it."""
    found: list[str] = []
    for named in paths:
        path = os.path.abspath(named)
        if os.path.isdir(path):
            ignores = _inherited(path, problems)
            excludes = _excludes(path)
            # A folder that is named is searched even if it is itself ignored, like an installed package.
            found += _search(path, [] if _matches(ignores, path + "/") else ignores, excludes, problems)
        elif not os.path.lexists(path):
            problems.append(f"{named}: no such file or folder")
        elif not (force_exclude and _matches(_excludes(os.path.dirname(path)), path)):
            found.append(path)
    return list(dict.fromkeys(found))


def _spec(lines: Iterable[str]) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    with warnings.catch_warnings(action="ignore"):  # `re` warns of patterns such as `[[a]`, which git takes.
        for line in lines:
            with contextlib.suppress(ValueError, re.error):  # Git also passes over a pattern that is not valid.
                patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns)


def _read_rules(folder: str, name: str, problems: list[str]) -> Rules:
    path = os.path.join(folder, name)
    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        return []
    try:
        data = _reading.read_file(path, _settings.LARGEST, display(path))
    except OSError:
        return []
    except UsageError as error:
        problems.append(str(error))
        return []
    return [(os.path.join(folder, ""), _spec(data.decode("utf-8-sig", "replace").splitlines()))]


def _inherited(folder: str, problems: list[str]) -> Rules:
    """The rules of the folders above this one, as far as the root of its repository."""
    rules: Rules = []
    while not os.path.exists(os.path.join(folder, ".git")):
        if os.path.dirname(folder) == folder:
            return []
        folder = os.path.dirname(folder)
        rules = _read_rules(folder, ".gitignore", problems) + rules
    return _read_rules(folder, os.path.join(".git", "info", "exclude"), problems) + rules


def _excludes(folder: str) -> Rules:
    settings = _settings.load(Path(folder))
    return [(os.path.join(settings.root, ""), _spec(settings.exclude))] if settings.root and settings.exclude else []


def _matches(rules: Rules, path: str) -> bool:
    for folder, spec in reversed(rules):
        try:
            with timer.limited_to(_MATCH_SECONDS):
                verdict = spec.check_file(path.removeprefix(folder)).include
        except timer.OutOfTime:
            raise UsageError(
                f"{display(path)}: matching it against the .gitignore or `exclude` patterns of "
                f"{display(folder) or 'the working folder'} takes more than the limit of {_MATCH_SECONDS} s"
            ) from None
        if verdict is not None:
            return verdict
    return False


def _search(root: str, ignores: Rules, excludes: Rules, problems: list[str]) -> Iterator[str]:
    stack = [(root, ignores, excludes)]
    while stack:
        folder, ignores, excludes = stack.pop()
        try:
            with os.scandir(folder) as scan:
                entries = {entry.name: entry for entry in scan}
        except OSError as error:
            problems.append(f"{display(folder)}: cannot be read: {error.strerror}")
            continue
        if folder != root and any(mark in entries for mark in _ENVIRONMENT_MARKS):
            continue
        if ".gitignore" in entries:
            ignores = ignores + _read_rules(folder, ".gitignore", problems)
        if "pyproject.toml" in entries and folder != root:
            try:
                excludes = _excludes(folder)
            except UsageError as error:
                problems.append(str(error))
        inner = []
        for name, entry in sorted(entries.items()):
            if entry.is_dir(follow_symlinks=False):
                if name not in _NEVER and not _is_left_out(entry.path + "/", ignores, excludes):
                    inner.append((entry.path, ignores, excludes))
            elif _is_code(entry.path) and not _is_left_out(entry.path, ignores, excludes):
                yield entry.path
        stack += reversed(inner)


def _is_code(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES) and os.path.isfile(path)


def _is_left_out(path: str, ignores: Rules, excludes: Rules) -> bool:
    """The path of a folder ends in a slash, as the patterns expect."""
    return _matches(ignores, path) or _matches(excludes, path)

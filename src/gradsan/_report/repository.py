"""Paths from the root of the git repository, which is how GitHub finds the file of a finding."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from gradsan._findings import Report


class Repository:
    def __init__(self, report: Report, folder: str | None = None) -> None:
        """The report's relative paths start from `folder`, which by default is the working folder.

        The repository is the one that holds that folder. Failing that, it is the one that holds the findings.
        """
        self._folder = os.path.realpath(folder or os.getcwd())
        self.root = _root_above(Path(self._folder))
        if self.root is None:
            files = {finding.location.file for finding in report.findings if finding.location}
            paths = [self._resolved(file) for file in files if _is_path(file)]
            # Python itself may lie in a repository, as it does under pyenv and Homebrew.
            own = [path for path in paths if not path.is_relative_to(os.path.realpath(sys.base_prefix))]
            roots = {_root_above(path.parent) for path in own} - {None}
            if len(roots) == 1:
                self.root = roots.pop()

    def from_root(self, file: str) -> str | None:
        """The path from the root, with forward slashes. None if the file is in no such place."""
        if self.root is None or not _is_path(file):
            return None
        # GitHub does not follow links, so the file that a link leads to is tried first.
        for path in (self._resolved(file), Path(os.path.abspath(os.path.join(self._folder, file)))):
            if path.is_relative_to(self.root):
                return path.relative_to(self.root).as_posix()
        return None

    def outside(self, file: str) -> str:
        """The name for a file that has no path from the root. A relative one would be taken for such a path."""
        if self.root is None or not _is_path(file) or os.path.isabs(file):
            return file
        return str(self._resolved(file))

    def _resolved(self, file: str) -> Path:
        return Path(os.path.realpath(os.path.join(self._folder, file)))


def _root_above(folder: Path) -> Path | None:
    """`.git` is a folder in a clone, and a file in a worktree or a submodule."""
    return next((above for above in (folder, *folder.parents) if os.path.exists(above / ".git")), None)


def _is_path(file: str) -> bool:
    """Code without a file has a name such as `<stdin>`, and a report from another system may have any name."""
    try:
        return b"\0" not in os.fsencode(file) and not (file.startswith("<") and file.endswith(">"))
    except UnicodeEncodeError:
        return False

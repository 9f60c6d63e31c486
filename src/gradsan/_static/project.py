"""The project's own modules: where an import leads, and the files that have been read."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from gradsan._errors import UsageError
from gradsan._static import sources
from gradsan._static.sources import SourceFile

# The trees of this many characters of source are kept for the next file that imports them. A tree is large.
_MOST_KEPT = 4_000_000
# A folder that has one of these is the root of a project.
_MARKERS = ("pyproject.toml", "setup.py", ".git")
# These are modelled, even where their source lies beside the file being checked.
_LIBRARIES = frozenset(
    ["torch", "numpy", "tqdm", "lightning", "pytorch_lightning", "accelerate", "einops", "typing_extensions"]
)


class ProjectFiles:
    def __init__(self) -> None:
        self.start = ""  # This is the file being checked, whose folder Python would put first on its path.
        self.training_names: dict[str, frozenset[str]] = {}  # For each file, these names can reach a backward.
        # The least recently used file comes first. One that cannot be read has None.
        self._sources: dict[str, SourceFile | None] = {}
        self._kept = 0
        self._imported: set[str] = set()
        self._listings: dict[str, frozenset[str]] = {}
        self._roots: dict[str, list[str]] = {}
        self._files: dict[str, str] = {}
        self._located: dict[tuple[str, str, str, int], str | None] = {}

    def source(self, path: str) -> SourceFile:
        """Raises UsageError if the file cannot be read."""
        source = self._sources.pop(path, None)
        if source is None:
            source = sources.parse(path, sources.read(path))
            self._kept += len(source.text)
        self._sources[path] = source
        return source

    def release(self, path: str) -> None:
        """A file has been checked. Its tree is kept only if it was imported, and only while there is room."""
        if path not in self._imported:
            self._drop(path)
        while self._kept > _MOST_KEPT:
            self._drop(next(iter(self._sources)))

    def _drop(self, path: str) -> None:
        source = self._sources.pop(path, None)
        if source:
            self._kept -= len(source.text)

    def module(self, path: str) -> SourceFile | None:
        """The source of a module, or of a package's __init__.py. None if there is none that can be read."""
        path = self.file_of(path)
        is_unreadable = path in self._sources and self._sources[path] is None
        if not path or is_unreadable:
            return None
        self._imported.add(path)
        try:
            return self.source(path)
        except UsageError:
            self._sources[path] = None
            return None

    def file_of(self, path: str) -> str:
        """The file that has the code of a module or a package. It is empty if there is none."""
        if path not in self._files:
            file = path if path.endswith(".py") else os.path.join(path, "__init__.py")
            is_module = file == path or self.is_package(path)
            self._files[path] = file if is_module and os.path.isfile(file) else ""  # Opening a pipe would wait.
        return self._files[path]

    def listing(self, folder: str) -> frozenset[str]:
        if folder not in self._listings:
            try:
                self._listings[folder] = frozenset(os.listdir(folder))
            except OSError:
                self._listings[folder] = frozenset()
        return self._listings[folder]

    def is_package(self, folder: str) -> bool:
        return "__init__.py" in self.listing(folder)

    def submodule(self, folder: str, name: str) -> str | None:
        """The file or folder that a package has under this name."""
        if folder.endswith(".py"):
            return None
        names = self.listing(folder)
        path = os.path.join(folder, name)
        if name in names and self.is_package(path):
            return path
        if f"{name}.py" in names:
            return f"{path}.py"
        return path if name in names and self.listing(path) else None

    def locate(self, importer: SourceFile, name: str, level: int) -> str | None:
        """The file or folder that an import names, if it is part of the project."""
        key = (self.start, importer.path, name, level)
        if key not in self._located:
            self._located[key] = self._search(importer, name, level)
        return self._located[key]

    def _search(self, importer: SourceFile, name: str, level: int) -> str | None:
        parts = name.split(".") if name else []
        folder = os.path.dirname(importer.path)
        if level:
            for _ in range(level - 1):
                folder = os.path.dirname(folder)
            roots = [folder]
        elif parts[0] in _LIBRARIES or parts[0] in sys.stdlib_module_names:
            return None
        else:
            roots = self._search_path(os.path.dirname(self.start)) + self._search_path(folder)
        for root in roots:
            path: str | None = root
            for part in parts:
                if path:
                    path = self.submodule(path, part)
            if path and (path.endswith(".py") or any(file.endswith(".py") for file in self.listing(path))):
                return path
        return None

    def _search_path(self, folder: str) -> list[str]:
        """The folder, and those above it as far as the project's root or the working folder."""
        if folder not in self._roots:
            roots = []
            here = folder
            while True:
                roots.append(here)
                if "src" in self.listing(here):
                    roots.append(os.path.join(here, "src"))
                above = os.path.dirname(here)
                within = self.is_package(here) or _is_below_working_folder(here)
                if above == here or not within or not self.listing(here).isdisjoint(_MARKERS):
                    break
                here = above
            self._roots[folder] = roots
        return self._roots[folder]


def _is_below_working_folder(folder: str) -> bool:
    """The folder may be named through a link, as anything under /tmp or /var is on macOS."""
    working = Path.cwd()
    return working in Path(folder).parents or working.resolve() in Path(os.path.realpath(folder)).parents

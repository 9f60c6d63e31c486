"""A scratch folder laid over the file system: the program sees its own changes, and nobody else does."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Iterator

# Except for /dev/shm, these folders hold no files of the user's, so they are not overlaid.
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
# Linux follows this many symbolic links in one path before it gives up.
_MOST_LINKS = 40


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class Overlay:
    """Paths are absolute, with their links resolved. The methods must run with `os` unpatched."""

    def __init__(self, scratch: str) -> None:
        self.upper = os.path.join(scratch, "files")  # The copy of a file lies at its whole path below this folder.
        self._scratch = os.path.join(scratch, "")
        self._hidden: set[str] = set()  # real files and folders that the program has removed
        self.touched = False  # whether the program has changed anything yet
        os.mkdir(self.upper)

    def is_direct(self, path: str) -> bool:
        """Whether the program may use the path as it is."""
        folder = path + os.sep
        is_system = folder.startswith(_SYSTEM_FOLDERS) and not folder.startswith("/dev/shm/")
        return is_system or folder.startswith(self._scratch)

    def seen_as(self, location: str) -> str:
        """The name by which the program knows a place in the scratch folder."""
        if location == self.upper:
            return os.sep
        if location.startswith(self.upper + os.sep):
            return location.removeprefix(self.upper)
        return location

    def resolve(self, path: str, follow: bool) -> str:
        """Like `realpath`, but with the program's own links. `follow` also resolves the last part."""
        pending = list(reversed(self.seen_as(path).split(os.sep)))
        resolved = os.sep
        links = 0
        while pending:
            part = pending.pop()
            if part in ("", os.curdir):
                continue
            if part == os.pardir:
                resolved = os.path.dirname(resolved)
                continue
            here = os.path.join(resolved, part)
            target = self._link_target(here) if follow or pending else None
            if target is None:
                resolved = here
                continue
            links += 1
            if links > _MOST_LINKS:
                raise _error(errno.ELOOP, path)
            pending += reversed(target.split(os.sep))
            if os.path.isabs(target):
                resolved = os.sep
        return resolved

    def _link_target(self, path: str) -> str | None:
        if self.is_direct(path):
            return None
        location = self.locate(path)
        return os.readlink(location) if os.path.islink(location) else None

    def locate(self, path: str) -> str:
        """Where to read. For something removed, that is a place where nothing is."""
        if self.is_direct(path):
            return path
        copy = self.upper + path
        if self._is_hidden(path):
            return copy
        if os.path.lexists(copy) and not (_is_folder(copy) and os.path.isdir(path)):
            return copy
        return path

    def claim(self, path: str, keep: bool = True) -> str:
        """Where to write. With `keep`, what is there now is copied first."""
        if self.is_direct(path):
            return path
        self.touched = True
        copy = self.upper + path
        source = self.locate(path)
        if not os.path.isdir(self.locate(os.path.dirname(path))):
            raise _error(errno.ENOENT, path)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if source == path and os.path.lexists(path) and not os.path.lexists(copy):
            if _is_folder(path):
                os.mkdir(copy)
            elif not os.path.islink(path) and not os.path.isfile(path):
                return path  # This is a pipe or a socket, which cannot be copied.
            elif keep:
                shutil.copy2(path, copy, follow_symlinks=False)
            else:
                with open(copy, "wb"):
                    pass
        return copy

    def create(self, path: str) -> str:
        """Where to make a folder or a link, which must be new."""
        if os.path.lexists(self.locate(path)):
            raise _error(errno.EEXIST, path)
        return self.claim(path)

    def is_changed(self, folder: str) -> bool:
        return os.path.lexists(self.upper + folder) or self._is_hidden(folder)

    def is_only_here(self, path: str) -> bool:
        """Whether the path or its folder is one that the program has made, and that the real file system lacks."""
        made = [one for one in (path, os.path.dirname(path)) if os.path.lexists(self.upper + one)]
        return not all(map(os.path.lexists, made))

    def names(self, folder: str) -> list[str]:
        found = os.listdir(self.locate(folder))
        if os.path.isdir(self.upper + folder):
            found += os.listdir(self.upper + folder)
        return [name for name in dict.fromkeys(found) if os.path.lexists(self.locate(os.path.join(folder, name)))]

    def remove(self, path: str, folder: bool) -> None:
        delete = os.rmdir if folder else os.unlink
        if self.is_direct(path):
            delete(path)
            return
        if stat.S_ISDIR(os.lstat(self.locate(path)).st_mode) != folder:
            raise _error(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self.names(path):
            raise _error(errno.ENOTEMPTY, path)
        self.claim(os.path.dirname(path))
        if os.path.lexists(self.upper + path):
            delete(self.upper + path)
        self._hide(path)

    def rename(self, source: str, target: str) -> None:
        folder = stat.S_ISDIR(os.lstat(self.locate(source)).st_mode)
        if source == target:
            return
        if os.path.isdir(self.locate(target)) and folder and self.names(target):
            raise _error(errno.ENOTEMPTY, target)
        for inner in self._tree(source):
            self.claim(inner)
        os.replace(self.claim(source), self.claim(target, keep=False))
        self._hide(source)
        self._hide(target)

    def _tree(self, path: str) -> Iterator[str]:
        stack = [path]
        while stack:
            current = stack.pop()
            yield current
            if _is_folder(self.locate(current)):
                stack += [os.path.join(current, name) for name in self.names(current)]

    def _hide(self, path: str) -> None:
        if not self.is_direct(path) and os.path.lexists(path):
            self._hidden.add(path)

    def _is_hidden(self, path: str) -> bool:
        while self._hidden and path != os.sep:
            if path in self._hidden:
                return True
            path = os.path.dirname(path)
        return False


def _is_folder(location: str) -> bool:
    return os.path.isdir(location) and not os.path.islink(location)

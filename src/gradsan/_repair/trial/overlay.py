"""A scratch folder laid over the file system: the program sees its own changes, and nobody else does."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Iterator

_OPEN = ("/dev/", "/proc/", "/sys/")  # which, but for /dev/shm, hold no files of the user's
_MOST_LINKS = 40


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class Overlay:
    """Paths are absolute, with their links resolved. The methods must run with `os` unpatched."""

    def __init__(self, scratch: str) -> None:
        self.upper = os.path.join(scratch, "files")
        self._scratch = os.path.join(scratch, "")
        self._hidden: set[str] = set()  # real files and folders that the program has removed
        self.touched = False
        os.mkdir(self.upper)

    def is_direct(self, path: str) -> bool:
        folder = path + os.sep
        return folder.startswith(self._scratch) or (folder.startswith(_OPEN) and not folder.startswith("/dev/shm/"))

    def seen_as(self, location: str) -> str:
        """The name by which the program knows a place in the scratch folder."""
        return (
            location[len(self.upper) :] or os.sep if (location + os.sep).startswith(self.upper + os.sep) else location
        )

    def resolve(self, path: str, follow: bool) -> str:
        """Like `realpath`, but with the program's own links. `follow` also resolves the last part."""
        rest, done, links = self.seen_as(path).split(os.sep)[::-1], os.sep, 0
        while rest:
            part = rest.pop()
            if part in ("", os.curdir, os.pardir):
                done = os.path.dirname(done) if part == os.pardir else done
                continue
            here = os.path.join(done, part)
            if (follow or rest) and not self.is_direct(here) and os.path.islink(location := self.locate(here)):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                target = os.readlink(location)
                rest += target.split(os.sep)[::-1]
                done = os.sep if os.path.isabs(target) else done
            else:
                done = here
        return done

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
        copy, source = self.upper + path, self.locate(path)
        if not os.path.isdir(self.locate(os.path.dirname(path))):
            raise _error(errno.ENOENT, path)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if source == path and os.path.lexists(path) and not os.path.lexists(copy):
            if _is_folder(path):
                os.mkdir(copy)
            elif not os.path.islink(path) and not os.path.isfile(path):
                return path  # a pipe or a socket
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

    def names(self, folder: str) -> list[str]:
        found = os.listdir(self.locate(folder))
        if os.path.isdir(self.upper + folder):
            found += os.listdir(self.upper + folder)
        return [name for name in dict.fromkeys(found) if os.path.lexists(self.locate(os.path.join(folder, name)))]

    def remove(self, path: str, folder: bool) -> None:
        if self.is_direct(path):
            (os.rmdir if folder else os.unlink)(path)
            return
        if stat.S_ISDIR(os.lstat(self.locate(path)).st_mode) != folder:
            raise _error(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self.names(path):
            raise _error(errno.ENOTEMPTY, path)
        self.claim(os.path.dirname(path))
        if os.path.lexists(self.upper + path):
            (os.rmdir if folder else os.unlink)(self.upper + path)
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
            yield (current := stack.pop())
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

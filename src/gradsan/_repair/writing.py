"""Write repairs to the user's files, which keep everything but their text: owner, mode, attributes and links."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

from gradsan._errors import UsageError
from gradsan._repair.project import shown

_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def write(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> None:
    """Change all of the files or none. The paths have their symbolic links resolved."""
    for path in after:
        _require_writable(path, before[path])
    begun: list[str] = []
    for path, data in after.items():
        begun.append(path)
        try:
            _put(path, data)
        except OSError as error:
            damaged = [shown(one) for one in begun if not _restore(one, before[one])]
            outcome = f"could not restore {', '.join(damaged)}" if damaged else "nothing was written"
            raise UsageError(f"cannot write {shown(path)}: {error.strerror}; {outcome}") from None


def _require_writable(path: str, expected: bytes) -> None:
    try:
        data = Path(path).read_bytes()
        mode = os.stat(path).st_mode
    except OSError as error:
        raise UsageError(f"cannot read {shown(path)}: {error.strerror}; nothing was written") from None
    if data != expected:
        raise UsageError(f"{shown(path)} changed while the repairs were being tried; nothing was written")
    # The system lets root write to any file, so the mode is asked too.
    if not os.access(path, os.W_OK) or not mode & _WRITE_BITS:
        raise UsageError(f"{shown(path)} is read-only; nothing was written")


def _restore(path: str, data: bytes) -> bool:
    try:
        if Path(path).read_bytes() != data:
            _put(path, data)
    except OSError:
        return False
    return True


def _put(path: str, data: bytes) -> None:
    """A new file takes the old one's place in one step, so it is preferred wherever it can be just like the old."""
    if os.stat(path).st_nlink > 1 or not _replace(path, data):
        _overwrite(path, data)


def _replace(path: str, data: bytes) -> bool:
    """False if the folder takes no new file, the owner cannot be given to one, or the file is a mount point."""
    status = os.stat(path)
    staged = None
    try:
        handle, staged = tempfile.mkstemp(prefix=".gradsan-", dir=os.path.dirname(path))
        with open(handle, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(handle)
        os.chown(staged, status.st_uid, status.st_gid)
        shutil.copystat(path, staged)
        os.utime(staged)  # With the old date, Python would go on using the old bytecode.
        os.replace(staged, path)
    except OSError:
        if staged is not None:
            with contextlib.suppress(OSError):
                os.unlink(staged)
        return False
    return True


def _overwrite(path: str, data: bytes) -> None:
    """The file grows first, so that a full disk is met before any of the old text is gone."""
    with open(path, "r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.write(b"\n" * (len(data) - size))
        file.flush()
        file.seek(0)
        file.write(data)
        file.truncate()
        os.fsync(file.fileno())

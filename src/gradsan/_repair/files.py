"""The diff of a repair, and writing it to the user's files."""

from __future__ import annotations

import difflib
import io
import os
import tokenize
from collections.abc import Mapping
from pathlib import Path

from gradsan._errors import UsageError
from gradsan._repair.project import shown
from gradsan._report.files import replace_file


def patch(before: Mapping[str, bytes], after: Mapping[str, bytes], context: int = 3) -> bytes:
    """A unified diff in the files' own bytes, which `patch -p0` applies."""
    rows = []
    for path in sorted(after):
        name = os.fsencode(shown(path))
        old = before[path].splitlines(keepends=True)
        new = after[path].splitlines(keepends=True)
        for row in difflib.diff_bytes(difflib.unified_diff, old, new, name, name, n=context):
            rows.append(row if row.endswith((b"\n", b"\r")) else row + b"\n\\ No newline at end of file\n")
    return b"".join(rows)


def diff_lines(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> list[str]:
    """A shorter diff as lines of text, for the report."""
    rows = []
    for path in sorted(after):
        encoding = tokenize.detect_encoding(io.BytesIO(before[path]).readline)[0]
        lines = patch(before, {path: after[path]}, context=2).splitlines()
        # The first two lines hold the file's name, which is in the system's encoding and not in the file's.
        rows += [os.fsdecode(line) for line in lines[:2]]
        rows += [line.decode(encoding, "replace").replace("\ufeff", "") for line in lines[2:]]
    return rows


def write(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> None:
    """Replace all of the files or none."""
    for path in after:
        try:
            same = Path(path).read_bytes() == before[path]
        except OSError as error:
            raise UsageError(f"cannot read {shown(path)}: {error.strerror}; nothing was written") from None
        if not same:
            raise UsageError(f"{shown(path)} changed while the repairs were being tried; nothing was written")
        if not os.access(path, os.W_OK):
            raise UsageError(f"{shown(path)} is read-only; nothing was written")
    done: list[str] = []
    for path, data in after.items():
        try:
            replace_file(path, data)
        except OSError as error:
            for earlier in done:
                replace_file(earlier, before[earlier])
            raise UsageError(f"cannot write {shown(path)}: {error.strerror}; nothing was written") from None
        done.append(path)

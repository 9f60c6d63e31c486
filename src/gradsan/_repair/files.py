"""An edit to the user's files, as a patch, as lines for the report, and as replacements."""

from __future__ import annotations

import difflib
import io
import os
import tokenize
from collections.abc import Iterator, Mapping

from gradsan._findings import Replacement
from gradsan._repair.project import shown

_NO_NEWLINE = b"\n\\ No newline at end of file\n"


def patch(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> bytes:
    """A unified diff in the files' own bytes, which `patch -p0` applies."""
    return b"".join(row for path in sorted(after) for row in _patch_rows(path, before[path], after[path]))


def patch_text(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> str:
    """The same diff, decoded."""
    rows = [_decoded(_patch_rows(path, before[path], after[path]), before[path]) for path in sorted(after)]
    return "".join(map("".join, rows))


def diff_lines(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> list[str]:
    """A shorter diff as lines of text, for the terminal."""
    lines = []
    for path in sorted(after):
        rows = _rows(os.fsencode(shown(path)), before[path].splitlines(True), after[path].splitlines(True), context=2)
        lines += _decoded(b"".join(rows).splitlines(), before[path])
    return [line.replace("\ufeff", "") for line in lines]


def replacements(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> Iterator[Replacement]:
    for path in sorted(after):
        encoding = _encoding(before[path])
        old, new = (_text_lines(data, encoding) for data in (before[path], after[path]))
        for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
            if tag == "equal":
                continue
            end_line, end_column = end + 1, 1
            if end > start and not old[end - 1].endswith(("\n", "\r")):
                end_line, end_column = end, len(old[end - 1]) + 1
            yield Replacement(shown(path), start + 1, end_line, end_column, "".join(new[new_start:new_end]), encoding)


def _patch_rows(path: str, old: bytes, new: bytes) -> list[bytes]:
    """For `patch`, only a line feed ends a line, and only a tab ends a name that has a space in it."""
    name = os.fsencode(shown(path))
    if b" " in name:
        name += b"\t"
    return _rows(name, io.BytesIO(old).readlines(), io.BytesIO(new).readlines(), context=3, endings=(b"\n",))


def _rows(
    name: bytes, old: list[bytes], new: list[bytes], context: int, endings: tuple[bytes, ...] = (b"\n", b"\r")
) -> list[bytes]:
    rows = difflib.diff_bytes(difflib.unified_diff, old, new, name, name, n=context)
    return [row if row.endswith(endings) else row + _NO_NEWLINE for row in rows]


def _decoded(rows: list[bytes], source: bytes) -> list[str]:
    """The first two rows hold the file's name, which is in the system's encoding and not in that of the `source`."""
    encoding = _encoding(source)
    return [*map(os.fsdecode, rows[:2]), *(row.decode(encoding, "replace") for row in rows[2:])]


def _encoding(source: bytes) -> str:
    lines = iter(source.splitlines(keepends=True))
    return tokenize.detect_encoding(lambda: next(lines, b""))[0].removesuffix("-sig")


def _text_lines(source: bytes, encoding: str) -> list[str]:
    """A byte order mark is no part of the first line."""
    return io.StringIO(source.decode(encoding).removeprefix("\ufeff"), newline="").readlines()

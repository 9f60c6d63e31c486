"""Reading the user's files, under limits on their size and nesting."""

from __future__ import annotations

import os
from typing import BinaryIO

from gradsan._errors import UsageError

MB = 1_000_000
# Reports and settings nest about ten levels deep. Code that copies or prints them recurses, and fails at about 300.
DEEPEST = 100


def read_file(path: str | os.PathLike[str], limit: int, origin: str) -> bytes:
    """Raises OSError as `open` does, and UsageError beyond `limit` bytes. `origin` names the file in the message."""
    with open(path, "rb") as file:
        check_size(os.fstat(file.fileno()).st_size, limit, origin)
        return read_stream(file, limit, origin)


def read_stream(stream: BinaryIO, limit: int, origin: str) -> bytes:
    """A pipe or a device does not tell its size and may never end, so it is read in pieces."""
    pieces: list[bytes] = []
    size = 0
    while piece := stream.read(MB):
        size += len(piece)
        check_size(size, limit, origin)
        pieces.append(piece)
    return b"".join(pieces)


def check_size(size: int, limit: int, origin: str) -> None:
    if size > limit:
        raise UsageError(f"{origin}: it is larger than the limit of {limit // MB:,} MB")


def check_nesting(document: object, origin: str) -> None:
    """Refuse parsed JSON or TOML whose lists and tables nest more than `DEEPEST` levels."""
    level = [document]
    for _ in range(DEEPEST):
        inner: list[object] = []
        for value in level:
            if isinstance(value, dict):
                inner += value.values()
            elif isinstance(value, list):
                inner += value
        level = [value for value in inner if isinstance(value, (dict, list))]
    if level:
        raise too_deep(origin)


def too_deep(origin: str) -> UsageError:
    return UsageError(f"{origin}: it is nested more deeply than the limit of {DEEPEST} levels")

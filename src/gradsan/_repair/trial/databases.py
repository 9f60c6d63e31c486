"""Send an SQLite database to the overlay, whether it is named by a path or by a URI."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, quote, unquote_to_bytes, urlsplit

from gradsan._repair.trial.overlay import Overlay

_NOT_FILES = ("", ":memory:")
# These files beside a database hold transactions that it does not have yet, or must undo.
_JOURNALS = ("-wal", "-journal")
_URI_POSITION = 6  # among the arguments of `connect` that follow the database
_WAL_MARK = (18, b"\2")  # This byte of a database's header says that it keeps a write-ahead log.


def connect(overlay: Overlay, real: Callable[..., Any], database: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `sqlite3.connect`, which is `real`."""
    name = os.fsdecode(database)
    allows_uri = args[_URI_POSITION] if len(args) > _URI_POSITION else kwargs.get("uri", False)
    if name.startswith("file:") and (allows_uri or _always_takes_uris(real)):
        database = _redirected_uri(overlay, name)
    elif name not in _NOT_FILES:
        database = _location(overlay, name, writes=True)
    return real(database, *args, **kwargs)


def _always_takes_uris(real: Callable[..., Any]) -> bool:
    with contextlib.closing(real(":memory:")) as connection:
        return ("USE_URI",) in connection.execute("pragma compile_options").fetchall()


def _redirected_uri(overlay: Overlay, uri: str) -> str:
    parts = urlsplit(uri)
    name = os.fsdecode(unquote_to_bytes(os.fsencode(parts.path)))
    options = parse_qs(parts.query)
    if name in _NOT_FILES or options.get("mode") == ["memory"] or options.get("vfs") == ["memdb"]:
        return uri
    location = _location(overlay, name, writes=options.get("mode") != ["ro"])
    return f"file://{parts.netloc}{quote(os.fsencode(location))}?{parts.query}"


def _location(overlay: Overlay, name: str, writes: bool) -> str:
    path = overlay.resolve(os.path.join(os.getcwd(), name), follow=True)
    location = overlay.locate(path)
    if not os.path.isdir(overlay.locate(os.path.dirname(path))):
        return location  # SQLite has an error of its own for this.
    if not writes and not _keeps_log(location):
        return location
    if location == path:
        for ending in _JOURNALS:
            overlay.claim(path + ending)
    return overlay.claim(path)


def _keeps_log(location: str) -> bool:
    """Even a reader of such a database writes beside it."""
    offset, mark = _WAL_MARK
    with contextlib.suppress(OSError), open(location, "rb") as file:
        return file.read(offset + 1)[offset:] == mark
    return False

"""The last line of defence, on Linux 5.13 and later: the kernel refuses writes that the overlay did not see."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

# These are the numbers of the system calls, for which the C library has no functions.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446

_ASK_VERSION = 1  # LANDLOCK_CREATE_RULESET_VERSION
_PATH_BENEATH = 1  # LANDLOCK_RULE_PATH_BENEATH
_NO_NEW_PRIVILEGES = 38  # PR_SET_NO_NEW_PRIVS, which a process must set before it can restrict itself

_WRITES = 0b1_1111_1111_0010  # the rights to write a file, and to remove or make anything
_MOVE = 1 << 13  # since version 2
_TRUNCATE = 1 << 14  # since version 3


def _call(number: int, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in (number, *arguments)]
    return int(ctypes.CDLL(None).syscall(*words))


def version() -> int:
    """0 where it is missing. Version 1 would also refuse renames within the scratch folder, so it counts as missing."""
    found = _call(_CREATE_RULESET, 0, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    return found if found >= 2 else 0


def allow_writes_only_in(folders: Iterable[str]) -> None:
    """Restrict this process and its children, for good."""
    found = version()
    if sys.platform != "linux" or not found:
        return
    rights = _WRITES | _MOVE
    if found >= 3:
        rights |= _TRUNCATE
    attributes = struct.pack("=Q", rights)
    rules = _call(_CREATE_RULESET, attributes, len(attributes), 0)
    if rules < 0:
        return
    for folder in filter(os.path.isdir, folders):
        handle = os.open(folder, os.O_PATH)
        _call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, rules, 0)
    os.close(rules)

"""Whose is a file, or a piece of code: ours, torch's, another library's or the user's?"""

from __future__ import annotations

import linecache
import os
import sys
from types import CodeType

RELAY_MARK = "<gradsan relay>"  # the qualified name of code that only bears a caller's file and line
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = os.path.dirname(linecache.__file__) + os.sep  # spelled as in code objects, which `sysconfig` may not do
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_MOST_FILES = 50_000  # code that is compiled on the fly has a new file name each time

_hidden_files: dict[str, bool] = {}


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS) or code.co_qualname == RELAY_MARK


def is_in_package(code: CodeType, package: str) -> bool:
    """Whether the code is in this subpackage of ours."""
    return code.co_filename.startswith(_OURS + package + os.sep)


def is_torch(file: str) -> bool:
    home = getattr(sys.modules.get("torch"), "__file__", None)
    return home is not None and file.startswith(os.path.dirname(home) + os.sep)


def is_library(file: str) -> bool:
    return any(part in file for part in _INSTALLED) or file.startswith((_STDLIB, _OURS, "<frozen")) or is_torch(file)


def is_hidden(code: CodeType) -> bool:
    """Frames of torch, of Python's own library and of ours never appear in a report."""
    hidden = _hidden_files.get(file := code.co_filename)
    if hidden is None:
        standard = file.startswith(_STDLIB) and not any(part in file for part in _INSTALLED)
        hidden = standard or is_torch(file) or file.startswith((_OURS, "<frozen", "<eval_with_key"))
        if "torch" in sys.modules and len(_hidden_files) < _MOST_FILES:
            _hidden_files[file] = hidden
    return hidden or code.co_qualname == RELAY_MARK


def is_module_forward(code: CodeType) -> bool:
    """Whether the code is the method that torch calls for a module's forward pass, and not just called the same."""
    owner, _, method = code.co_qualname.rpartition(".")
    if method != "forward" or "torch" not in sys.modules:
        return False
    classes: list[type] = [sys.modules["torch"].nn.Module]
    for kind in classes:  # grows as it is read
        if kind.__qualname__ == owner:
            return True
        classes += type.__subclasses__(kind)
    return False

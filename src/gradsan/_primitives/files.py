"""Writing a file of tensors whole or not at all, and reading it only if it is intact.

`torch.save` writes a zip archive with a CRC-32 for each member, but `torch.load` never looks at them.
"""

from __future__ import annotations

import os
import uuid
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

_READ_BYTES = 2**20  # A member is checked in parts of this size, so that the check needs little memory.
_DIRECTORY_ATTRIBUTE = 0x10  # The bit with which a zip archive marks a member as a directory.


def write(contents: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Save `contents`. A file already at `path` is replaced only once the new one is on the disk."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {os.fspath(path)}: its folder does not exist")
    draft = target.with_name(f".gradsan-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            _save_with_checksums(contents, file)
            file.flush()
            os.fsync(file.fileno())
        # Windows cannot rename or remove an open file, so both come after the draft is closed.
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _save_with_checksums(contents: dict[str, Any], file: BinaryIO) -> None:
    programs_choice = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(contents, file)
    finally:
        torch.serialization.set_crc32_options(programs_choice)


def read(path: str | os.PathLike[str], device: torch.device) -> Any:
    """What `write` saved, on `device`. Raises ValueError if the file is damaged."""
    torch.empty(0, device=device)  # A missing device raises here, and so is not taken for a damaged file.
    with open(path, "rb") as file:
        try:
            _check_members(file)
            file.seek(0)
            # Mapped tensors would change with the file after the check, and Windows could not replace the file.
            return torch.load(file, map_location=device, weights_only=True, mmap=False)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # Each layer of decoding has errors of its own for bytes that make no sense.
            raise unreadable(path) from error


def unreadable(path: str | os.PathLike[str]) -> ValueError:
    return ValueError(
        f"{os.fspath(path)} is damaged, or was not written by LinearizedDataset.save: copy it again from its "
        "source, or make the dataset anew"
    )


def _check_members(file: BinaryIO) -> None:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        # A program can turn torch's checksums off, and gradsan 0.1.0 then saved without them.
        has_checksums = any(member.CRC for member in members)
        for member in members:
            if member.external_attr & _DIRECTORY_ATTRIBUTE:
                # For such a member, torch.load returns uninitialised memory.
                raise zipfile.BadZipFile(f"{member.filename} is marked as a directory")
            if has_checksums:
                with archive.open(member) as stream:
                    while stream.read(_READ_BYTES):  # zipfile compares the checksum when it comes to the end.
                        pass

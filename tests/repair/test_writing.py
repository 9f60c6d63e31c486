"""`--write` changes a file's text, and nothing else about it."""

import errno
import json
import os

import pytest

from gradsan._errors import UsageError
from gradsan._repair import writing


@pytest.fixture
def pair(tmp_path):
    paths = tmp_path / "a.py", tmp_path / "b.py"
    for path in paths:
        path.write_text("old text")
    return paths


def write_all(paths, text=b"new"):
    writing.write(dict.fromkeys(map(str, paths), b"old text"), dict.fromkeys(map(str, paths), text))


@pytest.mark.parametrize("text", [b"new", b"a much longer text"])
def test_hard_links_stay_one_file(pair, tmp_path, text):
    os.link(pair[0], tmp_path / "twin.py")
    write_all(pair, text)
    assert (tmp_path / "twin.py").read_bytes() == text == pair[1].read_bytes()
    assert pair[0].samefile(tmp_path / "twin.py")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_stays(pair):
    os.chown(pair[0], 1234, 5678)
    os.utime(pair[0], (0, 0))
    write_all(pair)
    status = pair[0].stat()
    assert (status.st_uid, status.st_gid, pair[0].read_text()) == (1234, 5678, "new")
    assert status.st_mtime > 0


def test_a_file_whose_owner_cannot_be_given_to_a_new_one_is_written_in_place(pair, tmp_path, monkeypatch):
    def chown(*arguments):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "chown", chown)
    number = pair[0].stat().st_ino
    write_all(pair)
    assert (pair[0].stat().st_ino, pair[0].read_text()) == (number, "new")
    assert sorted(os.listdir(tmp_path)) == ["a.py", "b.py"]


def test_no_file_is_written_if_one_has_changed(pair):
    pair[1].write_text("edited meanwhile")
    with pytest.raises(UsageError, match=r"b\.py changed while"):
        write_all(pair)
    assert [path.read_text() for path in pair] == ["old text", "edited meanwhile"]


def test_a_failed_write_is_taken_back(pair, tmp_path, monkeypatch):
    failures = [OSError(errno.ENOSPC, "No space left on device")]

    def fsync(handle):
        if failures and os.path.samestat(os.fstat(handle), pair[1].stat()):
            raise failures.pop()

    os.link(pair[1], tmp_path / "twin.py")
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(UsageError, match="No space left on device; nothing was written"):
        write_all(pair)
    assert [path.read_text() for path in pair] == ["old text", "old text"]


def test_a_read_only_file_is_refused_and_its_repair_is_still_handed_over(fix, write, stale, tmp_path):
    write(stale).chmod(0o444)
    done = fix(None, "--write", "--json", "report.json")
    assert (done.status, done.after) == (2, done.before)
    assert done.err.endswith("gradsan: train.py is read-only; nothing was written\n")
    report = json.loads((tmp_path / "report.json").read_text())
    (repair,) = report["findings"][0]["trials"]["repairs"]
    assert (report["summary"]["written"], repair["status"], repair["diff"]) == (False, "chosen", done.out)

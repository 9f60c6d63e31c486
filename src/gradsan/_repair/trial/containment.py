"""Send what a trial writes, renames or deletes to the overlay. This is never undone: the process is thrown away."""

from __future__ import annotations

import builtins
import errno
import fcntl
import functools
import glob
import io
import os
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Self

from gradsan._repair.trial import landlock
from gradsan._repair.trial.overlay import Overlay
from gradsan._watch import imports

Function = Callable[..., Any]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Functions that open files in compiled code: module, attribute, the path's position and keyword, whether it writes.
_COMPILED = (
    ("torch", "_C.PyTorchFileWriter", 0, "file_name", True),
    ("torch", "_C.PyTorchFileReader", 0, "file_name", False),
    ("torch", "jit.RecursiveScriptModule.save", 1, "f", True),
    ("torch", "jit.ScriptModule.save", 1, "f", True),
    ("torch", "jit.load", 0, "f", False),
    ("torch", "UntypedStorage.from_file", 0, "filename", False),
    ("safetensors", "serialize_file", 1, "filename", True),
    ("safetensors", "safe_open", 0, "filename", False),
    ("sqlite3", "connect", 0, "database", True),
)
# Audited calls that change a file, with the positions of their paths.
_CHANGES = {"os.remove": (0,), "os.rmdir": (0,), "os.mkdir": (0,), "os.truncate": (0,), "os.rename": (0, 1)}
_STARTS = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.spawn"})
_LONGEST_MACOS_PATH = 1024  # MAXPATHLEN: the size of the buffer that F_GETPATH fills


class Containment:
    def __init__(self, scratch: str) -> None:
        self._scratch, self._overlay = scratch, Overlay(scratch)
        self._folders: dict[int, str] = {}  # what the descriptors from `os.open` stand for
        self._local = threading.local()
        self.escapes: set[str] = set()  # what the program did that no overlay can hold

    def install(self) -> None:
        temporary = os.path.join(self._scratch, "tmp")
        os.mkdir(temporary)
        os.environ.update(TMPDIR=temporary, TORCHINDUCTOR_CACHE_DIR=temporary, TRITON_CACHE_DIR=temporary)
        tempfile.tempdir, sys.dont_write_bytecode = None, True
        landlock.allow_writes_only_in([self._scratch, "/dev", "/proc"])
        self._patch(io, "open", self._open)
        builtins.open = io.open
        for names, handler in (
            ("open", self._os_open),
            ("stat access", functools.partial(self._read, True)),
            ("lstat readlink", functools.partial(self._read, False)),
            ("listxattr getxattr chdir", functools.partial(self._read, True)),
            ("chmod chown utime truncate setxattr removexattr", self._change),
            ("mkdir mkfifo", self._create),
            ("remove unlink rmdir", self._remove),
            ("rename replace", self._rename),
            ("symlink link", self._link),
            ("listdir scandir", self._list),
            ("getcwd", lambda real: self._overlay.seen_as(real())),
        ):
            for name in names.split():
                self._patch(os, name, handler)
        for module, dotted, position, keyword, writes in _COMPILED:
            imports.when_imported(module, functools.partial(self._patch_compiled, dotted, position, keyword, writes))
        for kind in (value for value in vars(glob).values() if isinstance(value, type)):
            for name in ("scandir", "lstat"):  # Python 3.13's pathlib goes through a class that took them on import
                if getattr(kind, name, None) is getattr(os, name).__wrapped__:
                    setattr(kind, name, staticmethod(getattr(os, name)))
        imports.when_imported("multiprocessing.spawn", self._note_spawning)
        sys.addaudithook(self._audit)

    def _note_spawning(self, spawn: ModuleType) -> None:
        """A forked worker inherits the overlay. A spawned one, as on macOS, does not, and raises no audit event."""

        def handler(real: Function, name: str) -> Any:
            self.escapes.add("started other programs")
            return real(name)

        self._patch(spawn, "get_preparation_data", handler)

    def _patch(self, owner: object, name: str, handler: Function) -> None:
        if (real := getattr(owner, name, None)) is None:
            return

        def contained(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._local, "busy", False):
                return real(*args, **kwargs)
            self._local.busy = True
            try:
                return handler(real, *args, **kwargs)
            except OSError as error:
                if isinstance(error.filename, str):
                    error.filename = self._overlay.seen_as(error.filename)
                raise
            finally:
                self._local.busy = False

        functools.update_wrapper(contained, real, updated=())
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if real in supported:
                supported.add(contained)
        binds = isinstance(owner, type) and hasattr(real, "__code__")
        setattr(owner, name, contained if binds or not isinstance(owner, type) else staticmethod(contained))

    def _patch_compiled(self, dotted: str, position: int, keyword: str, writes: bool, module: ModuleType) -> None:
        def redirect(value: object) -> object:
            if not isinstance(value, str | os.PathLike) or os.fspath(value) in ("", ":memory:"):
                return value
            if os.fspath(value).startswith("file:"):
                return value
            path = self._path(value)
            return self._overlay.claim(path) if writes else self._overlay.locate(path)

        def handler(real: Function, *args: Any, **kwargs: Any) -> Any:
            args = tuple(redirect(value) if index == position else value for index, value in enumerate(args))
            return real(*args, **{key: redirect(value) if key == keyword else value for key, value in kwargs.items()})

        *parents, name = dotted.split(".")
        self._patch(functools.reduce(lambda owner, part: getattr(owner, part, None), parents, module), name, handler)  # type: ignore[arg-type,return-value]

    def _path(self, given: Any, folder: int | None = None, follow: bool = True) -> str:
        path = os.fsdecode(given)
        if not path:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if not os.path.isabs(path):
            base = os.getcwd() if folder is None else self._folders.get(folder) or _folder_of(folder)
            path = os.path.join(base, path)
        return self._overlay.resolve(path, follow)

    def _place(self, path: str, writes: bool, empties: bool) -> str:
        return self._overlay.claim(path, keep=not empties) if writes else self._overlay.locate(path)

    def _open(self, real: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = not set(mode).isdisjoint("wax+")
        if kwargs.get("opener") is not None:  # it will call `os.open`, which must see the call
            self._local.busy = False
            return real(file, mode, *args, **kwargs)
        if isinstance(file, int) or not (writes or self._overlay.touched):
            return real(file, mode, *args, **kwargs)
        location = self._place(self._path(file), writes, "w" in mode)
        return real(file, mode, *args, **{**kwargs, "opener": lambda _, flags: os.open(location, flags, 0o666)})

    def _os_open(self, real: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        full = self._path(path, dir_fd, follow=not flags & os.O_NOFOLLOW)
        handle = real(self._place(full, bool(flags & _WRITING), bool(flags & os.O_TRUNC)), flags, mode)
        self._folders[handle] = full
        return handle

    def _read(self, follow: bool, real: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, int) or not self._overlay.touched:
            return real(path, *args, **kwargs)
        full = self._path(path, kwargs.pop("dir_fd", None), follow and kwargs.get("follow_symlinks", True))
        return real(self._overlay.locate(full), *args, **kwargs)

    def _change(self, real: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, int):
            return real(path, *args, **kwargs)
        full = self._path(path, kwargs.pop("dir_fd", None), kwargs.get("follow_symlinks", True))
        return real(self._overlay.claim(full), *args, **kwargs)

    def _create(self, real: Function, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        return real(self._overlay.create(self._path(path, dir_fd, follow=False)), *args, **kwargs)

    def _remove(self, real: Function, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._path(path, dir_fd, follow=False), folder=real.__name__ == "rmdir")

    def _rename(self, real: Function, src: Any, dst: Any, **folders: int | None) -> None:
        source = self._path(src, folders.get("src_dir_fd"), follow=False)
        self._overlay.rename(source, self._path(dst, folders.get("dst_dir_fd"), follow=False))

    def _link(self, real: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if real.__name__ == "link":  # to the copy, or a write through the new name would reach the real file
            src = self._overlay.claim(self._path(src, kwargs.get("src_dir_fd")))
        real(src, self._overlay.create(self._path(dst, kwargs.get("dir_fd", kwargs.get("dst_dir_fd")), follow=False)))

    def _list(self, real: Function, path: Any = None) -> Any:
        given = os.curdir if path is None else path
        folder = self._folders.get(given) if isinstance(given, int) else self._path(given)
        if folder is None or self._overlay.is_direct(folder) or not self._overlay.is_changed(folder):
            return real(given if folder is None or isinstance(given, int) or not self._is_linked(given) else folder)
        names: list[Any] = self._overlay.names(folder)
        shown = "" if isinstance(given, int) else os.fspath(given)
        names = [os.fsencode(name) for name in names] if isinstance(shown, bytes) else names
        if real.__name__ == "listdir":
            return names
        return _Entries(
            _Entry(name, os.path.join(shown, name), os.path.join(folder, os.fsdecode(name))) for name in names
        )

    def _is_linked(self, given: Any) -> bool:
        """Whether only the overlay knows the way to this folder."""
        return not os.path.exists(given)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Refuse a change that comes by another door, such as `io.FileIO`, and note what cannot be refused."""
        if event in _STARTS and not getattr(self._local, "busy", False):
            self.escapes.add("started other programs")
        elif event == "socket.connect" and isinstance(arguments[1], tuple):
            self.escapes.add("used the network")
        elif (event in _CHANGES or event == "open") and not getattr(self._local, "busy", False):
            if event == "open" and not arguments[2] & _WRITING:
                return
            for position in _CHANGES.get(event, (0,)):
                path = arguments[position]
                if isinstance(path, int) or self._overlay.is_direct(os.path.abspath(os.fsdecode(path))):
                    continue
                caller = sys._getframe(1)
                if caller.f_code is Containment._open.__code__:
                    continue  # with an opener of the program's, whose `os.open` is redirected
                raise PermissionError(errno.EACCES, "gradsan cannot redirect this write to scratch space", path)


def _folder_of(descriptor: int) -> str:
    """The path of an open folder. On macOS the entries of /dev/fd are not links, so the kernel is asked."""
    if (get_path := getattr(fcntl, "F_GETPATH", None)) is not None:
        return os.fsdecode(fcntl.fcntl(descriptor, get_path, bytes(_LONGEST_MACOS_PATH)).partition(b"\0")[0])
    return os.readlink(f"/dev/fd/{descriptor}")


class _Entry:
    """Stands in for `os.DirEntry`."""

    def __init__(self, name: Any, path: Any, full: str) -> None:
        self.name, self.path, self._full = name, path, full

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._full, follow_symlinks=follow_symlinks)

    def _is(self, test: Callable[[int], bool], follow: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow).st_mode)
        except OSError:
            return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Entries:
    """Stands in for what `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())

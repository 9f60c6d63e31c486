"""Send what a trial writes, renames or deletes to the overlay. This is never undone: the process is thrown away."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import glob
import importlib
import io
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

from gradsan._repair.trial import commands, databases, landlock, refusals
from gradsan._repair.trial.aliases import aliases_of
from gradsan._repair.trial.directory_entries import Entries, Entry
from gradsan._repair.trial.overlay import Overlay
from gradsan._torch import private
from gradsan._watch import imports

Function = Callable[..., Any]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


class _Opener(NamedTuple):
    """A function that opens a file in compiled code, and the position and keyword by which it takes the path."""

    module: str
    attribute: str
    position: int
    keyword: str
    writes: bool


_COMPILED = (
    _Opener("torch", private.FILE_WRITER, 0, "file_name", writes=True),
    _Opener("torch", private.FILE_READER, 0, "file_name", writes=False),
    _Opener("torch", "jit.RecursiveScriptModule.save", 1, "f", writes=True),
    _Opener("torch", "jit.ScriptModule.save", 1, "f", writes=True),
    _Opener("torch", "jit.load", 0, "f", writes=False),
    _Opener("torch", "UntypedStorage.from_file", 0, "filename", writes=False),
    _Opener("safetensors", "serialize_file", 1, "filename", writes=True),
    _Opener("safetensors", "safe_open", 0, "filename", writes=False),
)
_SQLITE_MODULES = ("sqlite3.dbapi2", "sqlite3")  # SQLAlchemy and Django take `connect` from the first.
# These audit events change a file. Each is given with the positions of its paths among the event's arguments.
_CHANGES = {"os.remove": (0,), "os.rmdir": (0,), "os.mkdir": (0,), "os.truncate": (0,), "os.rename": (0, 1)}
# These audit events start another program.
_STARTS = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.spawn"})
_LONGEST_MACOS_PATH = 1024  # MAXPATHLEN: the size of the buffer that F_GETPATH fills


class _Builtin:
    """Stands in for a compiled function. Like that, and unlike a function of Python's, no class makes it a method."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._function.__name__


class Containment:
    def __init__(self, scratch: str) -> None:
        """This runs before the fork, so that one search for aliases serves all trials."""
        self._scratch = scratch
        self._overlay = Overlay(scratch)
        self._folders: dict[int, str] = {}  # what the descriptors from `os.open` stand for
        self._local = threading.local()
        self._process = 0
        self._refused = ""  # the last thing that was refused, which the program may have caught
        self._replacements: dict[object, Function] = {}
        self._aliases = aliases_of((io.open, *(getattr(os, name) for name in self._os_handlers())))
        self.side_effects: set[str] = set()  # what the program did that no overlay can hold
        self.child_script = ""  # the last script of the user's that it gave to a child process

    def _os_handlers(self) -> dict[str, Function]:
        handlers: dict[str, Function] = {
            "open": self._os_open,
            "stat access listxattr getxattr chdir": functools.partial(self._read, True),
            "lstat readlink": functools.partial(self._read, False),
            "chmod chown utime truncate setxattr removexattr": self._change,
            "mkdir mkfifo": self._create,
            "remove unlink rmdir": self._remove,
            "rename replace": self._rename,
            "symlink link": self._link,
            "listdir scandir": self._list,
            "getcwd": lambda real: self._overlay.seen_as(real()),
        }
        return {name: handler for names, handler in handlers.items() for name in names.split() if hasattr(os, name)}

    def install(self) -> None:
        self._process = os.getpid()
        self.redirect_temporary_files()
        sys.dont_write_bytecode = True
        landlock.allow_writes_only_in([self._scratch, "/dev", "/proc"])
        self._patch(io, "open", self._open)
        for name, handler in self._os_handlers().items():
            self._patch(os, name, handler)
        for table, key in self._aliases:
            if isinstance(table.get(key), BuiltinFunctionType):
                table[key] = self._replacements.get(table[key], table[key])
        for module in _SQLITE_MODULES:
            imports.when_imported(module, self._patch_sqlite)
        for opener in _COMPILED:
            imports.when_imported(opener.module, functools.partial(self._patch_compiled, opener))
        _patch_glob()
        imports.when_imported("multiprocessing.spawn", self._note_spawning)
        sys.addaudithook(self._audit)

    def redirect_temporary_files(self) -> None:
        temporary = os.path.join(self._scratch, "tmp")
        os.makedirs(temporary, exist_ok=True)
        os.environ.update(TMPDIR=temporary, TORCHINDUCTOR_CACHE_DIR=temporary, TRITON_CACHE_DIR=temporary)
        tempfile.tempdir = None

    def is_generated(self, path: str) -> bool:
        """Whether the file at this real path is one that the trial has written."""
        with self._unpatched():
            return self._overlay.is_direct(path) or self._overlay.locate(path) != path

    def suspected_cause(self, error: BaseException, output: str) -> str:
        """How containment may have led to the error that ends the program, or nothing."""
        with self._unpatched():
            return self._refused or refusals.suspected_cause(error, output, self._overlay)

    def _patch_sqlite(self, module: ModuleType) -> None:
        self._patch(module, "connect", functools.partial(databases.connect, self._overlay))

    def _note_spawning(self, spawn: ModuleType) -> None:
        """A forked worker inherits the overlay. A spawned one, as on macOS, does not, and raises no audit event."""

        def handler(real: Function, name: str) -> Any:
            self.side_effects.add("started other programs")
            return real(name)

        self._patch(spawn, "get_preparation_data", handler)

    def _is_busy(self) -> bool:
        """Whether this thread is inside a handler, whose own calls must reach the real functions."""
        return getattr(self._local, "busy", False)

    @contextlib.contextmanager
    def _unpatched(self) -> Iterator[None]:
        was_busy = self._is_busy()
        self._local.busy = True
        try:
            yield
        finally:
            self._local.busy = was_busy

    def _patch(self, owner: object, name: str, handler: Function) -> None:
        """Send the calls of a function, if it exists, to a handler that gets the real one as its first argument."""
        real = getattr(owner, name, None)
        if real is None:
            return

        def contained(*args: Any, **kwargs: Any) -> Any:
            if self._is_busy():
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
        replacement: Function = contained
        if not hasattr(real, "__code__"):
            replacement = functools.update_wrapper(_Builtin(contained), real, updated=())
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if real in supported:
                supported.add(replacement)
        self._replacements[real] = replacement
        setattr(owner, name, replacement)

    def _patch_compiled(self, opener: _Opener, module: ModuleType) -> None:
        def redirect(value: object) -> object:
            if not isinstance(value, str | os.PathLike) or not os.fspath(value):
                return value  # It is a buffer.
            return self._place(self._path(value), opener.writes, empties=False)

        def handler(real: Function, *args: Any, **kwargs: Any) -> Any:
            positional = list(args)
            if opener.position < len(positional):
                positional[opener.position] = redirect(positional[opener.position])
            if opener.keyword in kwargs:
                kwargs[opener.keyword] = redirect(kwargs[opener.keyword])
            return real(*positional, **kwargs)

        *parents, name = opener.attribute.split(".")
        owner: object = module
        for parent in parents:
            owner = getattr(owner, parent, None)
        self._patch(owner, name, handler)

    def _path(self, given: Any, folder: int | None = None, follow: bool = True) -> str:
        """The absolute path, with its links resolved. A relative one starts from the open `folder`, if one is given."""
        path = os.fsdecode(given)
        if not path:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if not os.path.isabs(path):
            base = os.getcwd() if folder is None else (self._folders.get(folder) or _folder_of(folder))
            path = os.path.join(base, path)
        return self._overlay.resolve(path, follow)

    def _place(self, path: str, writes: bool, empties: bool) -> str:
        if writes and path.endswith(".py"):
            importlib.invalidate_caches()  # Python goes by the date of the real folder, which stays as it is.
        return self._overlay.claim(path, keep=not empties) if writes else self._overlay.locate(path)

    def _open(self, real: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = not set(mode).isdisjoint("wax+")
        if kwargs.get("opener") is not None:
            # The program's own opener will call `os.open`, which must then redirect it.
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
        if real.__name__ == "link":
            # A hard link must lead to the copy, or a write through the new name would reach the real file.
            src = self._overlay.claim(self._path(src, kwargs.get("src_dir_fd")))
        folder = kwargs.get("dir_fd", kwargs.get("dst_dir_fd"))
        real(src, self._overlay.create(self._path(dst, folder, follow=False)))

    def _list(self, real: Function, path: Any = None) -> Any:
        given = os.curdir if path is None else path
        folder = self._folders.get(given) if isinstance(given, int) else self._path(given)
        if folder is None:
            return real(given)
        if self._overlay.is_direct(folder) or not self._overlay.is_changed(folder):
            # The path as given does not exist if it passes through a link that only the overlay has.
            is_reachable = isinstance(given, int) or os.path.exists(given)
            return real(given if is_reachable else folder)
        names: list[Any] = self._overlay.names(folder)
        shown = "" if isinstance(given, int) else os.fspath(given)
        if isinstance(shown, bytes):
            names = [os.fsencode(name) for name in names]
        if real.__name__ == "listdir":
            return names
        return Entries(
            Entry(name, os.path.join(shown, name), os.path.join(folder, os.fsdecode(name))) for name in names
        )

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Refuse a change that no patched function sees, as by `io.FileIO`, and note what cannot be refused."""
        if event == "socket.connect" and isinstance(arguments[1], tuple):
            self.side_effects.add("used the network")
        elif event == "os.exec" and os.getpid() == self._process:
            self._refuse(refusals.EXEC_REFUSED, arguments[0])
        elif event in _STARTS and not self._is_busy():
            self.side_effects.add("started other programs")
            self.child_script = commands.script_in(arguments) or self.child_script
        elif (event in _CHANGES or event == "open") and not self._is_busy():
            if sys._getframe(1).f_code is Containment._open.__code__:
                return  # The program gave `open` its own opener, whose call of `os.open` is redirected.
            writes = event != "open" or bool(arguments[2] & _WRITING)
            for position in _CHANGES.get(event, (0,)):
                if not isinstance(arguments[position], int):
                    self._check_unpatched_use(arguments[position], writes)

    def _check_unpatched_use(self, given: Any, writes: bool) -> None:
        path = os.path.abspath(os.fsdecode(given))
        if self._overlay.is_direct(path):
            return
        if writes:
            self._refuse(refusals.WRITE_REFUSED, given)
        if self.is_generated(path):
            self._refuse(refusals.READ_REFUSED, given)

    def _refuse(self, message: str, path: Any) -> NoReturn:
        self._refused = f"{message}: {os.fsdecode(path)}"
        raise PermissionError(errno.EACCES, message, path)


def _patch_glob() -> None:
    """In Python 3.13, pathlib goes through a class of `glob` that took `scandir` and `lstat` from `os` on import."""
    classes = [value for value in vars(glob).values() if isinstance(value, type)]
    for owner in classes:
        for name in ("scandir", "lstat"):
            patched = getattr(os, name)
            if getattr(owner, name, None) is patched.__wrapped__:
                setattr(owner, name, patched)


def _folder_of(descriptor: int) -> str:
    """The path of an open folder. On macOS the entries of /dev/fd are not links, so the kernel is asked."""
    get_path = getattr(fcntl, "F_GETPATH", None)
    if get_path is not None:
        return os.fsdecode(fcntl.fcntl(descriptor, get_path, bytes(_LONGEST_MACOS_PATH)).partition(b"\0")[0])
    return os.readlink(f"/dev/fd/{descriptor}")

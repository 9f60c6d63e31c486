"""Compile the backend against the installed torch, once for each state of the sources and each build of torch.

This module must not import torch, because the backend has to be loaded first.
"""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent / "backend"
# The end of the compiler's output holds the error. What comes before it is mostly the chain of includes.
SHOWN_CHARACTERS = 2000


class Unavailable(Exception):
    """The simulated device cannot be had here. The message says why."""


def library():
    """The path of the compiled backend."""
    if sys.platform != "linux":
        raise Unavailable("the simulated device needs Linux")
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    home = _home_of_the_headers(torch_folder)
    if (home / "lib/libtorch_cuda.so").exists() or (home / "lib/libtorch_hip.so").exists():
        raise Unavailable("the simulated device needs a CPU-only build of torch")

    options = _compiler_options(home)
    path = _cache_folder() / f"{_fingerprint(torch_folder, options)}.so"
    if not path.exists():
        _compile_once(path, options)
    return path


def _home_of_the_headers(torch_folder):
    """A wheel keeps torch's headers and libraries inside the package, and conda keeps them in the environment."""
    for folder in (torch_folder, Path(sys.base_prefix)):
        if (folder / "include/c10").is_dir():
            return folder
    raise Unavailable("the simulated device needs torch's C++ headers")


def _cache_folder():
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(caches, "gradsan-simcuda")


def _compiler_options(home):
    # Symbols are hidden so that torch never binds to our copies of its inline functions.
    options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
    options += ["-isystem", str(home / "include")]
    if "AcceleratorError" in (home / "include/c10/util/Exception.h").read_text("utf-8"):
        options.append("-DHAS_ACCELERATOR_ERROR")
    libraries = home / "lib"
    options += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-lc10"]
    # A torch that lacks a symbol should fail the build, which skips the tests, and not each program that loads it.
    options.append("-Wl,--no-undefined")
    return options


def _fingerprint(torch_folder, options):
    digest = hashlib.sha256(repr(options).encode())
    # version.py holds torch's release and commit.
    for file in [torch_folder / "version.py", *sorted(SOURCES.iterdir())]:
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _compile_once(path, options):
    """Of several processes that want the library at once, one compiles it and the others wait."""
    import fcntl  # Windows has none, and must get as far as being told that it needs Linux

    if shutil.which("g++") is None:
        raise Unavailable("the simulated device needs g++")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():
            return
        # The library gets its name only when it is whole, because readers take no lock.
        unfinished = path.with_suffix(".part")
        command = ["g++", SOURCES / "simcuda.cpp", "-o", unfinished, *options]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            errors = done.stderr[-SHOWN_CHARACTERS:]
            raise Unavailable(f"the simulated device does not compile against this torch:\n{errors}")
        unfinished.rename(path)

"""Run programs as `python ARGV` would, each in a fork of one process that has imported torch.

Importing torch takes seconds and a small program a tenth of one. Tests of start-up itself use a real
subprocess instead.

`device` says what the program finds: "cpu" adds nothing, "cuda" is a GPU if there is one and the simulated device
otherwise, and "simulated" is always the simulated device. The program must still put its tensors there.
"""

import atexit
import functools
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

TIME_LIMIT_S = 240
# Where this variable is 1, as in CI, a test that can get no device fails instead of skipping.
REQUIRE_DEVICE = "GRADSAN_REQUIRE_DEVICE"
PRELUDE = "import torch; from torch import nn; import torch.nn.functional as F; torch.manual_seed(0)\n"


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def environment(device="cpu", **extra):
    """In our own tests a fault in gradsan raises."""
    variables = {**os.environ, "GRADSAN_RAISE": "1", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1", **extra}
    if _is_simulated(device):
        import simcuda

        _require_simulation()
        folders = [str(simcuda.SITE)]
        if variables.get("PYTHONPATH"):
            folders.append(variables["PYTHONPATH"])
        variables["PYTHONPATH"] = os.pathsep.join(folders)
    return variables


def fresh(*argv, cwd, device="cpu", **env):
    done = subprocess.run(
        [sys.executable, *map(str, argv)],
        cwd=cwd,
        env=environment(device, **env),
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT_S,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def forked(*argv, cwd, device="cpu", **env):
    # The plain server never initialises CUDA, so its forks can use a real GPU.
    server = _server("simulated" if _is_simulated(device) else "cpu")
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps([list(map(str, argv)), str(cwd), env, scratch]), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        return Outcome(status, *(Path(scratch, name).read_text(errors="replace") for name in ("out", "err")))


# This file is also the server, whose modules every program inherits. So what only the tests need is imported late.


def _is_simulated(device):
    if device == "cuda":
        import torch

        return not torch.cuda.is_available()
    if device not in ("cpu", "simulated"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'simulated', not {device!r}")
    return device == "simulated"


def _require_simulation():
    import pytest

    obstacle = _obstacle_to_simulation()
    if obstacle is None:
        return
    if os.environ.get(REQUIRE_DEVICE) == "1":
        pytest.fail(f"{REQUIRE_DEVICE} is set, but {obstacle}", pytrace=False)
    pytest.skip(obstacle)


@functools.cache
def _obstacle_to_simulation():
    """Why there can be no simulated device, or None. It is cached so that a build that fails is tried only once."""
    from simcuda import build

    try:
        build.library()
    except build.Unavailable as obstacle:
        return str(obstacle)
    return None


@functools.cache
def _server(device):
    pipe = subprocess.PIPE
    server = subprocess.Popen([sys.executable, __file__], stdin=pipe, stdout=pipe, text=True, env=environment(device))
    atexit.register(server.communicate)
    return server


def _become(argv, cwd, env, scratch):
    signal.alarm(TIME_LIMIT_S)
    atexit._clear()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(os.path.join(scratch, name), os.O_WRONLY | os.O_CREAT), stream)
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[0] = cwd
    try:
        if argv[0] == "-m":
            sys.argv = argv[1:]
            runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = argv
            runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")
    except SystemExit as ending:
        return ending.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
    return 0


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401  the first optimizer would import it in every fork

    for request in sys.stdin:
        if (child := os.fork()) == 0:
            code = 1
            try:
                code = _become(*json.loads(request))
            finally:
                os._exit(code)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)

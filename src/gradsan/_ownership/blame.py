"""Whose is an exception that surfaces in our code: ours, or the program's?

Most are faults of ours, which must never reach the program. Two sorts are the program's, and must always reach it:

- An interruption. Python runs a signal handler in whatever code is running, and a time limit may be enforced by a trace
  function, or by another thread that plants an exception in this one.
- A failure of the device. A kernel runs asynchronously, and its error is raised by the next call that waits.
"""

from __future__ import annotations

import inspect
import signal
import sys
from traceback import walk_tb
from types import CodeType, FrameType

from gradsan._errors import UsageError
from gradsan._ownership.code import is_ours

# The packages that our code calls while the program runs. An exception of any other's class cannot be of our making.
_CALLED_PACKAGES = sys.stdlib_module_names | {"gradsan", "torch", "numpy", "rich"}
# How a device's runtime reports a failed kernel. CUDA's and HIP's errors are sticky: every later call repeats them.
_RUNTIME_ERRORS = ("CUDA error", "CUDA driver error", "HIP error", "Native API failed", "UR backend failed")
# Errors of the runtime that a read of ours can cause by itself.
_PROVOKED_ERRORS = ("out of memory", "captur")
# Errors of memory, and of the libraries for kernels and for communication.
_LIBRARY_ERRORS = (
    "out of memory",
    "can't allocate memory",
    "cuDNN error",
    "cuDNN Frontend error",
    "CUDNN_STATUS_",
    "Unable to find a valid cuDNN algorithm",
    "unable to find an engine to execute this computation",
    "CUBLAS_STATUS_",
    "cuFFT error",
    "cusolver error",
    "CUSPARSE_STATUS_",
    "Triton Error",
    "HIPBLAS_STATUS_",
    "MIOpen",
    "miopenStatus",
    "NCCL",
    "RCCL",
    "gloo",
)


def is_the_programs(error: BaseException) -> bool:
    """Ask this in each `except` of code that runs within the program, since an interruption can be of any class."""
    return is_interruption(error) or is_device_failure(error)


def raise_if_mistaken(complaint: OSError | UsageError) -> None:
    """Raise the interruption, if our code for files has taken one for the disk's error: TimeoutError is an OSError."""
    original = complaint.__context__ if isinstance(complaint, UsageError) else complaint
    if isinstance(original, OSError) and is_interruption(original):
        raise original from None


def is_interruption(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, TimeoutError):
        return True  # we neither exit nor wait for anything
    if str(type(error).__module__).partition(".")[0] not in _CALLED_PACKAGES:
        return True
    return was_raised_by_a_handler(error)


def was_raised_by_a_handler(error: BaseException) -> bool:
    """Whether the exception came out of a signal handler or a trace function."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__) if not is_ours(frame.f_code)]
    if not frames:
        return False
    installed = _installed_handlers()
    return any(frame.f_code in installed or _was_given_its_caller(frame) for frame in frames)


def is_device_failure(error: BaseException) -> bool:
    """Whether a kernel of the program's has failed."""
    if not isinstance(error, RuntimeError):
        return False
    headline = str(error).partition("\n")[0]
    return _is_from_the_runtime(error) and not any(words in headline for words in _PROVOKED_ERRORS)


def is_below_autograd(error: BaseException) -> bool:
    """Whether the device, its memory or one of its libraries has failed, which says nothing about the graph."""
    return _is_from_the_runtime(error) or any(words in str(error) for words in _LIBRARY_ERRORS)


def _is_from_the_runtime(error: BaseException) -> bool:
    return type(error).__name__ == "AcceleratorError" or any(words in str(error) for words in _RUNTIME_ERRORS)


def _installed_handlers() -> list[CodeType]:
    codes = []
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        if inspect.isfunction(handler) or inspect.ismethod(handler):
            codes.append(handler.__code__)
    return codes


def _was_given_its_caller(frame: FrameType) -> bool:
    """Python hands a signal handler, or a trace function, the frame that it interrupts.

    This recognises a handler that has uninstalled itself, or that is an object or a `partial`.
    """
    code = frame.f_code
    if frame.f_back is None or not code.co_flags & inspect.CO_OPTIMIZED or not _has_finished(frame):
        return False
    named = code.co_varnames[: code.co_argcount]
    arguments = [frame.f_locals.get(name) for name in named]
    if code.co_flags & inspect.CO_VARARGS:
        rest = frame.f_locals.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        if type(rest) is tuple:
            arguments += rest
    return any(argument is frame.f_back for argument in arguments)


def _has_finished(frame: FrameType) -> bool:
    """Before Python 3.13, reading the variables of a running frame would keep their values alive."""
    running: FrameType | None = sys._getframe()
    while running is not None:
        if running is frame:
            return False
        running = running.f_back
    return True

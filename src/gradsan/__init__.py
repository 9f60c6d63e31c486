"""A sanitizer for PyTorch's autograd.

The names in `__all__` are the whole public interface. Each is loaded when first used, so importing
gradsan does not import torch.

PYTEST_DONT_REWRITE: the package is also a pytest plug-in, and may be imported before pytest starts.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gradsan._api import Watcher, install, watch
    from gradsan._findings import Event, Finding, Fix, Place
    from gradsan._inspect.describe import describe
    from gradsan._inspect.description import Description
    from gradsan._inspect.trace import trace
    from gradsan._inspect.traces import Trace
    from gradsan._primitives.dataset import LinearizedDataset
    from gradsan._primitives.keep import keep
    from gradsan._primitives.linearize import linearize
    from gradsan._primitives.nests import detach
    from gradsan._primitives.tbptt import tbptt

__version__ = "0.2.0"

__all__ = [
    "Description",
    "Event",
    "Finding",
    "Fix",
    "LinearizedDataset",
    "Place",
    "Trace",
    "Watcher",
    "describe",
    "detach",
    "install",
    "keep",
    "linearize",
    "tbptt",
    "trace",
    "watch",
]

_HOMES = {
    "_api": ("Watcher", "install", "watch"),
    "_findings": ("Event", "Finding", "Fix", "Place"),
    "_inspect.describe": ("describe",),
    "_inspect.description": ("Description",),
    "_inspect.trace": ("trace",),
    "_inspect.traces": ("Trace",),
    "_integrations.ipython": ("load_ipython_extension", "unload_ipython_extension"),
    "_primitives.dataset": ("LinearizedDataset",),
    "_primitives.keep": ("keep",),
    "_primitives.linearize": ("linearize",),
    "_primitives.nests": ("detach",),
    "_primitives.tbptt": ("tbptt",),
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = value = getattr(importlib.import_module(f"gradsan.{home}"), name)
            return value
    raise AttributeError(f"module 'gradsan' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

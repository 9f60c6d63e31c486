"""A sanitizer for PyTorch's autograd.

The names in `__all__` are the whole public interface. Each is loaded when first used, so importing
gradsan does not import torch.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gradsan._findings import Event, Finding, Fix, Place

__version__ = "0.1.0"

__all__ = ["Event", "Finding", "Fix", "Place"]

_HOMES = {
    "_findings": ("Event", "Finding", "Fix", "Place"),
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = value = getattr(importlib.import_module(f"gradsan.{home}"), name)
            return value
    raise AttributeError(f"module 'gradsan' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

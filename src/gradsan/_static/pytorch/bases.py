"""The libraries' base classes that are modelled. Each is known by the dotted name under which it was imported.

The library is part of the test, since the program may give a class of its own any name.
"""

from __future__ import annotations

_LIGHTNING = ("lightning.", "pytorch_lightning.")
_TRANSFORMERS = ("transformers.", "trl.", "sentence_transformers.")
_PLAIN_PYTHON = ("builtins.object", "abc.ABC", "typing.Generic", "typing.Protocol", "typing_extensions.Protocol")


def is_lightning(base: str) -> bool:
    return base.startswith(_LIGHTNING) and base.endswith(".LightningModule")


def is_trainer(base: str) -> bool:
    return base.startswith(_TRANSFORMERS) and base.endswith("Trainer")


def is_module(base: str) -> bool:
    is_pretrained = base.startswith(_TRANSFORMERS) and base.endswith("PreTrainedModel")
    return base.startswith("torch.nn.") or _is_plain_module(base) or is_lightning(base) or is_pretrained


def is_autograd_function(base: str) -> bool:
    return base.startswith("torch.autograd.") and base.endswith("Function")


def is_named_tuple(base: str) -> bool:
    return base in ("typing.NamedTuple", "typing_extensions.NamedTuple")


def is_transparent(base: str) -> bool:
    """Whether the base adds no members that matter, or only ones that are modelled."""
    is_data_set = base.startswith("torch.utils.data.") and base.endswith("Dataset")
    return base in _PLAIN_PYTHON or is_named_tuple(base) or is_data_set or _is_plain_module(base)


def _is_plain_module(base: str) -> bool:
    return base.startswith("torch.") and base.endswith("Module")

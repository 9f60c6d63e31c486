"""The file that a LinearizedDataset is saved in: only what `torch.load(weights_only=True)` accepts.

    {"format": "gradsan.linearize", "version": 1, "samples": [{"tensors", "links", "nest"}, ...]}

`tensors` lists a sample's tensors as (tensor, requires_grad). A link is (output, inputs, values, columns,
offsets): places in that list, and the fields of a `Table`. `nest` is (kind, ...) as `_encoded` writes it.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gradsan._primitives import files, linear, nests
from gradsan._primitives.tables import Stack, Table

FORMAT = "gradsan.linearize"
VERSION = 1

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_VALUES = (type(None), bool, int, float, str)


def packed(samples: list[tuple[Any, list[tuple[Tensor, linear.Link]]]]) -> dict[str, Any]:
    stored = []
    for sample, links in samples:
        tensors = nests.tensors(sample)
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        rows = []
        for output, link in links:
            table = _narrowed(link.jacobian.table(), output.dtype)
            inputs = [places[id(tensor)] for tensor in link.inputs]
            rows.append((places[id(output)], inputs, table.values, table.columns, table.offsets))
        plain = [(tensor.detach(), tensor.requires_grad) for tensor in tensors]
        stored.append({"tensors": plain, "links": rows, "nest": _encoded(sample, places)})
    return {"format": FORMAT, "version": VERSION, "samples": stored}


def _narrowed(table: Table, dtype: torch.dtype) -> Table:
    """A file holds a Jacobian in the dtype of its features. In memory, that of float16 features may be wider."""
    if table.values.dtype == dtype:
        return table
    limits = torch.finfo(dtype)
    by_block = table.largest_by_block()
    by_input = by_block.new_zeros(int(table.columns.max()) + 1 if len(by_block) else 0)
    by_input.scatter_reduce_(0, table.columns, by_block, "amax")
    sizes = torch.cat([by_input, table.largest_by_output().view(-1)])
    sizes = sizes[sizes > 0]
    if (sizes > limits.max).any() or (sizes < limits.tiny * limits.eps).any():
        raise ValueError(
            f"cannot save features in {dtype}, since that cannot hold their derivatives: save "
            "`dataset.to(torch.float32)`"
        )
    return table.to(None, dtype)


def unpacked(stored: dict[str, Any]) -> list[Any]:
    samples = []
    for sample in stored["samples"]:
        tensors = [tensor.detach().requires_grad_(wanted) for tensor, wanted in sample["tensors"]]
        for output, places, *fields in sample["links"]:
            inputs, table = [tensors[place] for place in places], Table(*fields)
            size = sum(tensor.numel() for tensor in inputs)
            if not _fits(table, tensors[output], size):
                raise ValueError("a stored Jacobian does not fit its features and inputs: the file is damaged")
            tensors[output] = linear.attached(tensors[output].detach(), inputs, Stack([table]))
        samples.append(_decoded(sample["nest"], tensors))
    return samples


def _fits(table: Table, output: Tensor, inputs: int) -> bool:
    """The kernels trust their indices, so those from a file are checked."""
    values, columns, offsets = table.values, table.columns, table.offsets
    return bool(
        (values.dim(), columns.dim(), offsets.dim()) == (2, 1, 1)
        and (values.dtype, columns.dtype, offsets.dtype) == (output.dtype, torch.int64, torch.int64)
        and values.shape[1] > 0
        and table.size == output.numel()
        and offsets[0] == 0
        and offsets[-1] == len(values) == len(columns)
        and (offsets.diff() >= 0).all()
        and ((columns >= 0) & (columns < inputs)).all()
    )


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _encoded(item: Any, places: dict[int, int]) -> tuple[Any, ...]:
    kind = type(item)
    if isinstance(item, Tensor):
        return "tensor", places[id(item)]
    if kind in _VALUES:
        return "value", item
    if kind in _SEQUENCES.values():
        return kind.__name__, [_encoded(part, places) for part in item]
    if kind in _MAPPINGS.values():
        return kind.__name__, [(_encoded(key, places), _encoded(part, places)) for key, part in item.items()]
    if _is_named_tuple(kind) or dataclasses.is_dataclass(kind) or kind is SimpleNamespace:
        if "<locals>" in kind.__qualname__:
            raise TypeError(f"cannot save a {kind.__name__}: define it outside any function, so that load can find it")
        fields = item._asdict() if _is_named_tuple(kind) else nests.attributes(item)
        return "record", kind.__module__, kind.__qualname__, {name: _encoded(fields[name], places) for name in fields}
    raise TypeError(
        f"cannot save a sample that holds a {kind.__name__}. Samples may hold tensors, numbers, strings and None, in "
        "tuples, lists, dicts, named tuples and dataclasses"
    )


def _decoded(code: tuple[Any, ...], tensors: list[Tensor]) -> Any:
    match code:
        case "tensor", place:
            return tensors[place]
        case "value", value:
            return value
        case kind, parts if kind in _SEQUENCES:
            return _SEQUENCES[kind](_decoded(part, tensors) for part in parts)
        case kind, pairs if kind in _MAPPINGS:
            return _MAPPINGS[kind]((_decoded(key, tensors), _decoded(part, tensors)) for key, part in pairs)
        case "record", module, name, fields:
            return _record(module, name, {field: _decoded(part, tensors) for field, part in fields.items()})
    raise ValueError("a stored sample has a part of unknown kind: the file is damaged")


def _record(module: str, name: str, fields: dict[str, Any]) -> Any:
    """An instance of a class that the program has already imported, made without calling the class."""
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    if kind is SimpleNamespace:
        return SimpleNamespace(**fields)
    if isinstance(kind, type) and _is_named_tuple(kind) and set(kind._fields) == set(fields):  # type: ignore[attr-defined]
        return tuple.__new__(kind, [fields[field] for field in kind._fields])  # type: ignore[attr-defined]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        record = object.__new__(kind)
        for field, value in fields.items():
            object.__setattr__(record, field, value)
        return record
    raise ValueError(
        f"the samples hold a `{module}.{name}` with the fields {', '.join(fields)}: import or define it before loading"
    )


def read(path: str | os.PathLike[str], device: torch.device) -> dict[str, Any]:
    """The contents of a file of this format, ready for `unpacked`."""
    stored = files.read(path, device)
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise files.unreadable(path)
    if stored.get("version") != VERSION:
        raise ValueError(
            f"{os.fspath(path)} has version {stored.get('version')} of the format, and this gradsan reads "
            f"version {VERSION}: update gradsan"
        )
    return stored

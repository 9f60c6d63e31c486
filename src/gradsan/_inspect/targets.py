"""What `trace` is asked about, as named tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from gradsan._inspect.names import Names
from gradsan._watch import tensors

Wrt = Tensor | nn.Module | Mapping[str, Tensor | nn.Module] | Iterable[Tensor | nn.Module | tuple[str, Tensor]]


def named_targets(wrt: Wrt, names: Names) -> dict[str, Tensor]:
    """Each tensor once, under a name of its own."""
    once: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in _pairs(wrt, names):
        once.setdefault(id(tensor), (name, tensor))
    if not once:
        raise ValueError("gradsan.trace found no tensor in `wrt`: it is empty, used up, or a module without parameters")
    seen: Counter[str] = Counter()
    targets = {}
    for name, tensor in once.values():
        seen[name] += 1
        targets[name if seen[name] == 1 else f"{name} ({seen[name]})"] = tensor
    return targets


def _pairs(wrt: Wrt, names: Names) -> Iterator[tuple[str, Tensor]]:
    if isinstance(wrt, nn.Module):
        yield from wrt.named_parameters()
        return
    if isinstance(wrt, Tensor):
        yield names.of(wrt) or "wrt", wrt
        return
    if isinstance(wrt, str | bytes) or not isinstance(wrt, Iterable):
        raise TypeError(f"gradsan.trace takes tensors or modules as `wrt`, not {type(wrt).__name__}")
    items: Iterable[object] = wrt.items() if isinstance(wrt, Mapping) else wrt
    for index, item in enumerate(items):
        if type(item) is tuple and len(item) == 2 and not tensors.is_tensor(item[0]):
            name = str(item[0])
            value = item[1]
        else:
            name = names.of(item) or f"wrt[{index}]"
            value = item
        if isinstance(value, nn.Module):
            yield from value.named_parameters(prefix=name)
        elif isinstance(value, Tensor):
            yield name, value
        else:
            raise TypeError(f"gradsan.trace takes tensors or modules as `wrt`, and found {type(value).__name__} in it")

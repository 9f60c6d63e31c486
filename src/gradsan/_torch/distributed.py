"""The private names of DDP and FSDP2. Where one is absent, its fault goes unexplained."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from gradsan._ownership import blame

DDP_PREPARE = "_pre_forward"  # raises while DDP still waits for gradients
DDP_SYNC = "_sync_buffers"  # overwrites the buffers where no mode can see it


def reduced_parameters(ddp: Any) -> list[tuple[str, Tensor]]:
    """The parameters that DDP averages, in the order by which its errors number them."""
    ignored = getattr(ddp, "parameters_to_ignore", ())
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in ddp.module.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad and f"{prefix}.{name}" not in ignored:
                found.setdefault(id(parameter), (f"{prefix}.{name}".lstrip("."), parameter))
    return list(found.values())


def collectives(ddp: Any) -> int | None:
    """How many the ranks of this DDP have begun. None if it is gone, or reduces in a way of the program's own."""
    if ddp is None or getattr(ddp, "_comm_hooks", None) or getattr(ddp, "_use_python_reducer", False):
        return None
    try:
        return int(ddp.process_group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError) as error:  # a backend that does not count
        if blame.is_the_programs(error):
            raise
        return None


def _module_states() -> Any:
    return getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})


def may_shard() -> bool:
    return bool(_module_states())


def fsdp_parameters() -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter under FSDP2 that has been used: its shard, and the whole tensor that is gathered for it."""
    for reference in list(_module_states().values()):
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for parameter in (parameter for group in groups for parameter in getattr(group, "fsdp_params", ())):
            shard, whole = getattr(parameter, "sharded_param", None), getattr(parameter, "_unsharded_param", None)
            if shard is not None and whole is not None:
                yield shard, whole

"""Give every trial the same random state, also where the program takes its seed from the clock or the system."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from gradsan._watch import imports

_SEED = 20_180_207  # Any fixed number would do.
_SEED_BITS = 31  # Every library accepts a seed of this size.


def fix_seeds(earlier: Sequence[object], given: list[object]) -> None:
    """Seed everything. Seeds that the program gives are noted in `given`, and replaced by the `earlier` run's."""
    entropy = random.Random(_SEED)

    def replaying(real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def seed(*args: Any, **kwargs: Any) -> Any:
            value = args[0] if args else next(iter(kwargs.values()), None)
            is_plain = value is None or type(value) in (int, float)
            if len(args) + len(kwargs) > 1 or not is_plain:
                return real(*args, **kwargs)
            if len(given) < len(earlier):
                value = earlier[len(given)]
            if value is None:
                value = entropy.getrandbits(_SEED_BITS)
            given.append(value)
            return real(value)

        return seed

    def seed_numpy(module: ModuleType) -> None:
        module.seed(_SEED)
        for name in ("seed", "default_rng"):
            setattr(module, name, replaying(getattr(module, name)))
        # NumPy draws from here whenever a generator is made without a seed.
        vars(sys.modules["numpy.random.bit_generator"])["randbits"] = random.Random(_SEED).getrandbits

    random.seed(_SEED)
    torch.manual_seed(_SEED)
    manual_seed = replaying(torch.manual_seed)

    def seed_torch() -> int:
        return int(manual_seed().initial_seed())

    vars(random)["seed"] = replaying(random.seed)
    vars(torch).update(manual_seed=manual_seed, seed=seed_torch)
    imports.when_imported("numpy.random", seed_numpy)

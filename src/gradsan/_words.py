"""Small pieces of wording that every part shares."""

from __future__ import annotations

from collections.abc import Sequence


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Sequence[str], most: int = 3) -> str:
    """`a, b and c`, or `a, b, c and 4 more`."""
    parts = list(items) if len(items) <= most + 1 else [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def quoted(names: Sequence[str], most: int = 3) -> str:
    return listed([f"`{name}`" for name in names], most)


def size(nbytes: float) -> str:
    if nbytes < 1000:
        return counted(round(nbytes), "byte")
    for unit in ("kB", "MB", "GB"):
        nbytes /= 1000
        if nbytes < 1000 or unit == "GB":
            break
    return f"{nbytes:.1f} {unit}"


def percent(share: float) -> str:
    """`0.03%`, `4.6%` or `119%`."""
    if share < 1e-5:
        return "0.001%"
    return f"{100 * share:.2g}%" if share < 0.1 else f"{100 * share:,.0f}%"

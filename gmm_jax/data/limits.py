"""Limits on a request, checked before any long work."""

__lazy_modules__ = ["psutil"]

import contextlib
import math
import numbers
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

LIMITS = {
    "rows": 10**11,
    "columns": 2**14,
    "components": 2**14,
    "seeds": 10**5,
    "passes": 10**7,
    "samples": 10**9,
}


def count(name: str, value: Any, limit: str | None = None, least: int = 1) -> int:
    """``value`` as a whole number from ``least`` to its limit."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}")
    if limit and int(value) > LIMITS[limit]:
        raise ValueError(f"{int(value):,} {limit} is past the limit of {LIMITS[limit]:,}")
    return int(value)


def number(name: str, value: Any, least: float = 0, strictly: bool = False) -> float:
    real = isinstance(value, numbers.Real) and math.isfinite(value)
    if not real or value < least or (strictly and value == least):
        bound = "above" if strictly else "of at least"
        raise ValueError(f"{name} must be a number {bound} {least:g}, not {value!r}")
    return float(value)


def instance(name: str, value: Any, *kinds: type) -> None:
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"{name} must be a {wanted}, not {type(value).__name__}")


def _group_caps() -> Iterator[int]:
    """The memory limits of this process's control group and its parents, as Slurm sets them."""
    with contextlib.suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().split("::/")[-1].strip())
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):
                yield int(Path("/sys/fs/cgroup", folder, "memory.max").read_text())


def free_memory() -> int:
    """Bytes that this process can still take, under the machine's, a container's or its own cap."""
    process = psutil.Process()
    free = [psutil.virtual_memory().available]
    free += [cap - process.memory_info().rss for cap in _group_caps()]
    if hasattr(process, "rlimit"):
        for cap, used in [(psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")]:
            if (most := process.rlimit(cap)[0]) != psutil.RLIM_INFINITY:
                free.append(most - getattr(process.memory_info(), used))
    return max(min(free), 0)


def need_memory(size: float, what: str, advice: str) -> None:
    if size > 2**26 and size > (free := free_memory()):
        raise ValueError(
            f"{what} would need about {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB "
            f"is free. {advice}"
        )

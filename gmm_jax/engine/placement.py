"""Keep work on the CPU where a GPU would be the slower."""

from contextlib import AbstractContextManager
from typing import Any

import jax

from gmm_jax.core import device

# What a GPU takes however little there is to do, in estimated seconds of the CPU: for a step of a
# long run, and for work that comes back to the host after a few.
LAUNCHING, VISITING = 3e-4, 1e-2


def placed(seconds: float = 0, long_run: bool = False) -> AbstractContextManager[Any]:
    """The `jax.default_device` for a step that takes the CPU so long. A caller's choice stands."""
    free = device.chosen() is None and device.platform() == "gpu" and jax.process_count() == 1
    small = seconds < (LAUNCHING if long_run else VISITING)
    return jax.default_device("cpu" if free and small and _has_cpu() else device.chosen())


def _has_cpu() -> bool:
    return "cpu" in (jax.config.values["jax_platforms"] or "cpu").split(",")

"""Which devices programs are made for: JAX's own choice, or that of `jax.default_device`."""

from typing import Any

import jax


def chosen() -> Any:
    """This thread's `jax.default_device`: a device, the name of a platform, or None."""
    return jax.default_device.value


def platform() -> str:
    return getattr(chosen(), "platform", chosen()) or jax.default_backend()


def devices() -> list[Any]:
    """Those that this process may share rows among."""
    return [chosen()] if hasattr(chosen(), "platform") else jax.local_devices(backend=chosen())


def on_cpu() -> bool:
    return platform() == "cpu"


def has_float64() -> bool:
    """TPUs have none that is fast."""
    return platform() != "tpu"

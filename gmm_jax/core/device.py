"""Which kind of device programs are made for."""

import jax


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def has_float64() -> bool:
    """TPUs have none that is fast."""
    return jax.default_backend() != "tpu"

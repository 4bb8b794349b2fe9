"""Keep NumPy's float64 whole in eager calls, where JAX would cut it to float32 unasked."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gmm_jax.core.device import has_float64

P = ParamSpec("P")
R = TypeVar("R")
_constant = jax.jit(lambda: 0)


def _as_array(leaf: Any) -> Any:
    if hasattr(leaf, "params"):
        raise ValueError(f"expected Params, not a {type(leaf).__name__}: pass its .params")
    return leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf


def _would_be_cut(arguments: Any) -> bool:
    leaves = jax.tree.leaves(arguments)
    on_device = [a for a in leaves if isinstance(a, jax.Array)]
    return (
        jnp.result_type(float) != np.float64
        and any(isinstance(a, np.ndarray) and a.dtype == np.float64 for a in leaves)
        and not any(jnp.issubdtype(a.dtype, jnp.floating) for a in on_device)
        # Switching x64 on is not safe inside a trace.
        and not any(isinstance(a, jax.core.Tracer) for a in (*on_device, _constant()))
        and has_float64()
    )


def keeps_float64(function: Callable[P, R]) -> Callable[P, R]:
    """With x64 off, a call on NumPy float64 alone computes in float64 and returns NumPy."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        args, kwargs = jax.tree.map(_as_array, (args, kwargs))
        if not _would_be_cut((args, kwargs)):
            return function(*args, **kwargs)
        with jax.enable_x64():
            return jax.device_get(function(*args, **kwargs))

    return call

"""The door of the pure layer: check the arguments, and keep NumPy's float64 whole."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gmm_jax.core.device import has_float64
from gmm_jax.core.params import Params
from gmm_jax.core.promotion import usual_promotion

_constant = jax.jit(lambda: 0)


def _as_array(leaf: Any) -> Any:
    return leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf


def _check(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        hint = ": pass its .params" * (kind is Params and hasattr(value, "params"))
        raise ValueError(f"{name} must be {kind.__name__}, not {type(value).__name__}{hint}")
    params: Any = getattr(value, "params", value)
    logits, means, scales = map(np.shape, (params.logits, params.means, params.scales))
    k, dims = means if len(means) == 2 else (None, None)
    if logits != (k,) or scales not in [(k, dims), (k, dims, dims), (1, dims, dims)]:
        raise ValueError(
            "expected logits (K,), means (K, D) and scales (K, D, D), (1, D, D) or (K, D), but the "
            f"shapes are {logits}, {means}, {scales}. For a stack of mixtures, use jax.vmap."
        )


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


def public[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """With x64 off, a call on NumPy float64 alone computes in float64 and returns NumPy."""
    parameters = inspect.signature(function).parameters
    kinds = {name: p.annotation for name, p in parameters.items() if name in ("params", "stats")}

    @functools.wraps(function)
    @usual_promotion()
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        for name, value in (*zip(parameters, args, strict=False), *kwargs.items()):
            if name in kinds:
                _check(name, value, kinds[name])
        args, kwargs = jax.tree.map(_as_array, (args, kwargs))
        if not _would_be_cut((args, kwargs)):
            return function(*args, **kwargs)
        with jax.enable_x64():
            return jax.device_get(function(*args, **kwargs))

    return call

"""A mixture as a distribution: draw from it, marginalise it, condition it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from gmm_jax.core import factors
from gmm_jax.core.door import public
from gmm_jax.core.factors import Factors
from gmm_jax.core.kernels import Gaussians
from gmm_jax.core.params import Params


@public
@partial(jax.jit, static_argnames="n")
def sample(
    params: Params, key: PRNGKeyArray, n: int
) -> tuple[Float[Array, "n dims"], Int[Array, " n"]]:
    """Draw ``n`` points, each by first drawing its component. Returns points and components."""
    if jnp.issubdtype(key.dtype, jnp.signedinteger):
        raise ValueError("key must be a JAX random key, such as jax.random.key(0)")
    # Sixteen bits cannot hold the running sum of the weights.
    dtype = jnp.result_type(*jax.tree.leaves(params), jnp.float32)
    params = jax.tree.map(lambda a: a.astype(dtype), params)
    which, where = jax.random.split(key)
    labels = jax.random.choice(which, len(params.logits), (n,), p=params.weights)
    noise = jax.random.normal(where, (n, params.means.shape[1]), params.means.dtype)
    scales = factors.lower(params.scales)

    def place(pair: tuple[Array, Array]) -> Array:
        label, z = pair
        scale = scales[label % len(scales)]
        return params.means[label] + (scale * z if scale.ndim == 1 else (scale * z).sum(-1))

    # In batches, so that no array of n matrices is ever held. With only one, XLA would make each
    # normal number again for every column that it goes into.
    rows = max(min(2**20 // scales[0].size, n // 2), 1)
    return lax.map(place, (labels, noise), batch_size=rows), labels


def _positions(params: Params, columns: Any) -> tuple[int, ...]:
    dims = params.means.shape[-1]
    asked = np.atleast_1d(np.asarray(columns))
    if (
        asked.dtype.kind not in "iu"
        or asked.ndim != 1
        or not np.all((-dims <= asked) & (asked < dims))
    ):
        raise ValueError(f"columns must be positions from 0 to {dims - 1}, not {columns!r}")
    if len(set(asked % dims)) < len(asked):
        raise ValueError(f"columns {columns!r} name a column twice")
    return tuple((asked % dims).tolist())


def _reordered(params: Params, order: tuple[int, ...]) -> Factors:
    """The factors of the covariances over the columns in ``order``."""
    rows = factors.lower(params.scales)[:, np.array(order)]
    return rows if factors.is_diagonal(rows) else factors.root(factors.square(rows))


@public
def marginal(params: Params, columns: int | Sequence[int]) -> Params:
    """The mixture over the columns at these positions, in that order."""
    return _marginal(params, _positions(params, columns))


@partial(jax.jit, static_argnums=1)
def _marginal(params: Params, kept: tuple[int, ...]) -> Params:
    return Params(params.logits, params.means[:, np.array(kept)], _reordered(params, kept))


@public
def condition(
    params: Params, columns: int | Sequence[int], values: Float[ArrayLike, " given"] | Any
) -> Params:
    """The mixture over the other columns, given that these hold ``values``."""
    given, values = _positions(params, columns), jnp.atleast_1d(jnp.asarray(values))
    if values.shape != (len(given),):
        raise ValueError(
            f"expected {len(given)} values, but the shape is {values.shape}; use jax.vmap for many"
        )
    if len(given) == params.means.shape[-1]:
        raise ValueError("conditioning on every column leaves none")
    return _condition(params, given, values)


@partial(jax.jit, static_argnums=1)
def _condition(params: Params, given: tuple[int, ...], values: Array) -> Params:
    m, rest = len(given), tuple(j for j in range(params.means.shape[1]) if j not in given)
    scales, means = _reordered(params, given + rest), params.means[:, np.array(rest)]
    diagonal = factors.is_diagonal(scales)
    seen = scales[:, :m] if diagonal else scales[:, :m, :m]
    g = Gaussians.of(Params(params.logits, params.means[:, np.array(given)], seen))
    z = factors.apply(g.whitening, values - g.centres)
    logits = jax.nn.log_softmax(g.constants - (z**2).sum(-1) / 2)
    if diagonal:
        return Params(logits, means, scales[:, m:])
    return Params(logits, means + factors.apply(scales[:, m:, :m], z), scales[:, m:, m:])

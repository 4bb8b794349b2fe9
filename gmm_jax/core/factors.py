"""Algebra on covariance factors in any of their three layouts.

A factor, a covariance or a scatter is stored as (K, D, D), as (1, D, D) when every component
shares it, or as (K, D) when it is diagonal. Code that goes through these functions serves all.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from gmm_jax.core import linalg

type Factors = Float[Array, "#components dims *dims"]
type Vectors = Float[Array, "components dims"]


def is_diagonal(a: Factors) -> bool:
    return a.ndim == 2


def each(values: Array, like: Array) -> Array:
    """One value a component, shaped to broadcast against ``like``."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def total(a: Array) -> Float[Array, " components"]:
    """The sum of each component's entries."""
    return a.sum(tuple(range(1, a.ndim)))


def pool(a: Array, like: Factors) -> Array:
    """Add up the components' terms if they share one factor."""
    return a.sum(0, keepdims=True) if len(like) == 1 else a


def diagonal(a: Factors) -> Vectors:
    return a if is_diagonal(a) else linalg.diagonal(a)


def from_diagonal(values: Array, like: Factors) -> Factors:
    """``values`` in the layout of ``like``, which they may have already."""
    if values.ndim == like.ndim:
        return values
    return values[..., None] * jnp.eye(like.shape[-1], dtype=like.dtype)


def identity(like: Factors) -> Factors:
    return from_diagonal(jnp.ones(like.shape[:2], like.dtype), like)


def transpose(a: Factors) -> Factors:
    return a if is_diagonal(a) else a.mT


def lower(a: Factors) -> Factors:
    return a if is_diagonal(a) else jnp.tril(a)


def times(a: Factors, b: Factors) -> Factors:
    return a * b if is_diagonal(a) else linalg.product(a, b)


def apply(a: Factors, vectors: Vectors) -> Vectors:
    """Each component's matrix times its vector."""
    if is_diagonal(a):
        return a * vectors
    if len(a) == 1:
        return linalg.product(vectors, a[0].T)
    return (a * vectors[:, None, :]).sum(-1)


def square(a: Factors) -> Factors:
    """A Aᵀ."""
    return times(a, transpose(a))


def outer(a: Vectors, b: Vectors, like: Factors) -> Factors:
    """Each component's a bᵀ, or their sum where the factor is shared."""
    if is_diagonal(like):
        return a * b
    return linalg.product(a.T, b)[None] if len(like) == 1 else linalg.outer(a, b)


def root(covariances: Factors) -> Factors:
    return jnp.sqrt(covariances) if is_diagonal(covariances) else linalg.cholesky(covariances)


def invert(a: Factors) -> Factors:
    return 1 / a if is_diagonal(a) else linalg.invert_lower(jnp.tril(a))


def log_det(a: Factors) -> Float[Array, " #components"]:
    """log |det| of triangular factors."""
    return jnp.log(jnp.abs(diagonal(a))).sum(-1)


def white_trace(whitening: Factors, scatter: Factors) -> Float[Array, " #components"]:
    """tr(Σ⁻¹ S), where Σ⁻¹ = Wᵀ W."""
    if is_diagonal(scatter) and not is_diagonal(whitening):
        return total(whitening**2 * scatter[:, None])
    return total(square(transpose(whitening)) * scatter)

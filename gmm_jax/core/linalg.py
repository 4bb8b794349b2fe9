"""Factorisations of stacks of small matrices.

Small matrices are eliminated all at once, which is several times faster than a LAPACK call each.
Large ones are inverted by halves. Their other factorisations go to LAPACK one at a time, because
two batched LAPACK calls at once can deadlock jaxlib 0.10. An accelerator's library takes the large
ones all at once, and every eigenproblem. A matrix that is not positive definite gives NaN.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array, Float

from gmm_jax.core.device import on_cpu
from gmm_jax.core.promotion import usual_promotion

type Matrices = Float[Array, "*stack dims dims"]
# The largest size that does without LAPACK.
SMALL = 16
MOST_SWEEPS = 30


def dot(a: Float[Array, "... i j"], b: Float[Array, "... j k"]) -> Float[Array, "... i k"]:
    # GPUs round matrix products to 10 bits by default, which breaks EM's monotone ascent.
    return jnp.matmul(a, b, precision="highest")


def product(a: Float[Array, "... i j"], b: Float[Array, "... j k"]) -> Float[Array, "... i k"]:
    """`dot`, but quicker for stacks of small matrices."""
    small = a.shape[-1] <= (6 if on_cpu() else 32)
    return (a[..., None] * b[..., None, :, :]).sum(-2) if small else dot(a, b)


def outer(a: Float[Array, "... i"], b: Float[Array, "... j"]) -> Float[Array, "... i j"]:
    return a[..., :, None] * b[..., None, :]


def diagonal(a: Matrices) -> Float[Array, "*stack dims"]:
    """As a slice: a gather is slower, and its derivative is a scatter."""
    return lax.slice_in_dim(a.reshape(*a.shape[:-2], -1), 0, None, a.shape[-1] + 1, -1)


def _by_library(function: Callable[[Array], Any], a: Matrices) -> Any:
    def in_turn(stack: Array) -> Any:
        return lax.map(sequential_vmap(function), stack)

    stack = a.reshape(-1, *a.shape[-2:])
    out = (in_turn if on_cpu() else jax.vmap(function))(stack)
    return jax.tree.map(lambda leaf: leaf.reshape(*a.shape[:-2], *leaf.shape[1:]), out)


def _stack_last(function: Callable[[Array], Array]) -> Callable[[Matrices], Matrices]:
    """Run ``function`` with one contiguous axis for the whole stack, any `vmap` included."""

    @custom_vmap
    @usual_promotion()
    def stacked(a: Matrices) -> Matrices:
        flat = jnp.moveaxis(a.reshape(-1, *a.shape[-2:]), 0, -1)
        return jnp.moveaxis(function(flat), -1, 0).reshape(a.shape)

    stacked.def_vmap(lambda size, batched, a: (stacked(a), True))
    return stacked


@_stack_last
def _eliminate_cholesky(a: Float[Array, "dims dims stack"]) -> Array:
    index = jnp.arange(len(a))[:, None]

    def pivot(j: Any, rest: Array) -> Array:
        column = jnp.where(index >= j, rest[:, j] / jnp.sqrt(rest[j, j]), 0)
        return jnp.where(index == j, column[:, None], rest - column[:, None] * column)

    return lax.fori_loop(0, len(a), pivot, a, unroll=len(a) <= 2 or not on_cpu())


@_stack_last
def _eliminate_inverse(lower: Float[Array, "dims dims stack"]) -> Array:
    index = jnp.arange(len(lower))[:, None, None]

    def pivot(j: Any, inverse: Array) -> Array:
        row = inverse[j] / lower[j, j]
        return jnp.where(index == j, row, inverse - lower[:, j, None] * row)

    start = jnp.broadcast_to(np.eye(len(lower), dtype=lower.dtype)[..., None], lower.shape)
    return lax.fori_loop(0, len(lower), pivot, start, unroll=len(lower) <= 2 or not on_cpu())


@_stack_last
def _orthogonalise(a: Float[Array, "dims dims stack"]) -> Array:
    """Rotate pairs of rows until all are orthogonal, which keeps aᵀa (Hestenes 1958)."""
    dims, half, info = len(a), (len(a) + 1) // 2, jnp.finfo(a.dtype)

    def turn(carry: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
        turns, calm, a = carry
        p, q = a[:half], a[half:]
        pp, qq, pq = ((u * v).sum(1, keepdims=True) for u, v in [(p, p), (q, q), (p, q)])
        skewed = jnp.abs(pq) > info.eps**0.75 * jnp.sqrt(pp) * jnp.sqrt(qq)
        gap, pq = (pp - qq) / (2 * (pp + qq)), pq / (pp + qq)
        # XLA may multiply the divisors together, where `tiny` itself would vanish.
        radius = jnp.sqrt(gap**2 + pq**2) + info.tiny**0.5
        tangent = pq / (gap + jnp.where(gap < 0, -radius, radius))
        cosine = lax.rsqrt(1 + tangent**2)
        p, q = cosine * (p + tangent * q), cosine * (q - tangent * p)
        # All rows but the first move round, so that every two meet. Convergence is quadratic.
        a = jnp.concatenate([p[:1], q[:1], p[1:-1], q[1:], p[1:][-1:]])
        return turns + 1, jnp.where(skewed.any(), 0, calm + 1), a

    size, sweep = jnp.abs(a).max((0, 1)), 2 * half - 1
    a = jnp.pad(a / size, [(0, dims % 2), (0, 0), (0, 0)])
    a = lax.while_loop(lambda c: (c[0] < MOST_SWEEPS * sweep) & (c[1] < sweep), turn, (0, 0, a))[2]

    # Shortest first, without the row of padding.
    lengths, index = (a**2).sum(1), np.arange(len(a))
    earlier = (index < index[:, None])[..., None]
    ranks = jnp.where(earlier, lengths <= lengths[:, None], lengths < lengths[:, None]).sum(1)
    return size * ((ranks == index[-dims:, None, None])[:, :, None] * a).sum(1)


@jax.custom_jvp
@jax.jit
def cholesky(a: Matrices) -> Matrices:
    """Lower-triangular L with L Lᵀ = a."""
    return _eliminate_cholesky(a) if a.shape[-1] <= SMALL else _by_library(jnp.linalg.cholesky, a)


@jax.custom_jvp
@jax.jit
def invert_lower(lower: Matrices) -> Matrices:
    """The inverse of lower-triangular matrices."""
    if lower.shape[-1] <= SMALL:
        return _eliminate_inverse(lower)
    if on_cpu():
        return _invert_by_halves(lower)
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def _invert_by_halves(lower: Matrices) -> Matrices:
    """[[A, 0], [C, B]]⁻¹ = [[A⁻¹, 0], [−B⁻¹ C A⁻¹, B⁻¹]], with A and B inverted as one stack.

    A triangular solve is slower, since it cannot use the zeros in the inverse.
    """
    half, odd = (lower.shape[-1] + 1) // 2, lower.shape[-1] % 2
    # In an odd size, B is taken to overlap A by one row. Its inverse still ends with that of B.
    top, end = invert_lower(jnp.stack([lower[..., :half, :half], lower[..., -half:, -half:]]))
    end = end[..., odd:, odd:]
    corner = -product(end, product(lower[..., half:, :half], top))
    return jnp.block([[top, jnp.zeros_like(corner.mT)], [corner, end]])


@jax.custom_jvp
@jax.jit
def eigh(a: Matrices) -> tuple[Float[Array, "*stack dims"], Matrices]:
    """Ascending eigenvalues of positive definite matrices, and their eigenvectors as columns."""
    if a.shape[-1] <= SMALL and on_cpu():
        # A few ulps on the diagonal, in case rounding has left a flat matrix indefinite.
        steady = 1 + 4 * a.shape[-1] * jnp.finfo(a.dtype).eps * np.eye(a.shape[-1], dtype=a.dtype)
        axes = _orthogonalise(_eliminate_cholesky(a * steady).mT).mT
        values = (axes**2).sum(-2)
        return values, axes / jnp.sqrt(values)[..., None, :]
    return _by_library(lambda one: tuple(jnp.linalg.eigh(one)), a)


# The rules below let reverse mode pass the `vmap` rules, and spare it the elimination loops.


@cholesky.defjvp
@usual_promotion()
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    lower = cholesky(*primals)
    inverse = invert_lower(lower)
    white = product(product(inverse, (tangents[0] + tangents[0].mT) / 2), inverse.mT)
    return lower, product(lower, (jnp.tril(white) + jnp.tril(white, -1)) / 2)


@invert_lower.defjvp
@usual_promotion()
def _invert_lower_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    inverse = invert_lower(*primals)
    return inverse, -product(product(inverse, tangents[0]), inverse)


@eigh.defjvp
@usual_promotion()
def _eigh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    values, vectors = eigh(*primals)
    turned = product(product(vectors.mT, (tangents[0] + tangents[0].mT) / 2), vectors)
    gaps = values[..., None, :] - values[..., None]
    mixing = jnp.where(gaps == 0, 0, 1 / jnp.where(gaps == 0, 1, gaps))
    return (values, vectors), (diagonal(turned), product(vectors, turned * mixing))

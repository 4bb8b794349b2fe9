"""A kernel scores a chunk of rows and sums its responsibility-weighted moments. This is their
common ground, and the centred kernel. `lifted` and `missing` hold the others.

Chunks are (dims, rows) and scores are (components, rows): rows are the contiguous axis.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from gmm_jax.core import factors
from gmm_jax.core.device import on_cpu
from gmm_jax.core.factors import Factors, Vectors
from gmm_jax.core.linalg import dot
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import pytree

type Chunk = Float[Array, "dims rows"]
type Scores = Float[Array, "components rows"]
# Some components' numbers, or None for all.
type Some = Int[Array, " some"] | None
type Moments = tuple[Float[Array, " components"], Vectors, Factors]
LOG_2PI = math.log(2 * math.pi)
# Stands for log 0, which would turn into NaN in a matrix product.
NEVER = -1e30
# Rows of a tall array that the CPU takes at once.
BAND = 32
# Rows of a long sum that one group of an accelerator's threads takes.
STRETCH = 512


@pytree
class Gaussians:
    """Component k scores a row x as constantₖ − ½ |whiteningₖ (x − centreₖ)|².

    ``scales`` is the inverse of ``whitening``.
    """

    constants: Float[Array, " components"]
    centres: Vectors
    whitening: Factors
    scales: Factors

    @classmethod
    def of(cls, params: Params) -> "Gaussians":
        normaliser = factors.log_det(params.scales) + params.means.shape[1] * LOG_2PI / 2
        constants = jnp.maximum(params.log_weights - normaliser, NEVER)
        return cls(
            constants, params.means, factors.invert(params.scales), factors.lower(params.scales)
        )

    def reach(self) -> Float[Array, " components"]:
        """(distance from the origin ÷ width)²: what `lifted` multiplies rounding error by.

        Each column counts by its own precision, since the terms' errors are independent.
        """
        extent = jnp.abs(self.centres) + 1 / jnp.abs(factors.diagonal(self.whitening))
        return (self.precisions() * extent**2).sum(-1)

    def precisions(self) -> Float[Array, "#components dims"]:
        """One over each column's variance given all the others."""
        squares = self.whitening**2
        return squares if factors.is_diagonal(squares) else down(jnp.add, squares)


class Kernel(NamedTuple):
    """``score`` also returns a function from responsibilities to sums that add across chunks.

    ``finish`` turns the totals into Nₖ, Σ γ d and Σ γ ddᵀ, where d = x − centreₖ. If the scores
    leave out a term that all components share, ``omitted`` gives its sum over the rows.
    ``rereads`` is false if it goes through a chunk only once.
    """

    score: Callable[..., tuple[Scores, Callable[[Scores], Any]]]
    finish: Callable[[Any], Moments]
    omitted: Callable[[Any], Any] = lambda totals: 0
    rereads: bool = True


def over_rows(a: Float[Array, "... i rows"], b: Float[Array, "... j rows"]) -> Array:
    """a bᵀ. The CPU repacks ``b`` first, so that should be the smaller."""
    if not on_cpu() and a.shape[-1] > STRETCH:
        # One small product over many rows would leave most of the device idle.
        a, b = (_stretches(m) for m in (a, b))
        return jnp.einsum("...isn,...jsn->...sij", a, b, precision="highest").sum(-3)
    stack, last = tuple(range(a.ndim - 2)), (a.ndim - 1,)
    return lax.dot_general(a, b, ((last, last), (stack, stack)), precision="highest")


def _stretches(a: Float[Array, "... rows"]) -> Float[Array, "... stretches length"]:
    padding = [(0, 0)] * (a.ndim - 1) + [(0, -a.shape[-1] % STRETCH)]
    return jnp.pad(a, padding).reshape(*a.shape[:-1], -1, STRETCH)


def down(op: Any, a: Float[Array, "... height rows"]) -> Float[Array, "... rows"]:
    """Reduce each column. The CPU vectorises that only where it can unroll it, so a tall array
    goes a band at a time."""
    height = a.shape[-2]
    if height <= 48 or not on_cpu():
        return op.reduce(a, -2)
    head = (height - 1) % BAND + 1

    def band(i: Any, so_far: Array) -> Array:
        return op(so_far, op.reduce(lax.dynamic_slice_in_dim(a, head + i * BAND, BAND, -2), -2))

    return lax.fori_loop(0, (height - head) // BAND, band, op.reduce(a[..., :head, :], -2))


def centred(g: Gaussians, dtype: Any, unrolled: bool = False) -> Kernel:
    """Subtract each centre, then whiten. Always accurate.

    The sums are of whitened rows, so a thin direction keeps its digits beside a long one.
    ``unrolled`` writes out the matrix products column by column.
    """
    constants, centres = g.constants.astype(dtype), g.centres.astype(dtype)
    whitening = g.whitening.astype(dtype)
    diagonal = factors.is_diagonal(whitening)

    def score(x: Chunk) -> tuple[Scores, Callable[[Scores], Any]]:
        z = whiten(whitening, x - centres[..., None], unrolled)
        scores = constants[:, None] - down(jnp.add, z**2) / 2
        return scores, lambda r: white_sums(z, r, diagonal, unrolled)

    return Kernel(score, lambda totals: unwhiten(g, totals))


def whiten(
    whitening: Factors, d: Float[Array, "components dims rows"], unrolled: bool = False
) -> Array:
    """Each component's matrix times each of its columns of ``d``."""
    if factors.is_diagonal(whitening):
        return whitening[..., None] * d
    if unrolled or d.shape[1] <= 3:
        return reduce(jnp.add, (whitening[..., j, None] * d[:, None, j] for j in range(d.shape[1])))
    return dot(jnp.broadcast_to(whitening, (len(d), *whitening.shape[1:])), d)


def strands(a: Float[Array, "... rows"], count: int) -> Float[Array, "... length strands"]:
    """Rows dealt into up to ``count`` strands. Reducing along each one vectorises, where a
    reduction over all the rows, whose order the compiler may not change, does not."""
    return a.reshape(*a.shape[:-1], -1, math.gcd(a.shape[-1], count))


def white_sums(
    z: Float[Array, "components dims rows"], r: Scores, diagonal: bool, unrolled: bool = False
) -> Any:
    """The moments of ``z``, each with a last axis that is still to be summed. The second may be
    a list of the rows of its lower triangle."""
    weighted, dims = z * r[:, None], z.shape[1]

    def total(a: Array) -> Array:
        return strands(a, 64 // a.itemsize if on_cpu() else 1).sum(-2)

    second: Any
    if diagonal:
        second = total(weighted * z)
    elif unrolled or dims <= 3:
        second = [total(weighted[:, i, None] * z[:, : i + 1]) for i in range(dims)]
    else:
        second = over_rows(weighted, z)[..., None]
    return total(r), total(weighted), second


def symmetric(triangle: list[Float[Array, "components _"]]) -> Factors:
    """The matrices whose lower triangles have these rows."""
    i, j = np.sort(np.indices(2 * [len(triangle)]), 0)
    return jnp.concatenate(triangle, 1)[:, j * (j + 1) // 2 + i]


def unwhiten(g: Gaussians, totals: Any) -> Moments:
    counts, first, second = jax.tree.map(lambda a: a.sum(-1), totals)
    second = symmetric(second) if isinstance(second, list) else second
    second = factors.times(g.scales, factors.pool(second, g.scales))
    second = factors.times(second, factors.transpose(g.scales))
    return counts, factors.apply(g.scales, first), second

"""The kernel for rows with missing cells, which are marginalised exactly.

Given a row's observed cells, its m missing ones are Gaussian with precision Pₘₘ, a block of
P = Σ⁻¹. So each row needs one m × m factorisation, whatever the number of columns.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from gmm_jax.core import factors, linalg
from gmm_jax.core.kernels import (
    LOG_2PI,
    Chunk,
    Gaussians,
    Kernel,
    Moments,
    Scores,
    down,
    over_rows,
    unwhiten,
    white_sums,
    whiten,
)
from gmm_jax.core.linalg import dot

type Deviations = Float[Array, "components dims rows"]


def complete(g: Gaussians, x: Chunk, gaps: int) -> tuple[Deviations, Scores, Callable[..., Any]]:
    """Fill the NaN cells of ``x``, at most ``gaps`` a row, under each component.

    Returns x − centre with conditional means in the gaps, the log of the integral over the gaps
    relative to its peak, and a function from responsibilities to Σ γ Cov(gaps).
    """
    absent, (k, dims) = jnp.isnan(x), g.centres.shape
    d = jnp.where(absent, 0, jnp.nan_to_num(x) - g.centres[..., None])
    if factors.is_diagonal(g.whitening):
        share = absent.astype(x.dtype)
        volume = dot(LOG_2PI / 2 - jnp.log(jnp.abs(g.whitening)), share)
        return d, volume, lambda r: over_rows(r, share) / g.whitening**2

    # where[s, n] is the column of row n's gap number s, or `dims` if it has fewer.
    where = (jnp.cumsum(absent, 0) <= jnp.arange(gaps)[:, None, None]).sum(1)
    used, at = where < dims, jnp.minimum(where, dims - 1)
    pair, left, right = (used[:, None] & used).T, at.T[:, :, None], at.T[:, None, :]
    precision = factors.square(g.whitening.mT)
    block = jnp.where(pair, precision[:, left, right], jnp.eye(gaps, dtype=x.dtype))
    lower = linalg.cholesky(block)
    spread = jnp.where(pair, factors.square(linalg.invert_lower(lower).mT), 0)
    pull = whiten(precision, d)[:, at.T, jnp.arange(x.shape[1])[:, None]]
    fill = -(spread * pull[:, :, None]).sum(-1)
    slot = jnp.clip(jnp.cumsum(absent, 0) - 1, 0, gaps - 1)
    d = jnp.where(absent, fill[:, jnp.arange(x.shape[1]), slot], d)
    volume = absent.sum(0) * (LOG_2PI / 2) - jnp.log(linalg.diagonal(lower)).sum(-1)

    def unseen(r: Scores) -> Array:
        terms = factors.pool(r, precision)[..., None, None] * spread
        return jnp.zeros_like(precision).at[:, left, right].add(terms)

    return d, jnp.broadcast_to(volume, (k, x.shape[1])).astype(x.dtype), unseen


def marginalising(g: Gaussians, gaps: int) -> Kernel:
    """The centred kernel on rows completed by `complete`."""

    def score(x: Chunk) -> tuple[Scores, Callable[[Scores], Any]]:
        d, volume, unseen = complete(g, x.astype(g.centres.dtype), gaps)
        z = whiten(g.whitening, d)
        scores = g.constants[:, None] + volume - down(jnp.add, z**2) / 2
        return scores, lambda r: (white_sums(z, r, factors.is_diagonal(g.whitening)), unseen(r))

    def finish(totals: Any) -> Moments:
        counts, first, second = unwhiten(g, totals[0])
        return counts, first, second + totals[1]

    return Kernel(score, finish)

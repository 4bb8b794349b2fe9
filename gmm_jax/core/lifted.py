"""The lifted kernel: a pass as matrix products with features of the rows."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gmm_jax.core import factors
from gmm_jax.core.factors import Factors
from gmm_jax.core.kernels import (
    BAND,
    Chunk,
    Gaussians,
    Kernel,
    Moments,
    Scores,
    Some,
    down,
    over_rows,
)
from gmm_jax.core.linalg import dot

Slopes = Float[Array, "components features"]
Features = Float[Array, "features rows"]


def lifts_squares(components: int, dims: int) -> bool:
    """Features for xxᵀ halve the arithmetic, but must serve enough components to repay building."""
    return 4 * components >= dims


def lifted(g: Gaussians, dtype: Any, lanes: int = 1, summing: bool = False) -> Kernel:
    """Scores are linear in [1, x, xxᵀ], so one product scores and a second sums.

    Where few factors would share the features for xxᵀ, that part is computed from x in bands.
    Accurate only where `Gaussians.reach` is small. ``lanes`` is the size of any `vmap` around it,
    and ``summing`` says that only the total of the rows' log-densities is wanted.
    """
    (k, dims), whitening, centres = g.centres.shape, g.whitening, g.centres
    white = factors.apply(whitening, centres)
    constant = g.constants[:, None] - (white**2).sum(-1, keepdims=True) / 2
    parts = [constant, factors.apply(factors.transpose(whitening), white)]
    quadratic = -factors.square(factors.transpose(whitening)) / 2
    diagonal, shared = factors.is_diagonal(whitening), len(whitening) < k
    banded = not diagonal and (shared or not lifts_squares(lanes * k, dims))
    # What is the same for all components leaves the responsibilities alone, and its total follows
    # from the sums: a shared factor's part of the score, or all of a lone component's.
    lone, tied = summing and k == 1, summing and banded and len(whitening) == 1

    i, j = np.triu_indices(0 if diagonal or banded else dims)
    if not banded:
        parts.append(quadratic if diagonal else quadratic[:, i, j] * (2 - (i == j)))
    natural = jnp.concatenate(parts, 1)
    tall = lanes * k > natural.shape[1]
    slopes, bands = natural.astype(dtype), _Bands(whitening.astype(dtype)) if banded else None

    def score(x: Chunk, some: Some = None) -> tuple[Scores, Callable[[Scores], Any]]:
        features = jnp.concatenate([jnp.ones_like(x[:1]), x, *[x**2] * diagonal])
        if len(i):
            # Each feature is a product of two entries of [1, x].
            left, right = np.r_[np.zeros(dims + 1, int), i + 1], np.r_[np.arange(dims + 1), j + 1]
            features = features[left] * features[right]
        scores = jnp.zeros_like(x[:1]) if lone else _scores(slopes, features, some)
        if bands and not tied:
            scores -= bands.norms(x) / 2

        def sums(r: Scores) -> Any:
            linear = _sums(slopes, features, some, tall, r)
            return linear, bands and bands.scatter(x, down(jnp.add, r)[None] if shared else r)

        return scores, sums

    def omitted(totals: Any) -> Any:
        total = (natural[0] * totals[0].ravel()).sum() if lone else 0
        return total + ((quadratic * bands.join(totals[1])).sum() if bands and tied else 0)

    def finish(totals: Any) -> Moments:
        sums = totals[0] if tall else totals[0].T
        counts, first = sums[:, 0], sums[:, 1 : dims + 1]
        if bands:
            second = bands.join(totals[1])
        elif diagonal:
            second = sums[:, dims + 1 :]
        else:
            place = np.zeros((dims, dims), int)
            place[i, j] = place[j, i] = np.arange(len(i)) + dims + 1
            second = sums[:, place]
        moved = first - counts[:, None] * centres
        second -= factors.outer(first, centres, second) + factors.outer(centres, moved, second)
        return counts, moved, second

    return Kernel(score, finish, omitted, rereads=banded or diagonal)


def spherical(g: Gaussians, dtype: Any, lanes: int = 1) -> Kernel:
    """For spheres, [1, x, |x|²] will do. That gives only the trace of each scatter, which is all
    that their families use, so it is shared out evenly. Other shapes get a total of NaN."""
    (k, dims), centres, precisions = g.centres.shape, g.centres, g.whitening[:, :1] ** 2
    squares = (centres**2).sum(1, keepdims=True)
    parts = [g.constants[:, None] - precisions * squares / 2, precisions * centres, -precisions / 2]
    slopes, tall = jnp.concatenate(parts, 1).astype(dtype), lanes * k > dims + 2

    def score(x: Chunk, some: Some = None) -> tuple[Scores, Callable[[Scores], Any]]:
        lengths = reduce(jnp.add, ((x[a : a + BAND] ** 2).sum(0) for a in range(0, dims, BAND)))
        features = jnp.concatenate([jnp.ones_like(x[:1]), x, lengths[None]])
        return _scores(slopes, features, some), partial(_sums, slopes, features, some, tall)

    def finish(totals: Any) -> Moments:
        counts, first, lengths = jnp.split(totals if tall else totals.T, [1, dims + 1], 1)
        moved = first - counts * centres
        apart = moved**2 / jnp.maximum(counts, jnp.finfo(counts.dtype).tiny)
        within = lengths - ((first + moved) * centres + apart).sum(1, keepdims=True)
        return counts[:, 0], moved, apart + within / dims

    is_round = (jnp.abs(g.whitening**2 / precisions - 1) < 32 * jnp.finfo(centres.dtype).eps).all()
    return Kernel(score, finish, lambda totals: jnp.where(is_round, 0, jnp.nan))


def _scores(slopes: Slopes, features: Features, some: Some) -> Scores:
    return dot(slopes if some is None else slopes[some], features)


def _sums(slopes: Slopes, features: Features, some: Some, tall: bool, r: Scores) -> Array:
    sums = over_rows(r, features) if tall else over_rows(features, r)
    return sums if some is None else jnp.zeros_like(slopes).at[some].set(sums, unique_indices=True)


class _Bands:
    """Products with triangular factors and symmetric sums, a band of rows at a time, so that most
    of the upper triangle is never computed."""

    def __init__(self, whitening: Float[Array, "factors dims dims"]) -> None:
        self.count, self.dims = whitening.shape[:2]
        self.edges = [(a, min(a + BAND, self.dims)) for a in range(0, self.dims, BAND)]
        self.parts = [whitening[:, a:b, :b].reshape(-1, b) for a, b in self.edges]

    def norms(self, x: Chunk) -> Float[Array, "factors rows"]:
        """|W x|² for each factor W."""
        white = (dot(part, x[: part.shape[1]]) for part in self.parts)
        return reduce(jnp.add, ((z.reshape(self.count, -1, x.shape[1]) ** 2).sum(1) for z in white))

    def scatter(self, x: Chunk, r: Float[Array, "factors rows"]) -> list[Array]:
        """The bands of Σ r xxᵀ."""
        return [
            over_rows((x[:b] * r[:, None]).reshape(-1, x.shape[1]), x[a:b]) for a, b in self.edges
        ]

    def join(self, bands: list[Array]) -> Factors:
        columns = [band.reshape(self.count, -1, band.shape[1]) for band in bands]
        padded = [jnp.pad(c, [(0, 0), (0, self.dims - c.shape[1]), (0, 0)]) for c in columns]
        upper = jnp.concatenate(padded, 2)
        return jnp.triu(upper) + jnp.triu(upper, 1).mT

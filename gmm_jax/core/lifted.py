"""The lifted kernel: a pass as matrix products with features of the rows."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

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

type Slopes = Float[Array, "components features"]
type Features = Float[Array, "features rows"]


def lifts_squares(components: int, dims: int) -> bool:
    """Features for xxᵀ halve the arithmetic, but must serve enough components to repay building."""
    return 4 * components >= dims


def lifted(g: Gaussians, dtype: Any, lanes: int = 1, summing: bool = False) -> Kernel:
    """Scores are linear in [1, x, xxᵀ], so one product scores and a second sums.

    Accurate only where `Gaussians.reach` is small. ``lanes`` is the size of any `vmap` around it,
    and ``summing`` says that only the total of the rows' log-densities is wanted.
    """
    (k, dims), quadratic = g.centres.shape, -factors.square(factors.transpose(g.whitening)) / 2
    linear = partial(_linear, g, dtype, lanes, summing)
    if factors.is_diagonal(quadratic):
        return linear(_squares(quadratic))
    if len(quadratic) == k and lifts_squares(lanes * k, dims):
        return linear(_products(quadratic))._replace(rereads=False)
    return _banded(linear(_nothing(g)), g, quadratic, dtype, summing)


class _Lift(NamedTuple):
    """What follows [1, x] among the features: its slopes, and Σ γ xxᵀ from its sums."""

    features: Callable[[Chunk], Features]
    slopes: Slopes
    second: Callable[[Slopes], Factors]


def _affine(x: Chunk, *more: Features) -> Features:
    return jnp.concatenate([jnp.ones_like(x[:1]), x, *more])


def _squares(quadratic: Factors) -> _Lift:
    return _Lift(lambda x: _affine(x, x**2), quadratic, lambda sums: sums)


def _products(quadratic: Factors) -> _Lift:
    """The upper triangle of xxᵀ. Every feature is then a product of two entries of [1, x]."""
    dims = quadratic.shape[1]
    (left, right), (i, j) = np.triu_indices(dims + 1), np.triu_indices(dims)
    place = np.zeros((dims, dims), int)
    place[i, j] = place[j, i] = np.arange(len(i))

    def features(x: Chunk) -> Features:
        entries = _affine(x)
        return entries[left] * entries[right]

    return _Lift(features, quadratic[:, i, j] * (2 - (i == j)), lambda sums: sums[:, place])


def _nothing(g: Gaussians) -> _Lift:
    return _Lift(_affine, g.centres[:, :0], lambda sums: jnp.zeros_like(g.whitening))


def _linear(g: Gaussians, dtype: Any, lanes: int, summing: bool, lift: _Lift) -> Kernel:
    (k, dims), centres = g.centres.shape, g.centres
    white = factors.apply(g.whitening, centres)
    constant = g.constants[:, None] - (white**2).sum(-1, keepdims=True) / 2
    parts = [constant, factors.apply(factors.transpose(g.whitening), white), lift.slopes]
    natural = jnp.concatenate(parts, 1)
    slopes, tall = natural.astype(dtype), lanes * k > natural.shape[1]
    # A lone component's score leaves the responsibilities alone, and its total is in the sums.
    lone = summing and k == 1

    def score(x: Chunk, some: Some = None) -> tuple[Scores, Callable[[Scores], Any]]:
        features = lift.features(x)
        scores = jnp.zeros_like(x[:1]) if lone else _scores(slopes, features, some)
        return scores, partial(_sums, slopes, features, some, tall)

    def finish(totals: Array) -> Moments:
        sums = totals if tall else totals.T
        counts, first, second = sums[:, 0], sums[:, 1 : dims + 1], lift.second(sums[:, dims + 1 :])
        moved = first - counts[:, None] * centres
        second -= factors.outer(first, centres, second) + factors.outer(centres, moved, second)
        return counts, moved, second

    return Kernel(score, finish, lambda totals: (natural[0] * totals.ravel()).sum() if lone else 0)


def _banded(linear: Kernel, g: Gaussians, quadratic: Factors, dtype: Any, summing: bool) -> Kernel:
    """Where few factors would share the features for xxᵀ, add that part from x, in bands."""
    bands, shared = _Bands(g.whitening.astype(dtype)), len(quadratic) < len(g.centres)
    # A factor common to all components leaves the responsibilities alone: see `Kernel.omitted`.
    common = summing and len(quadratic) == 1

    def score(x: Chunk, some: Some = None) -> tuple[Scores, Callable[[Scores], Any]]:
        scores, sums = linear.score(x, some)
        return (
            scores if common else scores - bands.norms(x) / 2,
            lambda r: (sums(r), bands.scatter(x, down(jnp.add, r)[None] if shared else r)),
        )

    def finish(totals: Any) -> Moments:
        counts, moved, second = linear.finish(totals[0])
        return counts, moved, second + bands.join(totals[1])

    def omitted(totals: Any) -> Any:
        rest = (quadratic * bands.join(totals[1])).sum() if common else 0
        return linear.omitted(totals[0]) + rest

    return Kernel(score, finish, omitted)


def spherical(g: Gaussians, dtype: Any, lanes: int = 1) -> Kernel:
    """For spheres, [1, x, |x|²] will do. That gives only the trace of each scatter, which is all
    that their families use, so it is shared out evenly. Other shapes get a total of NaN."""
    (k, dims), centres, precisions = g.centres.shape, g.centres, g.whitening[:, :1] ** 2
    squares = (centres**2).sum(1, keepdims=True)
    parts = [g.constants[:, None] - precisions * squares / 2, precisions * centres, -precisions / 2]
    slopes, tall = jnp.concatenate(parts, 1).astype(dtype), lanes * k > dims + 2

    def score(x: Chunk, some: Some = None) -> tuple[Scores, Callable[[Scores], Any]]:
        lengths = reduce(jnp.add, ((x[a : a + BAND] ** 2).sum(0) for a in range(0, dims, BAND)))
        features = _affine(x, lengths[None])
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

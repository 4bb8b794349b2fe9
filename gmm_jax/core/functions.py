"""The public likelihood and EM functions, on `Params` and an array of rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float

from gmm_jax.core import density, factors
from gmm_jax.core.bound import bound, expected_log_joint
from gmm_jax.core.door import public
from gmm_jax.core.estep import Plan, Rows, Stats, sweep
from gmm_jax.core.families import family_named
from gmm_jax.core.kernels import Gaussians
from gmm_jax.core.mstep import maximise
from gmm_jax.core.params import Params
from gmm_jax.core.penalty import Penalty
from gmm_jax.core.planning import Shape
from gmm_jax.core.promotion import usual_promotion


def _matched(params: Params, x: Any) -> tuple[Params, Float[Array, "rows dims"]]:
    """Rows as a matrix, and both in one floating dtype."""
    x, dims = jnp.asarray(x), params.means.shape[-1]
    x = x.reshape(-1, dims) if x.ndim < 2 and (x.size == dims or dims == 1) else x
    if x.ndim != 2 or x.shape[1] != dims or not len(x):
        raise ValueError(f"expected one or more rows of {dims} columns, but x has shape {x.shape}")
    dtype = jnp.result_type(x, params.means, jnp.float32)
    return jax.tree.map(lambda a: jnp.asarray(a, dtype), (params, x))


def _with_best_kernel(
    run: Callable[[Gaussians, Rows, Plan], Any], params: Params, x: Array, weights: Any = None
) -> Any:
    """Run the lifted kernel about the mixture's mean where that is accurate, else the centred."""
    g, shape = Gaussians.of(params), Shape.of(params)
    middle = lax.stop_gradient((params.weights[:, None] * params.means).sum(0))
    rows = Rows(x, 0, len(x), jnp.zeros_like(middle), jnp.ones_like(middle), weights)
    fast, exact = (shape.plan(lifted, x.dtype.name, len(x)) for lifted in (True, False))
    moved = replace(g, centres=g.centres - middle)
    can_square = jnp.isfinite(density.range_limits(moved) ** 2).all()
    return lax.cond(
        fast.trusts(moved.reach().max()) & can_square,
        lambda: run(moved, replace(rows, shift=middle), fast),
        lambda: run(g, rows, exact),
    )


def _by_row(answer: Callable[..., Array], params: Params, x: Any) -> Array:
    found = _with_best_kernel(partial(density.by_row, answer), *_matched(params, x))
    return found[0] if jnp.asarray(x).ndim < min(params.means.shape[-1], 2) else found


@public
@jax.jit
def log_prob(params: Params, x: Float[ArrayLike, "rows dims"]) -> Float[Array, " rows"]:
    """log p(x) for each row, or for one row alone."""
    return _by_row(density.log_density, params, x)


@public
@jax.jit
def responsibilities(
    params: Params, x: Float[ArrayLike, "rows dims"]
) -> Float[Array, "rows components"]:
    """p(component | x) for each row."""
    return _by_row(density.probabilities, params, x)


@public
@jax.jit
def e_step(
    params: Params,
    x: Float[ArrayLike, "rows dims"],
    weights: Float[ArrayLike, " rows"] | None = None,
) -> Stats:
    """The log-likelihood and the responsibility-weighted statistics, in one pass."""
    params, x = _matched(params, x)
    weights = None if weights is None else jnp.asarray(weights)
    if weights is not None and weights.shape != (len(x),):
        raise ValueError(f"expected {len(x)} weights, one a row, but the shape is {weights.shape}")
    limits = density.range_limits(Gaussians.of(params))
    if weights is not None:
        # Weight 0 must silence a row however wild it is, and 0 × inf would not.
        x = jnp.where((weights[:, None] != 0) | (jnp.abs(x) < limits), x, params.means[0])
    total, *sums = _with_best_kernel(sweep, params, x, weights)
    overflowed = lax.cond(jnp.isnan(total), lambda: (jnp.abs(x) > limits).any(), lambda: False)
    return Stats(params, jnp.where(overflowed, -jnp.inf, total), *sums)


@public
@partial(jax.jit, static_argnames="family")
def m_step(stats: Stats, family: str | None = None) -> Params:
    """The textbook update, within ``family``. That defaults to the family of ``stats.params``."""
    old = stats.params
    layout = Shape.of(old).layout
    name = family or old.family or {"shared": "tied"}.get(layout, layout)
    row = family_named(name)
    if row.layout == "diagonal":
        narrow: Any = factors.diagonal
    else:
        narrow = partial(factors.pool, like=old.scales[: 1 if row.layout == "shared" else None])
    if layout not in ("full", row.layout):
        raise ValueError(f"family {name} needs statistics of full covariances, not {layout} ones")
    if layout != row.layout:
        scales = factors.root(narrow(old.covariances))
        stats = replace(stats, params=replace(old, scales=scales), second=narrow(stats.second))
    new = maximise(stats, row, Penalty.none(stats.params))
    return replace(new, family=family or old.family)


@public
@jax.jit
def lower_bound(params: Params, stats: Stats) -> Float[Array, ""]:
    """EM's bound on ℓ(params), from the responsibilities at ``stats.params``, where it is tight."""
    have, want = Shape.of(params), Shape.of(stats.params)
    if have != want:
        if want != have._replace(layout="full"):
            raise ValueError(f"statistics of a mixture of {want} cannot bound one of {have}")
        params = Params.from_moments(params.weights, params.means, params.covariances)
    return bound(params, stats)


@public
@jax.jit
def log_likelihood(params: Params, x: Float[ArrayLike, "rows dims"]) -> Float[Array, ""]:
    """The sum of `log_prob`. Its gradient in ``params`` costs one pass, like its value."""
    return _log_likelihood(*_matched(params, x))


@jax.custom_jvp
def _log_likelihood(params: Params, x: Array) -> Array:
    return e_step(params, x).log_likelihood


@partial(_log_likelihood.defjvp, symbolic_zeros=True)
@usual_promotion()
def _fisher_identity(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The statistics stay differentiable here, which is what makes higher derivatives right.
    params, x = primals
    stats = e_step(params, x)
    slopes = jax.tree.leaves(jax.grad(expected_log_joint)(params, stats))
    pairs = list(zip(slopes, jax.tree.leaves(tangents[0]), strict=True))
    if not isinstance(tangents[1], SymbolicZero):
        pairs.append((_slope_in_rows(params, x), tangents[1]))
    change = sum((slope * t).sum() for slope, t in pairs if not isinstance(t, SymbolicZero))
    return stats.log_likelihood, change + jnp.zeros_like(stats.log_likelihood)


def _slope_in_rows(params: Params, x: Array) -> Array:
    def slope(score: Any, chunk: Array, g: Gaussians, gaps: int) -> Array:
        return jax.grad(lambda c: density.log_density(score, c, g, gaps).sum())(chunk).T

    return _with_best_kernel(partial(density.by_row, slope), params, x)

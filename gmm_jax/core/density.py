"""Score rows one by one: log-densities, responsibilities and labels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gmm_jax.core import factors
from gmm_jax.core.estep import Plan, Rows, normalise
from gmm_jax.core.kernels import Chunk, Gaussians, Scores, down
from gmm_jax.core.missing import complete

type Scorer = Callable[[Chunk], Scores]


def range_limits(g: Gaussians) -> Float[Array, " dims"]:
    """Sizes of cell far beyond the mixture, yet far short of where a square would overflow."""
    g, largest = lax.stop_gradient(g), float(jnp.finfo(g.centres.dtype).max)
    widths = jnp.abs(factors.diagonal(g.scales))
    extent = (jnp.abs(g.centres) + widths).max(0)
    safe = largest**0.5 * jnp.minimum(widths.min(0), 1)
    return jnp.maximum(jnp.sqrt(extent) * jnp.sqrt(safe), 1e3 * jnp.minimum(extent, largest / 1e6))


def _excess(x: Chunk, g: Gaussians) -> Float[Array, " rows"]:
    """How many times its `range_limits` each row reaches."""
    sizes = jnp.where(jnp.isnan(x), 0, jnp.abs(lax.stop_gradient(x)))
    return (sizes * (1 / range_limits(g))[:, None]).max(0).astype(x.dtype)


def _within_range(x: Chunk, g: Gaussians) -> Chunk:
    """Pull rows in along their direction until their squares cannot overflow."""
    return x * (1 / jnp.maximum(_excess(x, g), 1))


def log_density(score: Scorer, x: Chunk, g: Gaussians, gaps: int) -> Float[Array, " rows"]:
    top, _, total = normalise(score(x))
    log_p = top + jnp.log(total)
    overflowed = _excess(x, g) > 1
    return jnp.where(jnp.isnan(log_p) & overflowed, -jnp.inf, log_p)


def certainty(score: Scorer, x: Chunk, g: Gaussians, gaps: int) -> Float[Array, "rows 2"]:
    """The log-density, and the log of the largest responsibility."""
    top, _, total = normalise(score(x))
    return jnp.stack([top + jnp.log(total), -jnp.log(total)], 1)


def probabilities(score: Scorer, x: Chunk, g: Gaussians, gaps: int) -> Array:
    _, shares, total = normalise(score(_within_range(x, g)))
    return (shares * (1 / total)).T


def labels(score: Scorer, x: Chunk, g: Gaussians, gaps: int) -> Array:
    scores = score(_within_range(x, g))
    # Two plain reductions vectorise, where argmax does not.
    index = jnp.arange(len(scores), dtype=scores.dtype)[:, None]
    best = jnp.where(scores == down(jnp.maximum, scores), index, len(scores) - 1)
    return down(jnp.minimum, best).astype(int)


def expected_cells(score: Scorer, x: Chunk, g: Gaussians, gaps: int) -> Array:
    """E[x | its observed cells]."""
    filled = complete(g, x, gaps)[0] + g.centres[..., None]
    return (probabilities(score, x, g, gaps).T[:, None] * filled).sum(0).T


def by_row(answer: Callable[..., Array], g: Gaussians, rows: Rows, plan: Plan) -> Array:
    """One of the functions above for every row, computed chunk by chunk."""
    kernel, size = plan.kernel(g, rows.gaps), plan.chunk_of(rows)

    @jax.jit
    def one(i: Any) -> Array:
        x, _ = rows.chunk(i * size, size, plan, kernel.rereads)
        return answer(lambda chunk: kernel.score(chunk)[0], x, g, rows.gaps)

    def fill(i: Any, out: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(out, one(i), i * size, 0)

    part = one.eval_shape(0)
    out = jnp.zeros((len(rows.x), *part.shape[1:]), part.dtype)
    return lax.fori_loop(0, (rows.stop + size - 1) // size, fill, out)

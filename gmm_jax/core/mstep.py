"""The M step: the parameters that maximise the lower bound."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gmm_jax.core import factors
from gmm_jax.core.estep import Stats
from gmm_jax.core.factors import each, pool
from gmm_jax.core.families import Family
from gmm_jax.core.kernels import NEVER
from gmm_jax.core.params import Params
from gmm_jax.core.penalty import Penalty
from gmm_jax.core.pytree import pytree

# A component without rows keeps this many of its own, so that it stays where it is.
TRACE_OF_A_ROW = 1e-20


@pytree
class Fixed:
    """Which components' weights, means and covariances stay as they are."""

    weights: Bool[Any, " components"]
    means: Bool[Any, " components"]
    covariances: Bool[Any, " #components"]

    def hold(self, new: Params, old: Params) -> Params:
        """``new`` with the fixed parts of ``old``. Free weights share what the fixed leave."""
        free = jnp.where(self.weights, NEVER, new.logits)
        left = jnp.where(self.weights, 0, old.weights).sum()
        free = replace(new, logits=free).log_weights + jnp.log(jnp.maximum(left, TRACE_OF_A_ROW))
        return replace(
            new,
            logits=jnp.where(self.weights, old.log_weights, free),
            means=jnp.where(self.means[:, None], old.means, new.means),
            scales=jnp.where(each(self.covariances, old.scales), old.scales, new.scales),
        )


def maximise(
    stats: Stats,
    family: Family,
    penalty: Penalty,
    fixed: Fixed | None = None,
    ridge: Float[Array, " dims"] | None = None,
) -> Params:
    """πₖ ∝ Nₖ, μₖ = Σ γ x ÷ Nₖ and Σₖ = Σ γ (x − μₖ)(x − μₖ)ᵀ ÷ Nₖ, with the penalty's made-up
    rows added and the family's constraints kept."""
    total = stats.counts.sum()
    # Derivatives divide by up to the cube of a count.
    least = max(TRACE_OF_A_ROW, float(jnp.finfo(total.dtype).tiny) ** (1 / 3))
    trace = least * jnp.where(total > 0, jnp.minimum(total, 1), 1)
    old, counts = stats.params, stats.counts + trace
    logits = jnp.where(penalty.present > 0, jnp.log(counts + penalty.weight_rows), NEVER)

    mean_rows = (penalty.mean_rows * penalty.present)[:, None]
    pull = stats.first + mean_rows * (penalty.mean - old.means)
    means = old.means + pull / (counts[:, None] + mean_rows)
    if fixed is not None:
        means = jnp.where(fixed.means[:, None], old.means, means)

    scatter, away = stats.scatter_about(means), means - penalty.mean
    present = penalty.covariances(scatter)
    scatter += factors.outer(mean_rows * away, away, scatter)
    scatter += each(present, scatter) * factors.from_diagonal(penalty.scatter, scatter)
    counts = pool(counts, scatter) + present * penalty.scatter_rows
    # Rounding can leave a flat scatter slightly indefinite. A few ulps make up for it.
    extra = 32 * jnp.finfo(scatter.dtype).eps * factors.diagonal(stats.second)
    extra += trace * factors.diagonal(old.scales) ** 2
    if ridge is not None:
        extra += counts[:, None] * ridge
    scales = family.estimate(counts, scatter + factors.from_diagonal(extra, scatter), old)

    scales = jnp.where(each(present, scales) > 0, scales, old.scales)
    new = replace(old, logits=logits, means=means, scales=scales)
    new = replace(new, logits=new.log_weights)
    return new if fixed is None else fixed.hold(new, old)


def project(params: Params, family: Family) -> Params:
    """The member of the family that an M step would make of these weights and moments."""
    if not family.constrained:
        return params
    stats = Stats.implied(params, params.weights + TRACE_OF_A_ROW)
    return replace(params, scales=family.estimate(stats.counts, stats.second, params))

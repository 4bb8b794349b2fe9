"""EM's lower bound, from the statistics alone."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from gmm_jax.core import factors
from gmm_jax.core.estep import Stats
from gmm_jax.core.kernels import Gaussians
from gmm_jax.core.params import Params


def expected_log_joint(params: Params, stats: Stats) -> Float[Array, ""]:
    """E_q[log p(x, z; θ)], where q is the responsibilities behind ``stats``.

    At θ = ``stats.params`` its gradient is the log-likelihood's (Fisher's identity).
    """
    g = Gaussians.of(params)
    distances = factors.white_trace(g.whitening, stats.scatter_about(params.means))
    return (stats.counts * g.constants).sum() - distances.sum() / 2


def bound(params: Params, stats: Stats) -> Float[Array, ""]:
    """J(θ; q) = E_q[log p(x, z; θ)] + H(q). It is tight at ``stats.params``, which gives H(q)."""
    entropy = stats.log_likelihood - expected_log_joint(stats.params, stats)
    return expected_log_joint(params, stats) + entropy


def divergence(new: Params, old: Params) -> Float[Array, ""]:
    """KL(p(x, z; new) ‖ p(x, z; old)): how far an M step from old to new lifts the bound, a row.

    Written as a sum of squares, so that a tiny value is not the difference of two large ones.
    """
    whitening = factors.invert(old.scales)
    ratio = factors.times(whitening, new.scales)
    stretch = jnp.abs(factors.diagonal(ratio)) - 1
    spread = factors.total((ratio - factors.identity(ratio)) ** 2) / 2
    spread += (stretch - jnp.log1p(stretch)).sum(-1)
    moved = (factors.apply(whitening, new.means - old.means) ** 2).sum(-1) / 2
    weights, gain = new.weights, new.log_weights - old.log_weights
    return (weights * (spread + moved + gain) + (old.weights - weights)).sum()

"""Unconstrained coordinates for a mixture, whitened by the components of an anchor.

A point is a change of logits, a move of each mean in its anchor's widths, and a factor
L = L₀ U exp(diag s) with U unit lower triangular. U and s share one matrix: s is its diagonal.
Zero is the anchor. Ten of the families are linear subspaces of these coordinates.
"""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Float

from gmm_jax.core import factors, linalg
from gmm_jax.core.factors import Factors, each
from gmm_jax.core.families import Family, axes_of, from_axes
from gmm_jax.core.params import Params

type Vector = Float[Array, " coordinates"]
# A turn is made in 2 ** this many parts, since one part would need infinite coordinates for 90°.
HALVINGS = 3


def join(logits: Array, means: Array, scales: Factors) -> Vector:
    return jnp.concatenate([logits, means.ravel(), scales.ravel()])


def split(vector: Vector, like: Params) -> tuple[Array, Array, Factors]:
    k = len(like.logits)
    logits, means, scales = jnp.split(vector, [k, k + like.means.size])
    return logits, means.reshape(like.means.shape), scales.reshape(like.scales.shape)


def encode(anchor: Params, params: Params) -> Vector:
    whitening = factors.invert(anchor.scales)
    ratio = factors.times(whitening, params.scales)
    stretch = factors.diagonal(ratio)
    scales = factors.from_diagonal(jnp.log(stretch), ratio)
    if not factors.is_diagonal(ratio):
        scales += jnp.tril(ratio / stretch[:, None, :], -1)
    means = factors.apply(whitening, params.means - anchor.means)
    return join(params.log_weights - anchor.log_weights, means, scales)


def decode(anchor: Params, vector: Vector) -> Params:
    """The inverse of `encode`. It keeps the anchor's layout but no other constraint."""
    logits, means, scales = split(vector, anchor)
    ratio = jnp.exp(factors.diagonal(scales))
    if not factors.is_diagonal(scales):
        ratio = (jnp.tril(scales, -1) + factors.identity(scales)) * ratio[:, None, :]
    return replace(
        anchor,
        logits=anchor.logits + logits,
        means=anchor.means + factors.apply(anchor.scales, means),
        scales=factors.times(anchor.scales, ratio),
    )


def decode_within(family: Family, anchor: Params, vector: Vector) -> Params:
    """A smooth map from all vectors on to the family, for gradient solvers."""
    if not family.constrained:
        return decode(anchor, vector)

    def tie(equal: Array, a: Array) -> Array:
        # Over √K, not K: the shared value then moves as far as a free one would.
        return jnp.where(equal, a.sum(0) / len(a) ** 0.5, a)

    logits, means, scales = split(vector, anchor)
    volume = factors.diagonal(scales).mean(-1, keepdims=True)
    shape = jnp.where(family.spherical, 0, factors.diagonal(scales) - volume)
    stretch = tie(family.equal_volume, volume) + tie(family.equal_shape, shape)
    if factors.is_diagonal(scales):
        return decode(anchor, join(logits, means, stretch))
    shear = tie(family.equal_axes, jnp.tril(scales, -1))
    free = decode(anchor, join(logits, means, shear + factors.from_diagonal(stretch, scales)))
    if not family.rotates:
        return free

    axes = axes_of(family, anchor)
    widths = jnp.linalg.norm(linalg.product(axes.mT, anchor.scales), axis=-1)
    # Turning a long thin component changes it more, so each angle is scaled to match.
    aspect = widths[:, :, None] / widths[:, None, :]
    stiffness = aspect + 1 / aspect
    if family.equal_axes:
        stiffness = (each(anchor.weights, stiffness) * stiffness).sum(0)
    turn = (shear - shear.mT) / (2**HALVINGS * stiffness) + factors.identity(scales)
    # Orthonormalising the columns of I + (a skew matrix) gives a rotation.
    turn = linalg.product(turn, linalg.invert_lower(linalg.cholesky(factors.square(turn.mT))).mT)
    for _ in range(HALVINGS):
        turn = linalg.product(turn, turn)
    return replace(free, scales=from_axes(linalg.product(axes, turn), widths * jnp.exp(stretch)))


def pull(point: Params, target: Params) -> Vector:
    """The gradient at ``point``, in its own coordinates, of a bound whose maximum is ``target``.

    With ``target`` the M step, this is the objective's gradient: exactly so in the full, tied and
    diagonal families, and to the order that a quasi-Newton method needs under other constraints.
    """
    whitening, weights = factors.invert(point.scales), target.weights[:, None]
    moved = factors.apply(whitening, target.means - point.means)
    spread = factors.square(factors.times(whitening, target.scales)) - factors.identity(whitening)
    spread *= each(factors.pool(weights, spread), spread)
    spread += factors.outer(weights * moved, moved, spread)
    return join(target.weights - point.weights, weights * moved, factors.lower(spread))

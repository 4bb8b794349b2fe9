"""Riemannian L-BFGS on the augmented covariance (Hosseini and Sra 2015).

Rows become y = [x, 1], and a component a zero-mean Gaussian with covariance S = B Bᵀ, where
S = [[Σ + s μμᵀ, s μ], [s μᵀ, s]]. Its density is N(x; μ, Σ) times a factor of s that peaks at
s = 1, so the ordinary pass evaluates it and the two problems have the same optima.

A step ξ moves B to B exp(ξ ÷ 2), along a geodesic. Parallel transport carries the frame B with
it, so in that frame tangent vectors keep their coordinates and ordinary L-BFGS applies.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gmm_jax.core import factors, linalg
from gmm_jax.core.chart import Vector
from gmm_jax.core.estep import Stats
from gmm_jax.core.model import Model, Scalar
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import pytree
from gmm_jax.solvers.lbfgs import LBFGS

type Frames = Float[Array, "components augmented augmented"]
type Point = tuple[Float[Array, " components"], Frames]


@pytree
class RiemannianLBFGS(LBFGS):
    name = "riemannian"

    def origin(self, model: Model) -> tuple[Point, Vector]:
        start = model.start
        (k, dims), dtype = start.means.shape, start.means.dtype
        if model.family.constrained or model.family.layout != "full" or model.fixed is not None:
            raise ValueError("solver riemannian needs the full family, with nothing fixed")
        frames = jnp.broadcast_to(jnp.eye(dims + 1, dtype=dtype), (k, dims + 1, dims + 1))
        return (start.log_weights, frames), jnp.zeros(k + frames.size, dtype)

    def move(self, point: Point, step: Vector) -> Point:
        logits, tangent = _unpack(point, step)
        # A shift makes the tangent positive definite, and keeps its axes.
        shift = 1 + jnp.linalg.norm(tangent, axis=(1, 2), keepdims=True)
        values, axes = linalg.eigh(tangent + shift * jnp.eye(tangent.shape[1], dtype=shift.dtype))
        half = linalg.product(axes * jnp.exp((values[:, None] - shift) / 2), axes.mT)
        return point[0] + logits, linalg.product(point[1], half)

    def params(self, model: Model, point: Point) -> Params:
        return _mixture(model, point)[0]

    def measure(self, model: Model, point: Point, stats: Stats) -> tuple[Scalar, Vector]:
        def surrogate(step: Vector) -> tuple[Scalar, Scalar]:
            logits, tangent = _unpack(point, step)
            nearby = point[0] + logits, point[1] + linalg.product(point[1], tangent) / 2
            params, log_mass = _mixture(model, nearby)
            return model.surrogate(params, stats) + log_mass, log_mass

        gradient, log_mass = jax.grad(surrogate, has_aux=True)(self.origin(model)[1])
        return model.objective(stats) + log_mass, gradient


def _unpack(point: Point, step: Vector) -> tuple[Array, Frames]:
    logits, tangent = jnp.split(step, [len(point[0])])
    tangent = tangent.reshape(point[1].shape)
    return logits, (tangent + tangent.mT) / 2


def _mixture(model: Model, point: Point) -> tuple[Params, Scalar]:
    """The ordinary mixture, and the log of the mass that the augmented one gives it."""
    augmented = factors.square(point[1])
    s, means = augmented[:, -1, -1], augmented[:, :-1, -1] / augmented[:, -1, -1:]
    covariances = augmented[:, :-1, :-1] - linalg.outer(s[:, None] * means, means)
    logits = jax.nn.log_softmax(point[0]) + (1 - 1 / s - jnp.log(s)) / 2
    # S is held in each component's starting widths, where the manifold looks the same.
    start = model.start
    means = start.means + factors.apply(start.scales, means)
    scales = factors.times(start.scales, linalg.cholesky(covariances))
    return Params(logits, means, scales), jax.nn.logsumexp(logits)

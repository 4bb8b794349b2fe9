"""Expectation conjugate gradient (Salakhutdinov, Roweis and Ghahramani 2003)."""

import jax.numpy as jnp

from gmm_jax.core.chart import Vector
from gmm_jax.core.pytree import pytree
from gmm_jax.solvers.linesearch import LineSearch

type Memory = tuple[Vector, Vector]


@pytree
class ECG(LineSearch):
    """Polak–Ribière conjugate gradient, on the gradient that the E step gives."""

    name = "ecg"
    flatness = 0.3

    def forget(self, gradient: Vector) -> Memory:
        return jnp.zeros_like(gradient), jnp.zeros_like(gradient)

    def turn(self, memory: Memory, step: Vector, gradient: Vector) -> tuple[Memory, Vector]:
        last_gradient, last_direction = memory
        norm = (last_gradient**2).sum()
        beta = jnp.where(norm > 0, (gradient * (gradient - last_gradient)).sum() / norm, 0)
        direction = gradient + jnp.maximum(beta, 0) * last_direction
        # First try the length at which the last step's curvature puts the top.
        curvature = (step * (last_gradient - gradient)).sum() / (step**2).sum()
        length = (gradient * direction).sum() / (curvature * (direction**2).sum())
        return (gradient, direction), jnp.where(curvature > 0, length, 1) * direction

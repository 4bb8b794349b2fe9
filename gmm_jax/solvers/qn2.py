"""Quasi-Newton ascent preconditioned by EM: Jamshidian and Jennrich's (1997) QN2."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from gmm_jax.core import chart, linalg
from gmm_jax.core.chart import Vector
from gmm_jax.core.estep import Stats
from gmm_jax.core.model import Model
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import choose, pytree, static
from gmm_jax.solvers.guard import Guard, Guarded

# The gradient and the EM step at a point.
type Slopes = Float[Array, "2 coordinates"]
# Newest first: a step, and the fall in the gradient and in the EM step along it.
type History = Float[Array, "memory 3 coordinates"]
PLAIN_STEPS = 3
LONGEST_STEP = 0.75
# In numbers. A history that leaves the cache slows each step, and saves hardly any.
HISTORY_SIZE = 2**17


class State(NamedTuple):
    guard: Guard
    base: Params
    slopes: Slopes
    step: Vector
    history: History
    products: Float[Array, "memory memory"]
    steps: Int[Array, ""]
    failures: Int[Array, ""]


@pytree
class QN2(Guarded):
    """BFGS, with the matrix that turns a gradient into an EM step as its first inverse Hessian.

    It departs from the paper in three ways: memory is limited, the first matrix is rescaled by
    the latest curvature, and each step is measured in the widths of the point that it leaves.
    A step that fails is shortened once, and then replaced by the EM step.
    """

    memory: int = static(10)
    name = "qn2"
    follows_em = True

    def init(self, model: Model, params: Params) -> State:
        zero, count = model.origin, jnp.zeros((), int)
        memory = min(self.memory, max(HISTORY_SIZE // (3 * zero.size), 3))
        slopes, history = (jnp.zeros((*n, zero.size), zero.dtype) for n in [(2,), (memory, 3)])
        return State(
            Guard.at(model, params),
            params,
            slopes,
            zero,
            history,
            jnp.zeros((memory, memory), zero.dtype),
            count,
            count,
        )

    def step(self, model: Model, state: State, stats: Stats) -> tuple[State, Params]:
        guard, accepted = state.guard.judge(model, stats)
        point, target = stats.params, guard.fallback
        slopes = jnp.stack([chart.pull(point, target), chart.encode(point, target)])
        newest = jnp.concatenate([state.step[None], state.slopes - slopes])
        history = jnp.concatenate([newest[None], state.history[:-1]])
        # Each step's product with each fall in the gradient that is no older than it.
        column = (history[:, 0] * newest[1]).sum(-1)
        products = jnp.column_stack([column, jnp.pad(state.products[:-1, :-1], [(1, 0), (0, 0)])])
        concave = accepted & (column[0] > 0)
        history, products = choose(concave, (history, products), (state.history, state.products))
        base, slopes = choose(accepted, (point, slopes), (state.base, state.slopes))
        gradient, em_step = slopes

        direction = _direction(slopes, history, products)
        longest = jnp.maximum(LONGEST_STEP, jnp.abs(em_step).max())
        direction *= jnp.minimum(1, longest / jnp.abs(direction).max())
        # After a failure, aim for the top of the parabola through what is known.
        promised = (gradient * state.step).sum()
        shorter = promised / (2 * (promised + guard.value - model.objective(stats)))
        step = jnp.where(accepted, direction, jnp.fmin(jnp.fmax(shorter, 0.1), 0.5) * state.step)

        failures = jnp.where(accepted, 0, state.failures + 1)
        worthwhile = (step * gradient).sum() > jnp.maximum((em_step * gradient).sum() / 4, 0)
        bold = (state.steps >= PLAIN_STEPS) & (failures < 2) & worthwhile
        # Restoring a family's constraints can cost as much as the M step.
        trial = lax.cond(bold, lambda: model.restore(chart.decode(base, step)), lambda: base)
        guard, point = guard.offer(bold, trial)
        step = jnp.where(bold, step, em_step)
        return State(guard, base, slopes, step, history, products, state.steps + 1, failures), point


def _direction(slopes: Slopes, history: History, products: Float[Array, "memory memory"]) -> Vector:
    """The two loops of L-BFGS, each as one triangular solve. EM's matrix is never formed: its
    product with a combination of gradients is the same combination of EM steps."""
    (gradient, em_step), (steps, falls, em_falls) = slopes, history.swapaxes(0, 1)
    curvatures = linalg.diagonal(products)
    inverse = linalg.invert_lower(products + jnp.diag(curvatures == 0))
    alpha = (inverse * (steps * gradient).sum(1)).sum(1)
    scale = jnp.fmin(jnp.fmax(curvatures[0] / jnp.abs((falls[0] * em_falls[0]).sum()), 1), 1e3)
    direction = scale * (em_step - (alpha[:, None] * em_falls).sum(0))
    rest = curvatures * alpha - (falls * direction).sum(1)
    return direction + ((inverse * rest[:, None]).sum(0)[:, None] * steps).sum(0)

"""Adaptive over-relaxed EM (Salakhutdinov and Roweis 2003)."""

import jax.numpy as jnp

from gmm_jax.core import chart
from gmm_jax.core.estep import Stats
from gmm_jax.core.model import Model, Scalar
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import pytree
from gmm_jax.solvers.guard import Guard, Guarded

type State = tuple[Guard, Scalar]


@pytree
class OverRelaxed(Guarded):
    """Stretch the EM step by a factor that grows on success and returns to 1 on failure."""

    growth: float = 1.2
    name = "overrelaxed"
    follows_em = True

    def init(self, model: Model, params: Params) -> State:
        return Guard.at(model, params), jnp.ones_like(model.rows)

    def step(self, model: Model, state: State, stats: Stats) -> tuple[State, Params]:
        guard, accepted = state[0].judge(model, stats)
        stretch = jnp.where(accepted, state[1] * self.growth, 1)
        step = stretch * chart.encode(stats.params, guard.fallback)
        guard, point = guard.offer(accepted, model.restore(chart.decode(stats.params, step)))
        return (guard, stretch), point

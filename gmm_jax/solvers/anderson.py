"""Anderson acceleration of EM (Anderson 1965; Walker and Ni 2011)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gmm_jax.core import linalg
from gmm_jax.core.chart import Vector
from gmm_jax.core.estep import Stats
from gmm_jax.core.kernels import dot
from gmm_jax.core.model import Model, Scalar
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import choose, pytree, static
from gmm_jax.solvers.guard import Guard, Guarded


class State(NamedTuple):
    guard: Guard
    started: Bool[Array, ""]
    last: Float[Array, "2 coordinates"]
    changes: Float[Array, "memory 2 coordinates"]
    damping: Scalar


@pytree
class Anderson(Guarded):
    """Mix the last EM steps with the weights that make the mixed step shortest.

    A failure drops all but the newest step, and damps the least-squares problem towards EM.
    """

    memory: int = static(8)
    name = "anderson"
    follows_em = True

    def init(self, model: Model, params: Params) -> State:
        last = jnp.stack([model.origin] * 2)
        changes, damping = jnp.stack([last] * self.memory), jnp.full_like(model.rows, 1e-2)
        return State(Guard.at(model, params), jnp.array(False), last, changes, damping)

    def step(self, model: Model, state: State, stats: Stats) -> tuple[State, Params]:
        guard, accepted = state.guard.judge(model, stats)
        target = model.encode(guard.fallback)
        residual: Vector = target - model.encode(stats.params)
        last = jnp.stack([target, residual])
        changes = jnp.concatenate([(last - state.last)[None] * state.started, state.changes[:-1]])
        restarted = state.changes.at[1:].set(0)
        last, changes = choose(accepted, (last, changes), (state.last, restarted))
        change = jnp.where(accepted, jnp.where(state.guard.safe, 1, 1 / 2), 4)
        damping = jnp.clip(state.damping * change, 1e-10, 1e3)

        gram = dot(changes[:, 1], changes[:, 1].T)
        ridge = damping * (residual**2).sum() + 1e-10 * jnp.trace(gram) + 1e-30
        inverse = linalg.invert_lower(linalg.cholesky(gram + ridge * jnp.eye(self.memory)))
        mix = dot(inverse.T, dot(inverse, dot(changes[:, 1], residual)))
        extra = -dot(mix, changes[:, 0])
        # Mixing aims at the nearest fixed point. Where that is a saddle that EM is leaving, it
        # lies behind, and the way up is the opposite one.
        trial = model.decode(target + jnp.where((extra * residual).sum() < 0, -extra, extra))
        guard, point = guard.offer(accepted & state.started, trial)
        return State(guard, jnp.array(True), last, changes, damping), point

"""SQUAREM, scheme 3 (Varadhan and Roland 2008)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from gmm_jax.core.chart import Vector
from gmm_jax.core.estep import Stats
from gmm_jax.core.model import Model, Scalar
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import choose, pytree
from gmm_jax.solvers.guard import Guard, Guarded


class State(NamedTuple):
    guard: Guard
    phase: Int[Array, ""]
    previous: Vector
    length: Scalar
    longest: Scalar


@pytree
class Squarem(Guarded):
    """A cycle of three passes: two EM steps, a jump along their curve, and EM to steady it."""

    name = "squarem"
    follows_em = True

    def init(self, model: Model, params: Params) -> State:
        one = jnp.ones_like(model.rows)
        return State(Guard.at(model, params), jnp.zeros((), int), model.origin, one, one)

    def step(self, model: Model, state: State, stats: Stats) -> tuple[State, Params]:
        guard, accepted = state.guard.judge(model, stats)
        here = model.encode(stats.params)
        r = here - state.previous
        v = model.encode(guard.fallback) - here - r
        length = jnp.clip(jnp.nan_to_num(jnp.sqrt((r**2).sum() / (v**2).sum())), 1, state.longest)
        jump = model.decode(state.previous + 2 * length * r + length**2 * v)

        # A good jump often lands low and recovers in one EM step, so it is judged after that step.
        jumping, low = state.phase == 1, (state.phase == 2) & ~accepted
        guard, point = guard.offer(jumping | low, choose(jumping, jump, model.m_step(stats)))
        judging = state.phase == 0
        phase = jnp.where(judging & ~accepted, 0, (state.phase + 1) % 3)

        # The cap on the jump widens when it held a good jump back, and narrows after a bad one.
        change = jnp.where(accepted, jnp.where(state.length == state.longest, 4, 1), 1 / 4)
        longest = jnp.where(judging, jnp.maximum(state.longest * change, 1), state.longest)
        length = jnp.where(jumping, length, jnp.where(judging, 0, state.length))
        return State(guard, phase, here, length, longest), point

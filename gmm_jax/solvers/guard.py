"""The safeguard of accelerated EM: where a trial point is worse, take the EM step instead."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool

from gmm_jax.core.estep import Stats
from gmm_jax.core.model import Model, Scalar
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import choose, pytree


@pytree
class Guard:
    """The last accepted point's objective and EM step, and whether the next point is that step."""

    value: Scalar
    fallback: Params
    safe: Bool[Array, ""]

    @classmethod
    def at(cls, model: Model, params: Params) -> "Guard":
        return cls(jnp.full_like(model.rows, -jnp.inf), params, jnp.array(True))

    def judge(self, model: Model, stats: Stats) -> tuple["Guard", Bool[Array, ""]]:
        """Accept or reject the point just evaluated. An EM step needs no test."""
        here = Guard(model.objective(stats), model.m_step(stats), self.safe)
        accepted = self.safe | (here.value >= self.value)
        return choose(accepted, here, self), accepted

    def offer(self, bold: Bool[Array, ""], trial: Params) -> tuple["Guard", Params]:
        """Go to ``trial`` if ``bold``, else take the EM step."""
        return Guard(self.value, self.fallback, ~bold), choose(bold, trial, self.fallback)


class Guarded:
    """A solver whose state begins with a `Guard`, so that its objective never falls."""

    def incumbent(self, state: Any) -> Scalar:
        return state[0].value

    def safe_point(self, state: Any) -> Params:
        """Where to go on from if the state is dropped."""
        return state[0].fallback

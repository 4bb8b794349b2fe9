"""Expectation maximisation (Dempster, Laird and Rubin 1977)."""

from gmm_jax.core.estep import Stats
from gmm_jax.core.model import Model
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import pytree


@pytree
class EM:
    """Maximise the lower bound in closed form. The next pass makes it tight again."""

    name = "em"
    follows_em = True
    bounded = True

    def init(self, model: Model, params: Params) -> None:
        return None

    def step(self, model: Model, state: None, stats: Stats) -> tuple[None, Params]:
        return state, model.m_step(stats)

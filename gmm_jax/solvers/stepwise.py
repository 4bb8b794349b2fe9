"""Stepwise, or online, EM (Cappé and Moulines 2009)."""

import jax
import jax.numpy as jnp

from gmm_jax.core.estep import Stats
from gmm_jax.core.model import Model, Scalar
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import pytree, static

type State = tuple[Scalar, Stats]


@pytree
class StepwiseEM:
    """An M step on a running average of minibatch statistics. Batch t has share (t + 2)^−decay."""

    batch_size: int = static(256)
    decay: float = 0.6
    name = "stepwise"

    def init(self, model: Model, params: Params) -> State:
        # The start stands in for batch zero, so no component is lost to one unlucky batch.
        counts = model.rows * params.weights
        return jnp.zeros_like(model.rows), Stats.implied(params, counts)

    def step(self, model: Model, state: State, stats: Stats) -> tuple[State, Params]:
        batches, average = state
        share = (batches + 2) ** -self.decay
        old = average.recentred(stats.params)
        average = jax.tree.map(lambda a, b: a + share * (b - a), old, stats)
        return (batches + 1, average), model.m_step(average)

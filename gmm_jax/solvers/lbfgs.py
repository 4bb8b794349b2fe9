"""L-BFGS on logits, means and log-Cholesky factors, with directions from optax."""

__lazy_modules__ = ["optax"]

from typing import Any

import jax.numpy as jnp
import optax

from gmm_jax.core.chart import Vector
from gmm_jax.core.pytree import pytree, static
from gmm_jax.solvers.linesearch import LineSearch


@pytree
class LBFGS(LineSearch):
    memory: int = static(10)
    name = "lbfgs"

    def _transform(self) -> Any:
        return optax.scale_by_lbfgs(self.memory)

    def forget(self, gradient: Vector) -> Any:
        state = self._transform().init(jnp.zeros_like(gradient))
        return state._replace(weights_memory=state.weights_memory.astype(gradient.dtype))

    def turn(self, memory: Any, step: Vector, gradient: Vector) -> tuple[Any, Vector]:
        # optax descends, and needs only differences of position: the steps' running sum will do.
        downhill, memory = self._transform().update(-gradient, memory, memory.params + step)
        return memory, -downhill

"""The penalty that every solver sees: a conjugate prior, or a faint guard against collapse."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from gmm_jax.core import factors
from gmm_jax.core.factors import Factors
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import pytree


@pytree
class Penalty:
    """A Dirichlet and normal-inverse-Wishart log-density, as made-up rows for each component:

    Σₖ [ weight_rows log πₖ − ½ mean_rows |μₖ − mean|²_Σₖ ]
        − ½ Σ over covariances [ scatter_rows log|Σ| + tr(Σ⁻¹ scatter) ]

    A component with ``present`` 0 is padding: it has no weight and no penalty. ``scatter`` may be
    diagonal in any family.
    """

    present: Float[Any, " components"]
    scatter: Float[Any, "1 dims *dims"]
    scatter_rows: Float[Any, ""]
    mean: Float[Any, " dims"]
    mean_rows: Float[Any, ""]
    weight_rows: Float[Any, ""]

    @classmethod
    def none(cls, params: Params) -> "Penalty":
        zero = jnp.zeros((), params.means.dtype)
        present, scatter = jnp.ones_like(params.logits), jnp.zeros_like(params.means[:1])
        return cls(present, scatter, zero, jnp.zeros_like(params.means[0]), zero, zero)

    def covariances(self, like: Factors) -> Float[Array, " #components"]:
        """1 for each covariance that is not padding."""
        return self.present[: len(like)]

    def __call__(self, params: Params) -> Float[Array, ""]:
        whitening = factors.invert(params.scales)
        distance = (factors.apply(whitening, params.means - self.mean) ** 2).sum(-1)
        log_weights = jnp.where(self.weight_rows * self.present != 0, params.log_weights, 0)
        located = self.weight_rows * log_weights - self.mean_rows * distance / 2
        spread = self.scatter_rows * factors.log_det(params.scales)
        spread += factors.white_trace(whitening, self.scatter) / 2
        return (self.present * located).sum() - (self.covariances(whitening) * spread).sum()

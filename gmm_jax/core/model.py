"""What a solver is told about its problem: the objective, the M step and coordinates."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gmm_jax.core import chart
from gmm_jax.core.bound import bound, expected_log_joint
from gmm_jax.core.chart import Vector
from gmm_jax.core.estep import Stats
from gmm_jax.core.factors import each
from gmm_jax.core.families import Family
from gmm_jax.core.kernels import Gaussians
from gmm_jax.core.mstep import Fixed, maximise, project
from gmm_jax.core.params import Params
from gmm_jax.core.penalty import Penalty
from gmm_jax.core.pytree import pytree, static

type Scalar = Float[Array, ""]


@pytree
class Model:
    """One run's problem, in standardised units. ``start`` anchors its coordinates.

    ``rows`` is the total weight. ``ridge`` is scikit-learn's `reg_covar`: it alters the M step
    alone, so only EM can use it. ``evaluate`` makes a pass, for optimisers that insist on it.
    """

    start: Params
    family: Family
    penalty: Penalty
    rows: Float[Any, ""]
    fixed: Fixed | None = None
    ridge: Float[Any, " dims"] | None = None
    known: tuple[tuple[Any, ...], Params] | None = None
    evaluate: Callable[[Params], Stats] | None = static(None)

    def gaussians(self, params: Params) -> Gaussians:
        """How the pass scores rows at this point."""
        return Gaussians.of(params)

    def objective(self, stats: Stats) -> Scalar:
        """What every solver climbs: the penalised log-likelihood a row, at ``stats.params``."""
        return (stats.log_likelihood + self.penalty(stats.params)) / self.rows

    def lower_bound(self, params: Params, stats: Stats) -> Scalar:
        """A bound on the objective at ``params`` that is tight at ``stats.params``."""
        return (bound(params, stats) + self.penalty(params)) / self.rows

    def m_step(self, stats: Stats) -> Params:
        """The maximum of `lower_bound`."""
        arguments = self._m_step_arguments(stats)
        if self.known and all(a is b for a, b in zip(arguments, self.known[0], strict=True)):
            return self.known[1]
        return maximise(*arguments)

    def knowing(self, stats: Stats) -> Self:
        """With this M step made already. The solver and the monitor both need it, and XLA would
        not notice that the two are one."""
        return replace(self, known=(self._m_step_arguments(stats), self.m_step(stats)))

    def _m_step_arguments(self, stats: Stats) -> tuple[Any, ...]:
        return stats, self.family, self.penalty, self.fixed, self.ridge

    def surrogate(self, params: Params, stats: Stats) -> Scalar:
        """`lower_bound` less a constant. It has the objective's gradient at ``stats.params``."""
        return (expected_log_joint(params, stats) + self.penalty(params)) / self.rows

    @property
    def origin(self) -> Vector:
        """The coordinates of ``start``."""
        size = sum(leaf.size for leaf in jax.tree.leaves(self.start))
        return jnp.zeros(size, self.start.means.dtype)

    def params_at(self, vector: Vector) -> Params:
        """The mixture at any vector of coordinates, within the family."""
        return self._held(chart.decode_within(self.family, self.start, vector))

    def gradient(self, vector: Vector, stats: Stats) -> Vector:
        """The objective's gradient at ``vector``, given the pass at ``params_at(vector)``."""
        return jax.grad(lambda v: self.surrogate(self.params_at(v), stats))(vector)

    def encode(self, params: Params) -> Vector:
        """Coordinates in which members of the family can be extrapolated."""
        return chart.encode(self.start, params)

    def decode(self, vector: Vector) -> Params:
        """The member of the family at an affine combination of encoded members."""
        return self.restore(chart.decode(self.start, vector))

    def restore(self, params: Params) -> Params:
        """Put an extrapolated point back under the constraints, which rounding also erodes."""
        return self._held(project(params, self.family))

    def _held(self, params: Params) -> Params:
        def unless_padding(new: Array, old: Array) -> Array:
            return jnp.where(each(self.penalty.covariances(new), new) > 0, new, old)

        params = jax.tree.map(unless_padding, params, self.start)
        return params if self.fixed is None else self.fixed.hold(params, self.start)

"""One step of stepwise EM on a batch that will not be seen again."""

from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float

from gmm_jax.core.estep import Plan, Rows, Stats, sweep
from gmm_jax.core.families import Family
from gmm_jax.core.model import Model, Scalar
from gmm_jax.core.params import Params
from gmm_jax.core.penalty import Penalty
from gmm_jax.core.planning import Shape
from gmm_jax.data.sources import Source
from gmm_jax.engine.compiling import program
from gmm_jax.engine.placement import placed
from gmm_jax.engine.runtime import precision, widest
from gmm_jax.solvers.stepwise import StepwiseEM


@program(static=1)
def _step(
    plan: Plan, family: Family, params: Params, rows: Rows, weight: Scalar, seen: Scalar,
    ridge: Scalar,
) -> tuple[Params, Scalar]:  # fmt: skip
    solver, batches = StepwiseEM(), seen / weight - 1
    # The parameters hold the ridge already, so only the batch's share of it is added.
    ridge = ridge * (batches + 2) ** -solver.decay
    model = Model(params, family, Penalty.none(params), weight, ridge=ridge)
    stats = Stats(params, *sweep(model.gaussians(params), rows, plan))
    # The parameters stand for the running average, so they are all the state that there is.
    _, average = solver.init(model, params)
    return solver.step(model, (batches, average), stats)[1], stats.log_likelihood / weight


@precision()
def update(
    params: Params,
    family: Family,
    x: Float[np.ndarray, "rows dims"],
    weights: Float[np.ndarray, " rows"],
    seen: float,
    ridge: float = 0,
) -> tuple[Params, float]:
    """The parameters after the batch, and its log-likelihood a row before.

    ``seen`` is the weight behind ``params``. A batch's share depends on its own weight beside
    that, so batches may differ in size.
    """
    middle, shape = np.asarray(params.weights @ params.means), Shape.of(params)
    source = Source(
        x, weights, None, kept=slice(None), shift=middle, scale=np.ones_like(middle),
        dtype=widest(), gaps=bool(np.isnan(x).any()), shared=False,
    )  # fmt: skip
    centred = replace(params, means=params.means - middle, family=None)
    with placed(shape.seconds(len(x))):
        (rows,) = source.whole
        plan = shape.plan(False, widest().name, len(rows.x))
        step = _step(plan, family, centred, rows, weights.sum(), float(seen), float(ridge))
    new, score = jax.tree.map(lambda a: np.array(a, float), step)
    if not all(np.isfinite(a).all() for a in jax.tree.leaves(new)):
        raise ValueError("the batch is beyond the range of float64. Look for a mistyped value.")

    # A column that has never varied would narrow fastest in the components that gain rows, and
    # so draw yet more rows to them.
    if not family.spherical:
        level = np.flatnonzero((params.means == x[0]).all(0))
        level = level[(x[:, level] == x[0, level]).all(0)]
        new.means[:, level], new.scales[:, level] = centred.means[:, level], params.scales[:, level]
    return replace(new, means=new.means + middle), float(score)

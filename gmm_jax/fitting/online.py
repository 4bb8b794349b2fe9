"""One step of stepwise EM on a batch that will not be seen again."""

from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Bool, Float

from gmm_jax.core.estep import Plan, Rows, Stats, sweep
from gmm_jax.core.families import Family
from gmm_jax.core.model import Model, Scalar
from gmm_jax.core.params import Params
from gmm_jax.core.penalty import Penalty
from gmm_jax.core.planning import Shape
from gmm_jax.data.checks import Dataset
from gmm_jax.data.sources import Source
from gmm_jax.data.survey import GUARD, Columns
from gmm_jax.engine.compiling import program
from gmm_jax.engine.placement import placed
from gmm_jax.engine.runtime import pick, precision, widest
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.scoring import column_precisions
from gmm_jax.fitting.search.moves import CLEAR_GAIN, Moves
from gmm_jax.solvers.stepwise import StepwiseEM


@program(static=1)
def _step(
    plan: Plan, family: Family, params: Params, rows: Rows, weight: Scalar, seen: Scalar,
    ridge: Columns,
) -> tuple[Params, Scalar]:  # fmt: skip
    solver, batches = StepwiseEM(), seen / weight - 1
    # The parameters hold the ridge already, so only the batch's share of it is added.
    ridge = ridge * (batches + 2) ** -solver.decay
    model = Model(params, family, Penalty.none(params), weight, ridge=ridge)
    stats = Stats(params, *sweep(model.gaussians(params), rows, plan))
    # The parameters stand for the running average, so they are all the state that there is.
    _, average = solver.init(model, params)
    return solver.step(model, (batches, average), stats)[1], stats.log_likelihood / weight


def guard_for(params: Params) -> Columns:
    """A ridge too faint to move a sound mixture, which keeps a collapsing one finite."""
    scales = np.asarray(params.scales)
    return GUARD * (scales**2).reshape(*scales.shape[:2], -1).sum(-1).min(0)


def collapsed(params: Params, guard: Columns) -> Bool[np.ndarray, "#components dims"]:
    """Where little but the guard is left."""
    return column_precisions(params) * guard > 0.01


@precision()
def revived(params: Params, family: str, batch: Dataset) -> Params:
    """With the lightest component moved, if the batch shows that another is two.

    One wild row can stretch a component until it loses all its rows, and it never wins them back.
    """
    problem = Problem.of(batch, len(params.logits), family, ridge=0)
    moves = Moves(problem, pick(problem.given(params), 0), np.random.default_rng(0))
    if not moves.twofold(CLEAR_GAIN / 2).any():
        return params
    (moved,) = moves.propose(1, 0, doomed=np.array([params.weights.argmin()]))
    return pick(problem.ground.scaling.restore(moved), 0)


@precision()
def update(
    params: Params,
    family: Family,
    x: Float[np.ndarray, "rows dims"],
    weights: Float[np.ndarray, " rows"],
    seen: float,
    ridge: float | Columns = 0,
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
        step = _step(plan, family, centred, rows, weights.sum(), float(seen), ridge + 0 * middle)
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

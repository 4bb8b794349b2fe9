"""Stepwise EM on batches that will not be seen again, and what keeps it sound."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from gmm_jax.core.estep import Plan, Rows, Stats, sweep
from gmm_jax.core.families import Family
from gmm_jax.core.model import Model, Scalar
from gmm_jax.core.params import Params
from gmm_jax.core.penalty import Penalty
from gmm_jax.core.planning import Shape
from gmm_jax.data.checks import check
from gmm_jax.data.sources import Source
from gmm_jax.data.survey import GUARD, Columns
from gmm_jax.data.tables import read_table
from gmm_jax.engine.compiling import program
from gmm_jax.engine.placement import placed
from gmm_jax.engine.runtime import pick, precision, widest
from gmm_jax.fitting.finishing import NO_ROWS
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.search.moves import CLEAR_GAIN, Moves
from gmm_jax.solvers.stepwise import StepwiseEM

# A stretched component is this many times as wide as the others.
STRETCH = 3
# Enough to show that a component is two.
TELLING_ROWS = 20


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


def guard_for(params: Params, x: Float[np.ndarray, "rows dims"], before: Any) -> Columns:
    """A ridge too faint to move a sound mixture, which keeps a collapsing one finite.

    It falls below what it was ``before`` if the batch shows a column to be narrower.
    """
    some = x[:: len(x) // 64 + 1].astype(float)
    squares = (np.fmax.reduce(some) - np.fmin.reduce(some)) ** 2
    guard = GUARD * params.variances.min(0) if before is None else before
    return np.where(squares > 0, np.minimum(guard, GUARD * squares), guard)


def collapsed(params: Params, guard: Columns) -> Bool[np.ndarray, "#components dims"]:
    """Where little but the guard is left."""
    return params.variances < 100 * guard


@precision()
def revived(
    params: Params, family: str, x: Float[np.ndarray, "rows dims"],
    weights: Float[np.ndarray, " rows"], seen: float,
) -> Params:  # fmt: skip
    """One wild row can stretch a component until it loses all its rows, for good. It is moved once
    a batch shows that another is two. One that has only faded may yet see its rows again."""
    dead, variances = params.weights.argmin(), params.variances
    if len(variances) == 1 or params.weights[dead] * seen > NO_ROWS * weights.mean():
        return params
    stretched = variances[dead] > STRETCH**2 * np.median(np.delete(variances, dead, 0), 0)
    if not stretched.any() or len(x) < TELLING_ROWS or np.isnan(x[weights > 0]).all(0).any():
        return params
    batch = check(read_table(x), weights / weights.mean())
    problem = Problem.of(batch, len(variances), family, ridge=0)
    moves = Moves(problem, pick(problem.given(params), 0), np.random.default_rng(0))
    richest = moves.splits.gain.max(1).argmax()
    if moves.rows[richest] < TELLING_ROWS or not moves.twofold(CLEAR_GAIN / 2)[richest]:
        return params
    (moved,) = moves.propose(1, 0, doomed=np.array([dead]))
    return pick(problem.ground.scaling.restore(moved), 0)


@precision()
def update(
    params: Params,
    family: Family,
    x: Float[np.ndarray, "rows dims"],
    weights: Float[np.ndarray, " rows"],
    seen: float,
    ridge: float | Columns,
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

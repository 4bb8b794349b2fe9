"""Say why a component collapsed, or would have without its prior."""

import numpy as np
from jaxtyping import Float

from gmm_jax.core.params import Params
from gmm_jax.data.output import plural
from gmm_jax.engine.tasks import fewest_rows
from gmm_jax.fitting.cautions import only_values
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.scoring import column_precisions


def _thinness(problem: Problem, params: Params) -> Float[np.ndarray, "components dims"]:
    """Over 1 where a component is narrower than rounding allows. One with too few rows is thin in
    any column, and so points to none."""
    ground, needed = problem.ground, fewest_rows(problem.family, problem.dims)
    enough = params.weights * ground.data.count >= needed + 1
    return column_precisions(params) * ground.scaling.floor * enough[:, None]


def under_the_step(problem: Problem, params: Params) -> list[str]:
    """A prior lets components settle on single values. One for a spike is as it should be."""
    thin, ground = (_thinness(problem, params) > 1).sum(0), problem.ground
    if thin.max() < 2:
        return []
    name = ground.data.table.listed(ground.scaling.columns[thin.argmax()])
    return [
        f"{thin.max()} components are narrower than the step that column {name} is rounded to, so "
        "they may follow its single values and not clusters. Without a prior, they are ruled out."
    ]


def _bound_together(
    problem: Problem, params: Params, thinness: Float[np.ndarray, "components dims"]
) -> np.ndarray:
    """Columns that vary within a large, collapsed component, but not apart from each other."""
    tightness, rows = column_precisions(params) * params.variances, problem.ground.data.count
    large = params.weights > max(0.1, 5 * fewest_rows(problem.family, problem.dims) / rows)
    fallen = ((thinness > 0.5) | (tightness > 1e13)).any(1)
    tightness = tightness * (large & fallen)[:, None]
    tight = tightness[tightness.max(1).argmax()]
    return np.flatnonzero((tight.max() > 1e6) & (tight > tight.max() / 1e4))


def explain_collapse(problem: Problem, params: Params) -> str:
    """The cause of a degenerate fit, and what to try. ``params`` are in standardised units."""
    ground, head = problem.ground, "No sound fit was found: a component collapsed"
    data, scaling = ground.data, ground.scaling
    kept = scaling.columns
    rows = params.weights * data.count
    needed = fewest_rows(problem.family, problem.dims)
    thinness = _thinness(problem, params)
    column = kept[thinness.max(0).argmax()]
    if (spike := ground.spike) and spike.column == column and thinness.max() > 0.5:
        name = data.table.listed(column)
        return f"A component collapsed on to one value of column {name}. A prior prevents that."
    if len(bound := kept[_bound_together(problem, params, thinness)]) > 1:
        name = data.table.listed(bound[-1])
        return (
            f"{head} on to rows in which column {name} follows from "
            f"{data.table.listed(bound[:-1])}. Correct any rows that break that rule, or leave "
            f"it out with --drop {name} (drop=)."
        )
    cells = ground.sample.x[:, column]
    distinct = len(np.unique(cells[~np.isnan(cells)]))
    if thinness.max() > 0.5 and distinct <= max(20, len(cells) // 10):
        name = data.table.listed(column)
        return (
            f"{head} on to a value of column {name}, which has "
            f"{only_values(distinct, ground.sample.whole)}. "
            f"Leave it out with --drop {name} (drop=), or use fewer components."
        )
    if rows.sum() < problem.k * (needed + 1):
        return (
            f"{head}, as {rows.sum():.0f} rows are too few for this model in {problem.dims} "
            "dimensions. Use more rows, a smaller model or a prior."
        )
    if rows.min() < 2 * needed + 1:
        return (
            f"{head} on to {plural(rows.min(), 'row')}, too few in {problem.dims} dimensions. "
            "Look for outliers, or use fewer components, a simpler family or a prior."
        )
    return (
        f"{head} on to repeated or collinear values. "
        "Use fewer components, a simpler family or a prior."
    )

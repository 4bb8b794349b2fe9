"""Turn a finished run into a `Fit`, and say plainly what went wrong if it is not sound."""

from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float

from gmm_jax.core import density
from gmm_jax.core.params import Params
from gmm_jax.data.output import plural
from gmm_jax.engine.driver import Outcome
from gmm_jax.engine.runtime import pick
from gmm_jax.engine.tasks import fewest_rows
from gmm_jax.fitting.cautions import component_notes, only_values
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.result import Fit, Trace
from gmm_jax.fitting.scoring import column_precisions, score

ENDINGS = {
    "budget": "The fit ended when its passes ran out. Rerun with more --max-passes (max_passes=).",
    "non_finite": "The solver diverged. Lower its learning rate, or use EM.",
    "interrupted": "The fit was interrupted: this is the best point that it had reached.",
}


def in_stable_order(params: Params) -> Params:
    """Each stacked mixture's components by their means: by the first column, then by the next."""
    at = np.arange(len(params.logits))[:, None], np.lexsort(np.asarray(params.means).T[::-1].mT)
    return jax.tree.map(lambda a: a[at] if a.shape[1] > 1 else a, params)


def in_data_units(problem: Problem, outcome: Outcome) -> Outcome:
    scaling, offset = problem.ground.scaling, float(problem.ground.scaling.offset)
    per_row = offset / problem.ground.data.total
    return outcome._replace(
        params=scaling.restore(outcome.params),
        objective=outcome.objective + per_row,
        log_likelihood=(outcome.log_likelihood + offset) * problem.ground.data.unit,
        trace=outcome.trace + np.array([0, per_row, per_row]),
    )


def to_fit(problem: Problem, outcome: Outcome, run: int, solver: str, ordered: bool = True) -> Fit:
    """The result of one run of an outcome in standardised units."""
    data = problem.ground.data
    one = in_data_units(problem, pick(outcome, [run]))
    if ordered and data.labels is None:
        one = one._replace(params=in_stable_order(one.params))
    one = pick(one, 0)
    params = replace(one.params, family=problem.family_name)
    status, total = str(one.status), one.log_likelihood
    if data.labels is not None or problem.variational:
        # These score rows in their own way, so the run's total is not the plain likelihood.
        scores = score(density.log_density, params, data.table)
        total = (
            scores.sum()
            if data.weights is None
            else scores[data.weights > 0] @ data.weights[data.weights > 0] * data.unit
        )
    notes = _notes(problem, pick(outcome.params, run), params, status, bool(one.collapsed))
    passes = float(one.passes)
    return Fit(
        params=params,
        log_likelihood=float(total),
        status=status,
        passes=int(passes) if passes.is_integer() else passes,
        family=problem.family_name,
        solver=solver,
        parameters=problem.parameters,
        columns=data.table.columns,
        named=data.table.named,
        rows=data.rows,
        weight=float(data.total * data.unit),
        effective_rows=float(data.total),
        notes=tuple(notes),
        collapsed=bool(one.collapsed),
        trace=Trace(*one.trace[np.isfinite(one.trace[:, 0])].T),
    )


def _notes(
    problem: Problem, raw: Params, params: Params, status: str, collapsed: bool
) -> list[str]:
    """``raw`` is ``params`` in standardised units, and in any order."""
    ground, data, flat = problem.ground, problem.ground.data, problem.ground.scaling.flat
    notes = [*data.notes, *(flat.notes if flat else ())]
    cause = _explain_collapse(problem, raw) if collapsed else ""
    notes += [] if "--drop" in cause else ground.notes
    if not problem.bounded and (spike := ground.spike):
        notes.append(spike.note(data.table))
    notes += [cause] * bool(cause)
    if status == "converged" and not problem.bounded and data.labels is None:
        notes += component_notes(params, data.count, fewest_rows(problem.family, problem.dims))
    if problem.prior and status in ("converged", "budget"):
        notes += _under_the_step(problem, raw)
    if status in ENDINGS:
        notes.append(ENDINGS[status])
    if problem.prior and (idle := int((params.weights * data.total < 1).sum())):
        cause = "Variational Bayes" if problem.variational else "The prior"
        notes.append(f"{cause} switched off {idle} of {problem.k} components.")
    return notes


def _thinness(problem: Problem, params: Params) -> Float[np.ndarray, "components dims"]:
    """Over 1 where a component is narrower than rounding allows. One with too few rows is thin in
    any column, and so points to none."""
    ground, needed = problem.ground, fewest_rows(problem.family, problem.dims)
    enough = params.weights * ground.data.count >= needed + 1
    return column_precisions(params) * ground.scaling.floor * enough[:, None]


def _under_the_step(problem: Problem, params: Params) -> list[str]:
    """A prior lets components settle on single values. One for a spike is as it should be."""
    thin, ground = (_thinness(problem, params) > 1).sum(0), problem.ground
    if thin.max() < 2:
        return []
    name = ground.data.table.listed(ground.scaling.columns[thin.argmax()])
    return [
        f"{thin.max()} components are narrower than the step that column {name} is rounded to, so "
        "they may follow its single values and not clusters. Without a prior, they are ruled out."
    ]


def _bound_together(problem: Problem, params: Params) -> np.ndarray:
    """Columns that vary within a large, collapsed component, but not apart from each other."""
    tightness, rows = column_precisions(params) * params.variances, problem.ground.data.count
    large = params.weights > max(0.1, 5 * fewest_rows(problem.family, problem.dims) / rows)
    fallen = ((_thinness(problem, params) > 0.5) | (tightness > 1e13)).any(1)
    tightness = tightness * (large & fallen)[:, None]
    tight = tightness[tightness.max(1).argmax()]
    return np.flatnonzero((tight.max() > 1e6) & (tight > tight.max() / 1e4))


def _explain_collapse(problem: Problem, params: Params) -> str:
    """The cause of a degenerate fit, and what to try. ``params`` are in standardised units."""
    ground, head = problem.ground, "No sound fit was found: a component collapsed"
    data, scaling = ground.data, ground.scaling
    kept = scaling.columns
    rows = params.weights * data.count
    needed = fewest_rows(problem.family, problem.dims)
    thinness = _thinness(problem, params).max(0)
    column = kept[thinness.argmax()]
    if (spike := ground.spike) and spike.column == column and thinness.max() > 0.5:
        name = data.table.listed(column)
        return f"A component collapsed on to one value of column {name}. A prior prevents that."
    if len(bound := kept[_bound_together(problem, params)]) > 1:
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

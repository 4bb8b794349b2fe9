"""Turn a finished run into a `Fit`, and say plainly what went wrong if it is not sound."""

from dataclasses import replace

import jax
import numpy as np

from gmm_jax.core import density
from gmm_jax.core.params import Params
from gmm_jax.engine.driver import Outcome
from gmm_jax.engine.runtime import pick
from gmm_jax.engine.tasks import fewest_rows
from gmm_jax.fitting.cautions import component_notes
from gmm_jax.fitting.collapse import explain_collapse, under_the_step
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.result import Fit, Trace
from gmm_jax.fitting.scoring import score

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
    cause = explain_collapse(problem, raw) if collapsed else ""
    notes += [] if "--drop" in cause else ground.notes
    if not problem.bounded and (spike := ground.spike):
        notes.append(spike.note(data.table))
    notes += [cause] * bool(cause)
    if status == "converged" and not problem.bounded and data.labels is None:
        notes += component_notes(params, data.count, fewest_rows(problem.family, problem.dims))
    if problem.prior and status in ("converged", "budget"):
        notes += under_the_step(problem, raw)
    if status in ENDINGS:
        notes.append(ENDINGS[status])
    if problem.prior and (idle := int((params.weights * data.total < 1).sum())):
        cause = "Variational Bayes" if problem.variational else "The prior"
        notes.append(f"{cause} switched off {idle} of {problem.k} components.")
    return notes

"""`bootstrap`: intervals for a fit's parameters, from refits to resampled rows."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment

from gmm_jax import solvers
from gmm_jax.core.families import family_named
from gmm_jax.core.params import Params
from gmm_jax.data import limits
from gmm_jax.data.checks import load, refuse_reordered
from gmm_jax.data.sources import bucket
from gmm_jax.engine.driver import Outcome, Watch, drive
from gmm_jax.engine.progress import Progress
from gmm_jax.engine.runtime import cores, pick, precision, stack, widest
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting import options
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.result import Fit
from gmm_jax.fitting.unseen import Pairs, never_seen, unseen_notes

WEIGHTS_AT_ONCE = 2**23
# Gaining this much log-likelihood moves an estimate by a fifth of its standard error.
SAME_OPTIMUM = 0.02


class Interval(NamedTuple):
    """Arrays of a parameter's shape: the fit's value, percentile bounds and the standard error."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray
    error: np.ndarray


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """``replicates`` stacks the sound refits, and ``degenerate`` counts those left out."""

    weights: Interval
    means: Interval
    covariances: Interval
    level: float
    replicates: Params
    degenerate: int
    notes: tuple[str, ...]


def bootstrap(
    fit: Fit,
    x: Any,
    *,
    replicates: int = 200,
    level: float = 0.95,
    seed: int = 0,
    weights: Any = None,
    labels: Any = None,
    fixed: Any = None,
    prior: options.Prior | None = None,
    ridge: float | None = None,
    max_passes: int = 2000,
    tol: float = 1e-6,
    dtype: Any = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Percentile intervals for the weights, means and covariances of ``fit``.

    ``x``, ``weights``, ``labels``, ``fixed``, ``prior`` and ``ridge`` must be those of the fit.
    Whole-number weights count repeated rows. Any others go with their row into each resample.
    """
    limits.instance("the first argument", fit, Fit)
    if not fit.sound:
        raise ValueError("the fit is not sound, so it has no intervals. See its notes.")
    replicates = limits.count("replicates", replicates, "seeds", least=2)
    seed, budget = limits.count("seed", seed, least=0), Budget(max_passes, tol)
    if limits.number("level", level, strictly=True) >= 1:
        raise ValueError(f"level must be under 1, such as 0.95, not {level!r}")
    size = 32 * replicates * fit.k * len(fit.columns) ** 2
    limits.need_memory(size, f"{replicates:,} replicates", "Ask for fewer.")

    if isinstance(weights, str) or isinstance(labels, str):
        data = load(x, list(fit.columns), None, weights, labels)
    else:
        refuse_reordered("weights", weights, x)
        refuse_reordered("labels", labels, x)
        data = load(fit.table(x), None, None, weights, labels)
    at_once = min(max(WEIGHTS_AT_ONCE // bucket(len(data.values)), cores()), replicates + 1, 1024)
    # A resample has a few nats to gain in all, however many rows share them.
    budget = replace(budget, tol=min(tol, SAME_OPTIMUM / data.total))
    dtype = widest() if dtype is None else dtype
    problem = Problem.of(
        data, fit.k, fit.family, dtype=dtype, prior=prior, fixed=fixed, ridge=ridge, runs=at_once,
        needs_starts=False,
    )  # fmt: skip
    solver = solvers.resolve(solvers.DEFAULT if ridge is None else "em")
    start, schedule = problem.given(fit.params), problem.schedule(at_once)
    own = data.used * (1.0 if data.weights is None else data.weights)

    def refit(row_weights: list[np.ndarray], watch: Watch) -> Outcome:
        padded: Any = np.zeros((len(row_weights), bucket(len(own))))
        padded[:, : len(own)] = row_weights
        tasks = problem.tasks(solver, pick(start, np.zeros(len(padded), int)), budget)
        return drive(
            problem.ground.source, replace(tasks, own={"weights": padded}), schedule, watch
        )

    kept: list[Params] = []
    statuses: list[str] = []
    with Progress(progress) as shown, precision():
        _check_same_model(fit, problem, refit([own], Watch(shown)))
        for first in range(0, replicates, at_once):
            shown.stage = f"replicates from {first + 1:,}"
            numbers = range(first, min(first + at_once, replicates))
            outcome = refit([_resample(own, data.shares, [seed, i]) for i in numbers], Watch(shown))
            kept.append(pick(outcome.params, np.isin(outcome.status, ("converged", "budget"))))
            statuses += outcome.status.tolist()
            if outcome.interrupted:
                break
    points = stack(kept)
    if labels is None and fixed is None:
        points = _matched(points, pick(start, 0))
    points = replace(problem.ground.scaling.restore(points), family=fit.family)
    unseen = never_seen(fit, data)
    notes = (*data.notes, *unseen_notes(data.table, unseen))
    return _summary(fit, points, level, statuses, notes, unseen)


def _resample(
    weights: Float[np.ndarray, " rows"], shares: bool, seed: list[int]
) -> Float[np.ndarray, " rows"]:
    """How much of each row one resample holds. The total weight stays the same."""
    rng, used, total = np.random.default_rng(seed), np.flatnonzero(weights), weights.sum()
    if len(used) < total < 2**53 and not shares:
        return np.bincount(used, rng.multinomial(int(total), weights[used] / total), len(weights))
    drawn = weights * np.bincount(rng.choice(used, len(used)), minlength=len(weights))
    return drawn * (total / drawn.sum())


def _check_same_model(fit: Fit, problem: Problem, again: Outcome) -> None:
    """A `Fit` does not hold its prior or its data, but it is the optimum only of its own."""
    if again.interrupted:
        raise KeyboardInterrupt
    data = problem.ground.data
    rows, gain = data.total, abs(again.objective[0] - again.trace[0, 0, 1])
    alike = fit.rows == data.rows and np.isclose(fit.weight, data.total * data.unit)
    if not (alike and fit.parameters == problem.parameters and gain < SAME_OPTIMUM / rows + 1e-5):
        raise ValueError(
            "the fit is not the optimum of this data and model. Let it converge, and pass the "
            "same x, weights=, labels=, fixed=, prior= and ridge= that it was given."
        )


def _matched(points: Params, reference: Params) -> Params:
    """Each mixture's components, in the order with the least divergence from ``reference``'s."""
    precisions, orders = np.linalg.inv(reference.covariances), []
    for means, covariances in zip(points.means, points.covariances, strict=True):
        apart = means - reference.means[:, None]
        costs = np.tensordot(precisions, covariances, ((1, 2), (1, 2)))
        orders.append(linear_sum_assignment(costs + (apart @ precisions * apart).sum(-1))[1])
    at = np.arange(len(orders))[:, None], np.array(orders, int).reshape(points.logits.shape)
    scales = points.scales[at] if points.scales.shape[1] > 1 else points.scales
    return Params(points.logits[at], points.means[at], scales)


def _summary(
    fit: Fit, points: Params, level: float, statuses: list[str], notes: tuple[str, ...],
    unseen: Pairs,
) -> Bootstrap:  # fmt: skip
    count, lost = len(points.logits), statuses.count("degenerate") + statuses.count("non_finite")
    if count < 2 and "interrupted" in statuses:
        raise KeyboardInterrupt
    if count < 2:
        raise ValueError(f"{lost:,} replicates were degenerate. Use fewer components or a prior.")
    if lost:
        notes += (f"Left out {lost:,} degenerate replicates, so the intervals may be too narrow.",)
    if slow := statuses.count("budget"):
        notes += (f"{slow:,} replicates used all their passes. Raise max_passes=.",)
    if "interrupted" in statuses:
        notes += (f"Interrupted after {count:,} replicates.",)

    def interval(part: str, unknown: Any) -> Interval:
        draws = np.where(unknown, np.nan, getattr(points, part))
        low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], 0, method="weibull")
        return Interval(getattr(fit.params, part), low, high, draws.std(0, ddof=1))

    # Refits leave alone what the rows say nothing of, which would pass for certainty.
    family = family_named(fit.family)
    spreads = unseen.all(0) if family.equal_shape else unseen
    if family.layout == "diagonal":
        spreads = spreads & np.eye(len(fit.columns), dtype=bool)
    unknown = False, unseen.diagonal(0, 1, 2), spreads
    weights, means, covariances = (interval(*p) for p in zip(options.PARTS, unknown, strict=True))
    return Bootstrap(weights, means, covariances, level, points, lost, notes)

"""One step of one run: score the point, keep the best, decide whether the run has ended."""

from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gmm_jax.core import factors
from gmm_jax.core.bound import divergence
from gmm_jax.core.estep import Stats
from gmm_jax.core.kernels import Gaussians
from gmm_jax.core.model import Model, Scalar
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import choose, pytree, static

# An EM step lifts the objective by at most about twice its lift of the bound, and "converged"
# means that a thousand more would gain less than `tol`.
HORIZON = 2000
# What rounding leaves of a lift in float64.
NO_LIFT = 1e-15
CALM_STEPS, CALM_IN_FLOAT32 = 3, 10
# Before a run can be judged against its rival.
PASSES_OF_GRACE = 4
# In a row, and all with no finite value.
LOST_PASSES = 12

type Flag = Bool[Array, ""]
type Flags = Bool[Array, " #components"]


class Status(IntEnum):
    running = 0
    converged = 1
    budget = 2
    degenerate = 3
    non_finite = 4
    interrupted = 5
    # Paused until the driver gives the run a more accurate kernel.
    inexact = 6


@pytree
class Rules:
    """When a run ends. A component has collapsed if its variance in a column, given the others,
    is under ``floor``, or if it weighs less than ``fewest`` rows of the ``lightest`` weight.

    A run gives up if ``patience`` more steps like its last would not pass the objective ``rival``.
    One calm step is enough to converge, once it has moved and until ``brisk`` passes.
    A ``rough_start`` is left to the first M step to bring into the family, and cannot be the best.
    """

    max_passes: Float[Any, ""]
    tol: Float[Any, ""]
    floor: Float[Any, "*components dims"]
    fewest: Float[Any, ""]
    lightest: Float[Any, ""]
    stop_on_collapse: Bool[Any, ""]
    rival: Float[Any, ""]
    patience: Float[Any, ""]
    brisk: Float[Any, ""]
    rough_start: Bool[Any, ""] | None = None


@pytree
class Task:
    """What stays the same through a run. ``own`` replaces fields of the rows for this run alone."""

    model: Model
    solver: Any
    rules: Rules
    seed: Int[Any, " 2"]
    own: dict[str, Any]
    # JAX takes two dataclasses with like fields for one structure, and would run one's program
    # for the other. Naming the classes keeps them apart.
    classes: tuple[Any, ...] = static(())


@pytree
class Run:
    """``passes`` is what was spent to reach ``point``, the next to be scored. ``best`` is the
    best point scored so far, with its ``objective`` and ``log_likelihood``."""

    state: Any
    point: Params
    best: Params
    objective: Float[Any, ""]
    log_likelihood: Float[Any, ""]
    collapsed: Bool[Any, ""]
    passes: Float[Any, ""]
    bound: Float[Any, ""]
    calm: Int[Any, ""]
    calm_lift: Float[Any, ""]
    lost: Int[Any, ""]
    status: Int[Any, ""]

    @classmethod
    def at(cls, model: Model) -> "Run":
        """Without a solver's state. The model may be a stack on the host."""
        zero, start = 0 * model.rows, model.start
        low, nan, none = zero - jnp.inf, zero + jnp.nan, zero.astype(int)
        return cls(None, start, start, low, nan, none > 0, zero, nan, none, zero, none, none)

    def with_state(self, task: Task) -> "Run":
        return replace(self, state=task.solver.init(task.model, self.point))


def _thin(rules: Rules, params: Params, g: Gaussians) -> Bool[Array, " #components"]:
    precisions = g.precisions()
    flat = ~(precisions * rules.floor <= 1)
    if not factors.is_diagonal(params.scales):
        flat |= precisions * (params.scales**2).sum(-1) > 0.002 / jnp.finfo(precisions.dtype).eps
    return flat.any(-1) & (rules.fewest > 0)


def _starved(rules: Rules, stats: Stats, g: Gaussians) -> Bool[Array, " components"]:
    """Too few rows to estimate from, or barely more and far thinner than the rest: among many
    rows, a few always lie close to a plane by chance."""
    log_precisions = jnp.log(g.precisions())
    typical = (stats.params.weights[:, None] * log_precisions).sum(0)
    sliver = (log_precisions - typical).max(-1) > jnp.log(100)
    # Where weights are unequal, those few may be heavy. So they are counted in effective rows.
    sliver &= (stats.counts < 2 * rules.fewest + 0.5) & (rules.fewest > 1)
    return (stats.counts / rules.lightest < rules.fewest - 0.5) | sliver


class Accuracy(NamedTuple):
    """A kernel is accurate to ``rounding`` for components within ``reach``."""

    reach: Scalar
    rounding: Scalar


def _is_exact(
    here: Gaussians, there: Gaussians, present: Flags, starved: Flags, reach: Scalar
) -> tuple[Flag, Scalar]:
    """Whether a kernel of this reach will do, and the reach that the point needs."""
    needed = jnp.where(present, here.reach(), 0).max()
    # The sums must also resolve the components that the M step makes of them.
    resolved = ((there.reach() <= 100 * reach) | starved | ~present).all()
    return (needed <= reach) & resolved, needed


def _calmness(
    task: Task, run: Run, value: Scalar, lift: Scalar, rounding: Scalar
) -> tuple[Flag, Int[Array, ""], Scalar]:
    """Whether the run has converged, and its new ``calm`` and ``calm_lift``.

    The lift must stay small and not be growing, as it does on the way out of a saddle.
    """
    rules, coarse = task.rules, rounding > 1e-10
    small = lift <= jnp.maximum(rules.tol / HORIZON, jnp.where(coarse, rounding, NO_LIFT))
    fallen = ~(value >= run.objective - jnp.maximum(rules.tol, 64 * rounding))
    fallen &= task.model.ridge is None
    climbing = coarse & ~(value - run.objective <= rules.tol / 10)
    calm = jnp.where(small & ~fallen & ~climbing & (rules.tol > 0), run.calm + 1, 0)
    calm_lift = jnp.where(calm <= 1, lift, run.calm_lift)
    shrinking = coarse | (lift <= jnp.maximum(calm_lift, NO_LIFT))
    brisk = (run.passes > 0) & (run.passes < rules.brisk)
    needed = jnp.where(coarse, CALM_IN_FLOAT32, jnp.where(brisk, 1, CALM_STEPS))
    # Where no row is in doubt, one M step lands on the optimum itself.
    landed = (calm == 1) & (lift <= 10 * NO_LIFT) & (run.calm_lift > 1e-8) & ~coarse
    return (calm >= needed) & shrinking | landed, calm, calm_lift


def _is_beaten(rules: Rules, run: Run, value: Scalar, lift: Scalar) -> Flag:
    prospect = value + rules.patience * jnp.maximum(2 * lift, value - run.objective)
    return (prospect < rules.rival) & (run.passes >= PASSES_OF_GRACE)


def _status(spent: Flag, converged: Flag, collapsed: Flag, finite: Flag, lost: Flag) -> Array:
    """``lost`` ends a run by itself. Any other ending needs a ``finite`` point to report."""
    status = jnp.where(spent, Status.budget, Status.running)
    status = jnp.where(converged, Status.converged, status)
    status = jnp.where(lost | (status > 0) & ~finite, Status.non_finite, status)
    return jnp.where((status > 0) & collapsed, Status.degenerate, status)


def advance(
    task: Task, run: Run, stats: Stats, step: tuple[Any, Params, Any], accuracy: Accuracy
) -> tuple[Run, Float[Array, " 3"]]:
    """Take in the pass at ``run.point`` and the solver's answer: its state, next point and cost.

    Returns the run and its line of the trace (passes, objective, bound), which is NaN if it did
    not move.
    """
    model, rules, solver, (state, next_point, cost) = task.model, task.rules, task.solver, step
    value, target = model.objective(stats), model.m_step(stats)
    here, there = Gaussians.of(run.point), Gaussians.of(target)
    present, finite, first = model.penalty.present > 0, jnp.isfinite(value), run.passes == 0
    guarded, ridged = hasattr(solver, "incumbent"), model.ridge is not None

    # Of two points that differ by rounding, the later is the nearer to the optimum.
    blur = 8 * jnp.finfo(value.dtype).eps * (1 + jnp.abs(value))
    better = finite & ((value >= run.objective - blur) | ridged)
    thin, starved = _thin(rules, run.point, here), _starved(rules, stats, here)
    thinning = _thin(rules, target, there)
    exact, reach = _is_exact(here, there, present, starved, accuracy.reach)
    exact = exact & finite | jnp.isinf(accuracy.reach)
    # With a sound rival, a collapse that this kernel can tell is not followed on a slower one.
    plain = starved | thinning & (rules.floor.min() > 1e3 * accuracy.rounding)
    lapsed = thin | plain & ~exact & jnp.isfinite(rules.rival)
    fell_in = better & (present & lapsed).any() & rules.stop_on_collapse & ~first

    # A trial that is rejected whatever its rounding is no reason for a slower kernel.
    matters = value + accuracy.rounding * reach >= run.objective if guarded else jnp.isfinite(reach)
    inexact = ~exact & (matters | first) & ~fell_in
    better &= exact
    if rules.rough_start is not None:
        better &= ~(rules.rough_start & first)

    collapsed = (present & (thin | starved | thinning)).any()
    collapsed = jnp.where(better, collapsed, run.collapsed) | fell_in
    lift, lost = divergence(target, run.point), jnp.where(finite, 0, run.lost + 1)
    converged, calm, calm_lift = _calmness(task, run, value, lift, accuracy.rounding)
    status = _status(
        spent=better & _is_beaten(rules, run, value, lift) | (run.passes >= rules.max_passes),
        converged=converged | fell_in,
        collapsed=collapsed,
        finite=finite | guarded & ~first,
        lost=lost >= LOST_PASSES,
    )

    height = value if ridged else jnp.maximum(value, run.objective)
    best, objective, log_likelihood = choose(
        better,
        (run.point, height, stats.log_likelihood),
        (run.best, run.objective, run.log_likelihood),
    )
    bounded = getattr(solver, "bounded", False)
    moved = Run(
        state=state,
        point=next_point,
        best=best,
        objective=objective,
        log_likelihood=log_likelihood,
        collapsed=collapsed,
        passes=run.passes + jnp.where(status > 0, 0, cost),
        bound=model.lower_bound(next_point, stats) if bounded else run.bound,
        calm=calm,
        calm_lift=calm_lift,
        lost=lost,
        status=status,
    )
    running = run.status == Status.running
    paused = replace(run, status=jnp.where(running, Status.inexact, run.status))
    line = jnp.stack([run.passes, solver.incumbent(state) if guarded else value, run.bound])
    moves = running & ~inexact
    return choose(moves, moved, paused), jnp.where(moves & (exact | ~fell_in), line, jnp.nan)

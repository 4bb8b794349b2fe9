"""One step of one run: score the point, keep the best, decide whether the run has ended."""

from dataclasses import replace
from enum import IntEnum
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gmm_jax.core import factors
from gmm_jax.core.bound import divergence
from gmm_jax.core.estep import Stats
from gmm_jax.core.kernels import Gaussians
from gmm_jax.core.model import Model
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import choose, pytree, static

# An EM step lifts the objective by at most about twice its lift of the bound, and "converged"
# means that a thousand more would gain less than `tol`.
HORIZON = 2000
LOST_PASSES = 12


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
    is under ``floor``, or if it weighs less than ``fewest`` rows of weight ``unit``.

    A run gives up if ``patience`` more steps like its last would not pass the objective ``rival``.
    It converges after three calm steps, or after one if it has moved, in under ``brisk`` passes.
    A ``rough_start`` is left to the first M step to bring into the family, and cannot be the best.
    """

    max_passes: Float[Any, ""]
    tol: Float[Any, ""]
    floor: Float[Any, " dims"]
    fewest: Float[Any, ""]
    unit: Float[Any, ""]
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
    rows, log_precisions = stats.counts / rules.unit, jnp.log(g.precisions())
    typical = (stats.params.weights[:, None] * log_precisions).sum(0)
    sliver = (log_precisions - typical).max(-1) > jnp.log(100)
    return (rows < rules.fewest - 0.5) | sliver & (rows < 2 * rules.fewest + 0.5) & (
        rules.fewest > 1
    )


def advance(
    task: Task, run: Run, stats: Stats, step: tuple[Any, Params, Any], reach: Any, rounding: Any
) -> tuple[Run, Float[Array, " 3"]]:
    """Take in the pass at ``run.point`` and the solver's answer: its state, next point and cost.

    The pass was accurate to ``rounding`` for components within ``reach``. Returns the run and its
    line of the trace (passes, objective, bound), which is NaN if it did not move.
    """
    model, rules, solver, (state, next_point, cost) = task.model, task.rules, task.solver, step
    value, target = model.objective(stats), model.m_step(stats)
    here, there = Gaussians.of(run.point), Gaussians.of(target)
    present, finite = model.penalty.present > 0, jnp.isfinite(value)

    thin, starved = _thin(rules, run.point, here), _starved(rules, stats, here)
    collapsed = (present & (thin | starved | _thin(rules, target, there))).any()
    # Of two points that differ by rounding, the later is the nearer to the optimum.
    blur = 8 * jnp.finfo(value.dtype).eps * (1 + jnp.abs(value))
    better = finite & ((value >= run.objective - blur) | (model.ridge is not None))
    fell_in = better & (present & thin).any() & rules.stop_on_collapse & (run.passes > 0)

    # The sums must also resolve the components that the M step makes of them.
    worst = jnp.where(present, here.reach(), 0).max()
    resolved = ((there.reach() <= 100 * reach) | starved | ~present).all()
    exact = ((worst <= reach) & resolved & finite) | jnp.isinf(reach)
    guarded = hasattr(solver, "incumbent")
    matters = value + rounding * worst >= run.objective if guarded else jnp.isfinite(worst)
    inexact = ~exact & (matters | (run.passes == 0)) & ~fell_in
    better &= exact
    if rules.rough_start is not None:
        better &= ~rules.rough_start | (run.passes > 0)

    # The lift must stay small and not be growing, as it does on the way out of a saddle.
    lift, coarse = divergence(target, run.point), rounding > 1e-10
    small = lift <= jnp.maximum(rules.tol / HORIZON, jnp.where(coarse, rounding, 1e-15))
    settled = (value >= run.objective - jnp.maximum(rules.tol, 64 * rounding)) | (
        model.ridge is not None
    )
    steady = jnp.where(coarse, value - run.objective <= rules.tol / 10, True)
    calm = jnp.where(small & settled & steady & (rules.tol > 0), run.calm + 1, 0)
    calm_lift = jnp.where(calm <= 1, lift, run.calm_lift)
    shrinking = coarse | (lift <= jnp.maximum(calm_lift, 1e-15))
    # Where no row is in doubt, one M step lands on the optimum itself.
    landed = (calm == 1) & (lift <= 1e-14) & (run.calm_lift > 1e-8) & ~coarse
    needed = jnp.where(coarse, 10, jnp.where((run.passes > 0) & (run.passes < rules.brisk), 1, 3))
    converged = (calm >= needed) & shrinking | landed

    collapsed = jnp.where(better, collapsed, run.collapsed) | fell_in
    lost = jnp.where(finite, 0, run.lost + 1)
    prospect = value + rules.patience * jnp.maximum(2 * lift, value - run.objective)
    beaten = better & (prospect < rules.rival) & (run.passes >= 4)
    status = jnp.where(beaten | (run.passes >= rules.max_passes), Status.budget, Status.running)
    status = jnp.where(converged | fell_in, Status.converged, status)
    failed = (lost >= LOST_PASSES) | (status > 0) & ~finite & ((not guarded) | (run.passes == 0))
    status = jnp.where(failed, Status.non_finite, status)
    status = jnp.where((status > 0) & collapsed, Status.degenerate, status)

    height = value if model.ridge is not None else jnp.maximum(value, run.objective)
    best, objective, log_likelihood = choose(
        better,
        (run.point, height, stats.log_likelihood),
        (run.best, run.objective, run.log_likelihood),
    )
    bound = model.lower_bound(next_point, stats) if getattr(solver, "bounded", False) else run.bound
    passes = run.passes + jnp.where(status > 0, 0, cost)
    moved = Run(
        state,
        next_point,
        best,
        objective,
        log_likelihood,
        collapsed,
        passes,
        bound,
        calm,
        calm_lift,
        lost,
        status,
    )

    running = run.status == Status.running
    paused = replace(run, status=jnp.where(running, Status.inexact, run.status))
    line = jnp.stack([run.passes, solver.incumbent(state) if guarded else value, run.bound])
    moves = running & ~inexact
    return choose(moves, moved, paused), jnp.where(moves & (exact | ~fell_in), line, jnp.nan)

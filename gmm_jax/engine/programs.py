"""The compiled programs. Each takes a batch of runs along the leading axis."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float

from gmm_jax.core.estep import Plan, Rows, Stats, sweep
from gmm_jax.core.kernels import Gaussians
from gmm_jax.core.model import Model
from gmm_jax.core.mstep import project
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import choose
from gmm_jax.data.sources import Block
from gmm_jax.engine.compiling import program
from gmm_jax.engine.monitor import Accuracy, Run, Status, Task, advance
from gmm_jax.engine.runtime import pick
from gmm_jax.solvers import is_built_in
from gmm_jax.solvers.guard import Guarded

# The families without a closed form iterate.
PROJECTIONS = 20
# An `Accuracy` as one array, which is quicker to pass.
type Pair = Float[Array, " 2"]


def _each(function: Callable[..., Any], batch: Any = jax.vmap) -> Callable[..., Any]:
    """``batch(function)``, except that a lone run is not batched, so that it can take branches."""

    def mapped(*trees: Any) -> Any:
        if len(jax.tree.leaves(trees)[0]) > 1:
            return batch(function)(*trees)
        return jax.tree.map(lambda a: a[None], function(*pick(trees, 0)))

    return mapped


def _sums(plan: Plan, mesh: Mesh | None, g: Gaussians, rows: Rows) -> Any:
    if mesh is None:
        return sweep(g, rows, plan)

    def on_device(g: Gaussians, rows: Any) -> Any:
        return lax.psum(
            sweep(g, replace(rows, start=rows.start[0], stop=rows.stop[0]), plan), "rows"
        )

    split, same = PartitionSpec("rows"), PartitionSpec()
    specs = replace(jax.tree.map(lambda _: split, rows), shift=same, scale=same)
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=(same, specs), out_specs=same, check_vma=False
    )(g, rows)


def _propose(model: Model, solver: Any, state: Any, stats: Stats) -> tuple[Any, Params]:
    """A user's solver must not win by leaving the family, or by moving what is fixed."""
    state, point = solver.step(model, state, stats)
    return state, point if is_built_in(solver) else model.restore(point)


def _minibatch_step(plan: Plan, task: Task, run: Run, rows: Rows) -> tuple[Any, Params, Any]:
    """About half a pass of minibatches, drawn with replacement."""
    model, solver = task.model, task.solver
    size, length = solver.batch_size, rows.stop - rows.start
    batches = jnp.maximum(length // (2 * size), 1)
    key = jax.random.fold_in(jax.random.key(task.seed[0]), task.seed[1])
    done = jnp.round(run.passes * length / size).astype(int)

    def step(i: Any, carry: tuple[Any, Params]) -> tuple[Any, Params]:
        state, point = carry
        at = rows.start + jax.random.randint(jax.random.fold_in(key, done + i), (size,), 0, length)
        x, weights, labels = jax.tree.map(lambda a: a[at], (rows.x, rows.weights, rows.labels))
        batch = replace(rows, x=x, weights=weights, labels=labels, start=0, stop=size)
        sums = sweep(model.gaussians(point), batch, plan)
        return _propose(model, solver, state, Stats(point, *(a * length / size for a in sums)))

    state, point = lax.fori_loop(0, batches, step, (run.state, run.point))
    return state, point, (batches * size / length).astype(run.passes.dtype)


def _step(task: Task, run: Run, stats: Stats) -> tuple[Any, Params, Any]:
    state, point = _propose(task.model, task.solver, run.state, stats)
    return state, point, task.solver.cost(state) if task.model.evaluate is not None else 1


@program(static=1, stacked=1)
def begin(rough: bool, tasks: Task) -> tuple[Task, Run]:
    """Move each start into its family, unless it may stay ``rough``, and set up its solver."""

    def one(task: Task) -> tuple[Task, Run]:
        model = task.model
        start = model.start
        if model.family.constrained and not rough:
            start = lax.fori_loop(0, PROJECTIONS, lambda _, p: project(p, model.family), start)
        task = replace(task, model=replace(model, start=start))
        return task, Run.at(task.model).with_state(task)

    return _each(one)(tasks)


@program(static=5, stacked=2)
def steps(
    plan: Plan,
    mesh: Mesh | None,
    hands_on: bool,
    width: int,
    most: int,
    tasks: Task,
    runs: Run,
    block: Block,
    accuracy: Pair,
    count: Any,
) -> tuple[Run, Float[Array, "runs most 3"]]:
    """Up to ``count`` ≤ ``most`` steps on rows that are at hand, which ``hands_on`` solvers see.

    The runs go in units of ``width``, one unit after another, so that each stops when it is done.
    Runs that come without their solver's state are given a fresh one, and leave it behind.
    """

    def one(task: Task, run: Run) -> tuple[Run, Array]:
        parts = [replace(rows, **task.own) for rows in block]

        def evaluate(point: Params) -> Stats:
            g = task.model.gaussians(point)
            each = (Stats(point, *_sums(plan, mesh, g, rows)) for rows in parts)
            return reduce(operator.add, each)

        stats = evaluate(run.point)
        task = replace(task, model=task.model.knowing(stats))
        if getattr(task.solver, "batch_size", None):
            step = _minibatch_step(plan, task, run, parts[0])
        else:
            model = replace(task.model, evaluate=evaluate if hands_on else None)
            step = _step(replace(task, model=model), run, stats)
        return advance(task, run, stats, step, Accuracy(*accuracy))

    def unfinished(carry: tuple[Any, Run, Array]) -> Array:
        return (carry[0] < count) & (carry[1].status == Status.running).any()

    def unit(pair: tuple[Task, Run]) -> tuple[Run, Array]:
        def all_step(carry: tuple[Any, Run, Array]) -> tuple[Any, Run, Array]:
            i, runs, trace = carry
            runs, lines = _each(one)(pair[0], runs)
            return i + 1, runs, trace.at[:, i].set(lines)

        trace = jnp.full((width, most, 3), jnp.nan, runs.passes.dtype)
        forgets = runs.state is None and isinstance(tasks.solver, Guarded)
        begun = _each(Run.with_state)(pair[1], pair[0]) if forgets else pair[1]
        _, ended, trace = lax.while_loop(unfinished, all_step, (0, begun, trace))
        if forgets:
            ended = replace(ended, state=None, point=tasks.solver.safe_point(ended.state))
        return ended, trace

    lanes = len(runs.status)
    units = jax.tree.map(lambda a: a.reshape(lanes // width, width, *a.shape[1:]), (tasks, runs))
    ended = _each(unit, lambda f: partial(lax.map, f))(units)
    return jax.tree.map(lambda a: a.reshape(lanes, *a.shape[2:]), ended)


@program(static=2, stacked=1)
def partial_sums(
    plan: Plan, mesh: Mesh | None, g: Gaussians, rows: Rows
) -> tuple[Float[Array, "runs sums"]]:
    """The pass over some of the rows, as one vector a run for the host to add up."""
    return _each(lambda one: ravel_pytree(_sums(plan, mesh, one, rows))[:1])(g)


@program(stacked=3)
def step_from_sums(
    tasks: Task, runs: Run, sums: Float[Array, "runs sums"], accuracy: Pair
) -> tuple[Run, Float[Array, "runs 4"], Gaussians]:
    """One step from the totals of `partial_sums`. Also returns each run's line of the trace with
    its status, and what the next pass scores rows with."""

    def one(task: Task, run: Run, sums: Array) -> tuple[Run, Array, Gaussians]:
        point = run.point
        unravel = ravel_pytree((run.passes, point.logits, point.means, point.scales))[1]
        stats = Stats(point, *unravel(sums))
        task = replace(task, model=task.model.knowing(stats))
        step, spent = _step(task, run, stats), run.passes
        run, line = advance(task, run, stats, step, Accuracy(*accuracy))
        # The same as scoring `run.point`, but with factors that were inverted already.
        scorer = choose(run.passes > spent, *map(task.model.gaussians, (step[1], point)))
        return run, jnp.append(line, run.status), scorer

    return _each(one)(tasks, runs, sums)

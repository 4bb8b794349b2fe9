"""The one loop: run any solver over a batch of starts, on any source of rows."""

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from gmm_jax.core.params import Params
from gmm_jax.data.sources import Source
from gmm_jax.engine import programs
from gmm_jax.engine.bundle import Bundle
from gmm_jax.engine.checkpoint import Checkpoint
from gmm_jax.engine.compiling import Style
from gmm_jax.engine.monitor import Run, Status, Task
from gmm_jax.engine.progress import Progress
from gmm_jax.engine.relay import Leg, relay
from gmm_jax.engine.runtime import pick, precision, spread
from gmm_jax.engine.schedule import COMPILING, Schedule, power_of_two
from gmm_jax.solvers.em import EM
from gmm_jax.solvers.guard import Guarded

STATUS_NAMES = np.array([status.name for status in Status])


class Outcome(NamedTuple):
    """How each run ended, at its best point. ``trace`` holds passes, objective and EM's bound at
    each step, and NaN after the run's end."""

    params: Params
    objective: Float[np.ndarray, " runs"]
    log_likelihood: Float[np.ndarray, " runs"]
    passes: Float[np.ndarray, " runs"]
    status: np.ndarray
    collapsed: np.ndarray
    trace: Float[np.ndarray, "runs steps 3"]

    @property
    def sound(self) -> np.ndarray:
        return ~self.collapsed & (self.status != "non_finite") & np.isfinite(self.objective)

    @property
    def interrupted(self) -> bool:
        return bool(np.any(self.status == "interrupted"))

    def cut_short(self) -> "Outcome":
        return self._replace(status=np.full(len(self.status), "interrupted"))

    def ranking(self) -> np.ndarray:
        """Runs from best to worst. No collapsed run comes before a sound one."""
        return np.lexsort((-self.objective, ~np.isfinite(self.objective), ~self.sound))


@dataclass
class Watch:
    """Who follows a drive between blocks."""

    progress: Progress = field(default_factory=Progress)
    checkpoint: Checkpoint | None = None


class Batch(NamedTuple):
    """Runs that share a call. ``lanes`` repeats the last of them to fill the program's width."""

    rung: int
    members: np.ndarray
    lanes: np.ndarray


def drive(source: Source, tasks: Task, schedule: Schedule, watch: Watch | None = None) -> Outcome:
    """Run every task to its end. Ctrl-C ends them as `interrupted`, once any has a result."""
    with jax.default_device(schedule.device), precision():
        return _Driver(source, tasks, schedule).finish(watch or Watch())


def _must_split(source: Source, schedule: Schedule, in_order: bool) -> bool:
    """Whether the host adds up each pass from pieces."""
    if not in_order:
        return schedule.split or source.streamed or source.distributed or len(source.spans) != 1
    if source.streamed or source.distributed:
        raise ValueError(
            "minibatches, optimisers that call value_fn, groups and the bootstrap need the "
            "data in one process's memory; use a full-batch solver, or load fewer rows"
        )
    return False


class _Driver:
    """Holds all runs on the host, and sends the unfinished ones to the device in batches.

    A ``hands_on`` solver makes passes itself. Work that picks among the rows needs them
    ``in_order``, as one array. ``rungs`` has each run's place on the schedule's ladder of kernels,
    and ``wasted`` is the estimated time that idle lanes have cost.
    """

    def __init__(self, source: Source, tasks: Task, schedule: Schedule) -> None:
        solver = pick(tasks.solver, 0)
        self.hands_on = bool(getattr(solver, "needs_data", bool)())
        self.in_order = self.hands_on or bool(getattr(solver, "batch_size", None) or tasks.own)
        self.split = _must_split(source, schedule, self.in_order)
        self.source, self.schedule = source, schedule
        self.mesh = None if self.in_order else source.mesh
        # Programs that exchange sums between devices must be launched in one order.
        self.threads = schedule.workers if self.mesh is None else 1
        self._writing = threading.Lock()

        count = len(tasks.seed)
        self.width = np.array(1 if self.hands_on else schedule.width)
        self.depth = 1 if self.split else schedule.depth
        self.wasted, self.rungs = np.zeros(()), np.zeros(count, int)
        self.trace, self.lengths = np.full((count, 32, 3), np.nan), np.zeros(count, int)
        self._tasks = Bundle.of(tasks)
        forgets = schedule.forgets and isinstance(solver, Guarded) and not self.split
        self._set_up(tasks, forgets or type(solver) is EM)

    def _set_up(self, tasks: Task, forgets: bool) -> None:
        """Put every run at its start. One that ``forgets`` takes no solver's state with it."""
        rough = bool(np.all(tasks.rules.rough_start))
        if not forgets or (tasks.model.family.constrained and not rough):
            self._tasks, self._runs = self._begin(rough)
            tasks = self._tasks.open()
        if forgets:
            self._runs = Bundle.of(Run.at(tasks.model))
        self.runs: Run = self._runs.open()

    def _begin(self, rough: bool) -> tuple[Bundle, Bundle]:
        style, begun = self.schedule.style.unless_bundled(Style.plain), []
        for batch in self._pack(np.arange(len(self.rungs)), threads=1):
            found = programs.begin.on_bundles(rough, self._tasks.take(batch.lanes), style=style)
            begun.append(pick(found, slice(len(batch.members))))
        return jax.tree.map(lambda *a: np.concatenate(a), *begun)

    def finish(self, watch: Watch) -> Outcome:
        saved = watch.checkpoint and watch.checkpoint.stage(self._tasks.open())
        if saved:
            self._state = saved.load(self._state)
        status: Any = self.runs.status
        live = np.arange(0)
        try:
            while (live := np.flatnonzero(status == Status.running)).size:
                watch.progress.update(
                    len(status) - len(live), len(status), self.runs.passes[live].max()
                )
                self._round(live)
                if saved:
                    saved.save(self._state, final=not (status == Status.running).any())
        except KeyboardInterrupt:
            if not np.isfinite(self.runs.objective).any() or self.source.distributed:
                raise
            status[live] = Status.interrupted
        runs, trace = self.runs, self.trace[:, : max(self.lengths.max(), 1)]
        ends = runs.objective, runs.log_likelihood, runs.passes, STATUS_NAMES[status]
        # Copies, since a view would keep every solver's state alive.
        return jax.tree.map(np.copy, Outcome(runs.best, *ends, runs.collapsed, trace))

    @property
    def _state(self) -> Any:
        return self.runs, self.width, self.wasted, self.rungs, self.trace, self.lengths

    @_state.setter
    def _state(self, state: Any) -> None:
        runs, width, self.wasted, rungs, self.trace, self.lengths = state
        # The state may come from another device, with a wider batch or a longer ladder.
        self.width[...] = min(width, self.width)
        self.rungs = np.minimum(rungs, len(self.schedule.ladder) - 1)
        self._runs = Bundle.of(runs)
        self.runs = self._runs.open()

    def _pack(self, live: np.ndarray, threads: int) -> list[Batch]:
        """Even shares of whole units, as many for each thread."""
        batches, width = [], int(self.width)
        lanes = np.arange(width * self.depth)
        for rung in sorted(set(self.rungs[live].tolist())):
            alike = live[self.rungs[live] == rung]
            units = -(-len(alike) // width)
            count = min(-(-units // (self.depth * threads)) * threads, units)
            for members in np.split(alike, width * (units * np.arange(1, count) // count)):
                batches.append(Batch(rung, members, members.take(lanes, mode="clip")))
        return batches

    def _round(self, live: np.ndarray) -> None:
        workers = self.schedule.workers
        # Go narrower once idle lanes have cost as much as compiling a narrower program would.
        if self.wasted > COMPILING:
            self.width[...] = min(self.width, power_of_two(len(live) / 4 / workers))
            self.wasted[...] = 0
        threads = min(self.threads, self.schedule.threads(len(live)))
        batches, width = self._pack(live, threads), int(self.width)
        units = -(-len(live) // width)
        count = self.schedule.steps(width, units)
        if self.split:
            self._split_steps(batches, count)
        else:
            block = self.source.whole if self.in_order else self.source.block(0)
            spread(lambda batch: self._fused_steps(batch, block, count), batches, threads)
        if units <= workers and width > 1:
            self.wasted += (width - len(live) / workers) * count * self.schedule.step
        paused = self.runs.status == Status.inexact
        self.rungs[paused] += 1
        np.putmask(self.runs.status, paused, Status.running)

    def _fused_steps(self, batch: Batch, block: Any, count: int) -> None:
        width, accuracy = int(self.width), self.schedule.accuracy(batch.rung)
        tasks, runs = self._tasks.take(batch.lanes), self._runs.take(batch.lanes)
        if len(batch.members) < len(batch.lanes):
            runs.open().status[len(batch.members) :] = Status.budget
        plan, most = self.schedule.plan(batch.rung, width), self.schedule.most_steps
        arguments = plan, self.mesh, self.hands_on, width, most, tasks, runs, block, accuracy, count
        runs, lines = programs.steps.on_bundles(*arguments, style=self.schedule.style)
        self._keep(batch, runs, lines.open()[:, :count])

    def _split_steps(self, batches: list[Batch], count: int) -> None:
        legs = [
            Leg(
                plan := self.schedule.plan(batch.rung, len(batch.lanes)),
                self.schedule.split_style(plan),
                self.schedule.accuracy(batch.rung),
                *(bundle.take(batch.lanes) for bundle in (self._tasks, self._runs)),
            )
            for batch in batches
        ]
        try:
            relay(self.source, self.schedule.shape, legs, count, self.threads)
        finally:
            for batch, (runs, lines) in zip(batches, (leg.progress for leg in legs), strict=True):
                if lines:
                    self._keep(batch, runs, np.stack(lines, 1))

    def _keep(self, batch: Batch, runs: Bundle, lines: Float[np.ndarray, "lanes steps 3"]) -> None:
        members, count = batch.members, len(batch.members)
        lines = lines[:count]
        taken = np.isfinite(lines[..., 0]).sum(1)
        lines, lengths = lines[:, : taken.max()], self.lengths[members] + taken
        at = self.lengths[members, None] + np.arange(lines.shape[1])

        def write() -> None:
            for kind, whole in self._runs.matrices.items():
                whole[members] = runs.matrices[kind][:count]
            with self._writing:
                if (needed := at.max(initial=0) + 1) > self.trace.shape[1]:
                    more = np.full((len(self.trace), needed, 3), np.nan)
                    self.trace = np.concatenate([self.trace, more], 1)
                self.trace[members[:, None], at], self.lengths[members] = lines, lengths

        try:
            write()
        except KeyboardInterrupt:
            # Half a write would pair one step's parameters with another's likelihood.
            write()
            raise

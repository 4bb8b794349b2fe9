"""Steps whose pass the host adds up from pieces: threads, blocks on disk, and other machines."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from gmm_jax.core.estep import Plan, Rows
from gmm_jax.core.planning import Shape
from gmm_jax.data import cluster
from gmm_jax.data.sources import Block, Source, portion
from gmm_jax.engine import programs
from gmm_jax.engine.bundle import Bundle, bundled, opened
from gmm_jax.engine.compiling import Style
from gmm_jax.engine.monitor import Status
from gmm_jax.engine.runtime import spread
from gmm_jax.engine.schedule import LONGEST_CALL, step_seconds


class Leg:
    """One batch of runs. Between steps they stay as their programs return them."""

    def __init__(
        self, plan: Plan, style: Style, accuracy: np.ndarray, tasks: Bundle, runs: Bundle
    ) -> None:
        self.plan, self._style, begun = plan, style, runs.open()
        size = 1 + sum(leaf[0].size for leaf in jax.tree.leaves(begun.point))
        self.sums = np.zeros((len(begun.status), size), begun.passes.dtype)
        self._tasks, self._accuracy = jax.device_put((style.hold(tasks), accuracy))
        self._progress: tuple[Any, list[np.ndarray]] = runs, []
        # A step of runs marked as ended changes nothing, and gives the first pass its constants.
        self._scorer = self._step(replace(begun, status=begun.status + Status.budget))[2]

    def _step(self, runs: Any) -> Any:
        arguments = self._tasks, runs, self.sums, self._accuracy
        return programs.step_from_sums(*arguments, style=self._style.unless_bundled(Style.plain))

    def add_up(self, mesh: Any, rows: Rows) -> np.ndarray:
        (sums,) = programs.partial_sums(self.plan, mesh, self._scorer, rows, style=self._style)
        return np.asarray(opened(sums))

    def step(self) -> bool:
        """Use up ``sums``. Returns whether any run goes on."""
        runs, lines = self._progress
        runs, found, self._scorer = self._step(runs)
        line = np.asarray(opened(found))
        self._progress, self.sums = (runs, [*lines, line[:, :3]]), np.zeros_like(self.sums)
        return bool((line[:, 3] == Status.running).any())

    @property
    def progress(self) -> tuple[Bundle, list[np.ndarray]]:
        """The runs, and their new lines of the trace."""
        runs, lines = self._progress
        return bundled(runs), lines


class Job(NamedTuple):
    """Part ``piece`` of ``pieces`` of a block, for some legs. ``rows`` keeps it at hand."""

    block: int
    piece: int
    pieces: int
    legs: list[Leg]
    rows: Block | None = None

    def read(self, source: Source) -> Block:
        return tuple(portion(rows, self.piece, self.pieces) for rows in source.block(self.block))


def _jobs(source: Source, shape: Shape, legs: list[Leg], threads: int) -> list[Job]:
    """Enough jobs for every thread, none of them long. A block from disk serves every leg."""
    groups, jobs = [legs] if source.streamed else [[leg] for leg in legs], []
    wanted = threads if len(source.spans) * len(groups) < 4 * threads else 1
    for block, span in enumerate(source.spans):
        rows = span.stop - span.start
        seconds = step_seconds(shape, rows) * sum(len(leg.sums) for leg in groups[0])
        pieces = max(min(wanted, int(seconds / 1e-4)), 1)
        pieces *= int(np.ceil(min(seconds / pieces / LONGEST_CALL, rows / 1024)))
        jobs += [Job(block, i, pieces, group) for group in groups for i in range(pieces)]
    if source.streamed or source.mesh is not None:
        return jobs
    return [job._replace(rows=jax.device_put(job.read(source))) for job in jobs]


def relay(source: Source, shape: Shape, legs: list[Leg], count: int, threads: int) -> None:
    """Take up to ``count`` steps. Sums are added in a fixed order, so results repeat exactly."""

    def add_up(job: Job) -> list[tuple[Leg, np.ndarray]]:
        parts = [
            (leg, leg.add_up(source.mesh, rows))
            for rows in job.rows or job.read(source)
            for leg in job.legs
        ]
        source.release(job.block)
        return parts

    jobs, at_once = _jobs(source, shape, legs, threads), 32 * threads
    for _ in range(count):
        for first in range(0, len(jobs), at_once):
            for parts in spread(add_up, jobs[first : first + at_once], threads):
                for leg, sums in parts:
                    leg.sums += sums
        if source.distributed:
            for leg, sums in zip(
                legs, cluster.total(np.stack([leg.sums for leg in legs])), strict=True
            ):
                leg.sums = sums
        if not all(going := spread(Leg.step, legs, threads)):
            if not (legs := [leg for leg, goes in zip(legs, going, strict=True) if goes]):
                return
            jobs = _jobs(source, shape, legs, threads)

"""Steps whose pass the host adds up from pieces: threads, blocks on disk, and other machines."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from gmm_jax.core.estep import Plan
from gmm_jax.core.planning import Shape
from gmm_jax.data import cluster
from gmm_jax.data.sources import Block, Source, portion
from gmm_jax.fitting import programs
from gmm_jax.fitting.compiling import Style
from gmm_jax.fitting.monitor import Run, Status, Task
from gmm_jax.fitting.runtime import spread
from gmm_jax.fitting.schedule import LONGEST_CALL


class Leg:
    """One batch of runs. ``progress`` is the runs, and their new lines of the trace."""

    def __init__(
        self, plan: Plan, style: Style, accuracy: np.ndarray, tasks: Task, runs: Run
    ) -> None:
        self.plan, self.style = plan, style if style is Style.compact else Style.plain
        fixed = (tasks, accuracy) if style is Style.compact else jax.device_put((tasks, accuracy))
        self._step = lambda runs, sums: programs.step_from_sums(
            fixed[0], runs, sums, fixed[1], style=self.style
        )
        self.progress: tuple[Run, list[np.ndarray]] = runs, []
        size = 1 + sum(leaf[0].size for leaf in jax.tree.leaves(runs.point))
        self.sums = np.zeros((len(runs.status), size), runs.passes.dtype)
        # A step of runs marked as ended changes nothing, and gives the first pass its constants.
        ended = replace(runs, status=runs.status + Status.budget)
        self.scorer = self._step(ended, self.sums)[2]

    def step(self) -> bool:
        """Use up ``sums``. Returns whether any run goes on."""
        runs, lines = self.progress
        runs, found, self.scorer = self._step(runs, self.sums)
        line = np.asarray(found)
        self.progress, self.sums = (runs, [*lines, line[:, :3]]), np.zeros_like(self.sums)
        return bool((line[:, 3] == Status.running).any())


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
        seconds = shape.seconds(rows) * sum(len(leg.sums) for leg in groups[0])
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
            (
                leg,
                np.asarray(
                    programs.partial_sums(leg.plan, source.mesh, leg.scorer, rows, style=leg.style)[
                        0
                    ]
                ),
            )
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

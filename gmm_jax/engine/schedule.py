"""Decide how a set of runs is computed: kernels, lanes, threads and block lengths.

Every choice rests on shapes and estimated costs, never on a clock, so results repeat exactly.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from gmm_jax.core.device import chosen, on_cpu
from gmm_jax.core.estep import Plan
from gmm_jax.core.lifted import lifts_squares
from gmm_jax.core.planning import FEW_ROWS, Shape
from gmm_jax.data.sources import mesh_for
from gmm_jax.data.tiles import tile_rows
from gmm_jax.engine.compiling import Style, can_be_compact
from gmm_jax.engine.placement import placed
from gmm_jax.engine.runtime import cores

# In estimated seconds.
LONGEST_CALL = 0.2
COMPILING = 1.5
TINY_STEP = 2e-5
WAKING_A_THREAD = 2e-4
SPLITTING = 8e-4
# An accelerator, as a number of CPU cores.
ACCELERATION = 100
# Most runs of a search, a grid or groups end within this many steps.
SHORT_RUN = 64


class Work(Enum):
    """What the runs are for. All but the first end at very different times."""

    runs = auto()
    search = auto()
    grid = auto()
    groups = auto()


class Precision(NamedTuple):
    """A pass begins in ``first`` and moves to ``last`` if it must."""

    first: str
    last: str


def power_of_two(n: float) -> int:
    """The least power of two that is at least ``n``."""
    return 1 << max(int(np.ceil(n)) - 1, 0).bit_length()


def step_seconds(shape: Shape, rows: int) -> float:
    return shape.seconds(rows) / (1 if on_cpu() else ACCELERATION)


def _width(shape: Shape, rows: int, runs: int, work: Work) -> int:
    """Lanes share a chunk's features, and share the fixed cost of each operation."""
    step = step_seconds(shape, rows)
    if not on_cpu():
        return min(power_of_two(runs), power_of_two(0.02 / step), 1024)
    if work is Work.groups:
        return min(power_of_two(3e-5 / step), 64)
    if work is not Work.runs:
        return min(power_of_two((4e-5 if work is Work.search else 4e-4) / step), 4)
    useful = max(power_of_two(48 / shape.components), min(power_of_two(2e-4 / step), 128))
    return min(useful, power_of_two(runs / cores()), power_of_two(LONGEST_CALL / step / 4))


def _deepest(shape: Shape, rows: int, width: int, work: Work, compact: bool) -> int:
    """The most units that one call should take."""
    if compact and work is Work.groups:
        # As many as leave time for a short run each, though rounded up: see `Schedule.forgets`.
        return min(power_of_two(LONGEST_CALL / shape.seconds(rows) / (2 * SHORT_RUN)), 256)
    # Each call costs the host about as much as copying the state of this many units.
    light = 2**11 // (width * shape.components * (shape.features + shape.dims))
    return min(power_of_two(2 * light), 64) if compact else min(power_of_two(light), 16)


def _pays_to_split(seconds: float, runs: int, work: Work, workers: int) -> bool:
    """Whether threads should share each pass, and not take a run each."""
    if work is Work.search:
        return workers > 1 and seconds > 3 * SPLITTING
    return work is Work.runs and runs < workers and seconds > SPLITTING


@dataclass(frozen=True)
class Schedule:
    """``ladder`` lists (lifted, dtype) from fastest to most accurate. With ``split``, the host
    adds up each pass from pieces of the rows; otherwise whole blocks of steps are one call,
    which takes up to ``depth`` units of ``width`` runs. On ``device``, so many ``workers`` run at
    once, and a step of one run takes about ``step`` seconds."""

    shape: Shape
    rows: int
    work: Work
    ladder: tuple[tuple[bool, str], ...]
    width: int
    split: bool
    depth: int
    style: Style
    device: Any
    workers: int
    step: float

    @classmethod
    def choose(
        cls, shape: Shape, rows: int, precision: Precision, runs: int, work: Work, gaps: bool
    ) -> "Schedule":
        """For ``runs`` at a time."""
        seconds = shape.seconds(rows) * max(runs / cores(), 1)
        with placed(seconds, long_run=work is Work.runs):
            device, cpu, step = chosen(), on_cpu(), step_seconds(shape, rows)
            plain = not gaps and mesh_for(rows) is None
            small = shape.is_small(rows, batched=work is Work.runs and runs >= 8)
            compact = plain and small and can_be_compact()
            width = 1 if compact else _width(shape, rows, runs, work)
        split, workers = width * step > LONGEST_CALL, cores() if cpu else 1
        # A lone component's sums do not depend on it, and one compiled loop makes them only once.
        if not (plain and shape.components == 1):
            seconds = step * np.dtype(precision.first).itemsize / 8
            split |= _pays_to_split(seconds, runs, work, workers)

        tiny = step < TINY_STEP and runs <= 32 and rows * shape.components * shape.dims < 20_000
        ladder = [*((not compact, dtype) for dtype in precision), (False, precision.last)]
        if tiny or (work in (Work.grid, Work.groups) and rows <= FEW_ROWS):
            # The fast kernels could not repay a second program, or would share no features.
            ladder = ladder[-1:]
        style = Style.serial if work is Work.grid else Style.plain
        units = runs if compact and tiny else runs / width / workers
        depth = min(power_of_two(units), _deepest(shape, rows, width, work, compact))
        style = Style.compact if compact else style if cpu else Style.remote
        rungs = tuple(dict.fromkeys(ladder))
        return cls(shape, rows, work, rungs, width, split, depth, style, device, workers, step)

    @property
    def widest(self) -> "Schedule":
        """With only the rungs of the last precision. It is this one if there are no others."""
        rungs = tuple(rung for rung in self.ladder if rung[1] == self.ladder[-1][1])
        return self if rungs == self.ladder else replace(self, ladder=rungs)

    @property
    def most_steps(self) -> int:
        """The length of a call's trace, which is copied whether it is used or not."""
        return 256 if self.work in (Work.runs, Work.search) else SHORT_RUN

    @property
    def forgets(self) -> bool:
        """Whether a guarded solver starts afresh in each call. Most short runs end within one, and
        copying their state in and out would cost more than their steps."""
        short = self.work is Work.search or (self.work is not Work.runs and self.rows <= FEW_ROWS)
        return short and self.steps(self.width, 2**20) >= SHORT_RUN

    def plan(self, rung: int, width: int) -> Plan:
        lifted, dtype = self.ladder[rung]
        if self.style is Style.compact:
            return self.shape.unrolled(dtype, self.rows)
        plan = self.shape.plan(lifted, dtype, self.rows, width)
        # Under `vmap`, every branch would run.
        if plan.lifted and width == 1 and self.shape.may_skip(self.rows):
            return plan._replace(skips=True, chunk=tile_rows(self.rows))
        return plan

    def split_style(self, plan: Plan) -> Style:
        """How a piece of a split pass is compiled. Float64 is slow without the library."""
        shape = self.shape
        squares = shape.layout == "full" and lifts_squares(
            plan.lanes * shape.components, shape.dims
        )
        large = plan.lifted and squares and shape.features > 512 and plan.dtype == "float32"
        return self.style.unless_bundled(Style.unaided if large else Style.serial)

    def accuracy(self, rung: int) -> np.ndarray:
        plan = self.plan(rung, 1)
        reach = np.inf if rung == len(self.ladder) - 1 else plan.reach
        return np.array([reach, np.finfo(plan.dtype).eps], float)

    def threads(self, runs: int) -> int:
        """Groups bring their own threads. A short run takes about ten steps."""
        brief = self.style is Style.compact and 10 * runs * self.step < WAKING_A_THREAD
        return 1 if brief or self.work is Work.groups else self.workers

    def steps(self, width: int, units: int) -> int:
        """Steps between returns to the host, which drops finished runs and hears Ctrl-C.

        Split steps come back after every piece anyway, and stop only to report and to save.
        """
        step = self.step * width
        each = 1 if self.split else min(self.depth, -(-units // self.workers))
        steps = LONGEST_CALL / step / each
        if width > 1 and units > self.workers:
            steps = min(steps, 8 if self.work is Work.groups else max(0.01 / step, 16))
        return int(np.clip(steps * (10 if self.split else 1), 1, self.most_steps))

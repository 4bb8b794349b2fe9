"""A checked table and a model, ready to be solved from any starts by any solver."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import jax
import numpy as np

from gmm_jax.core.families import Family, family_named
from gmm_jax.core.model import Model
from gmm_jax.core.mstep import Fixed, project
from gmm_jax.core.params import Params
from gmm_jax.core.planning import Shape
from gmm_jax.core.variational import VariationalModel
from gmm_jax.data import limits, sampling, scaling
from gmm_jax.data.checks import Dataset
from gmm_jax.engine.compiling import program
from gmm_jax.engine.driver import Outcome, Watch, drive
from gmm_jax.engine.monitor import Task
from gmm_jax.engine.placement import placed
from gmm_jax.engine.runtime import precision, stack
from gmm_jax.engine.schedule import Schedule, Work
from gmm_jax.engine.tasks import Budget, build_tasks, fewest_rows, lightest_row, with_spare_slots
from gmm_jax.fitting import options, starts
from gmm_jax.fitting.ground import SURVEY_ROWS, Ground, check_size, choose_precision, sample_size
from gmm_jax.solvers import SOLVERS


@program()
def _projected(points: Params, family: Family) -> Params:
    return jax.vmap(project, (0, None))(points, family)


@dataclass(frozen=True, eq=False)
class Problem:
    """``slots`` pads the components and ``general`` uses `Family.generalised`, so that problems
    of different K and family can share one program."""

    ground: Ground
    k: int
    family_name: str
    prior: options.Prior | None = None
    fixed: Fixed | None = None
    ridge: float | None = None
    slots: int = 0
    general: bool = False

    @classmethod
    @precision()
    def of(
        cls, data: Dataset, k: int, family: str = "full", *, dtype: Any = None, prior: Any = None,
        fixed: Any = None, ridge: float | None = None, runs: int = 1, needs_starts: bool = True,
    ) -> "Problem":  # fmt: skip
        k, row = limits.count("k", k, "components"), family_named(family)
        check_size(data, k, row, runs)
        if data.labels is not None and data.labels.max() >= k:
            raise ValueError(f"the labels name {data.labels.max() + 1} components, but k is {k}")
        if not isinstance(prior, options.Prior | None):
            raise ValueError(f"prior must be a gmm_jax.Prior(), not {prior!r}")
        if prior is not None:
            prior.check_order(data.table.columns)
        if ridge is not None:
            limits.number("ridge", ridge)
        if fixed is not None:
            fixed = options.fixed_parts(fixed, k, row)
        if getattr(prior, "variational", False) and (fixed is not None or ridge is not None):
            raise ValueError("variational Bayes cannot be combined with fixed= or ridge=")
        sample = sampling.draw(
            data,
            sample_size(data, k)
            if needs_starts or prior
            else max(SURVEY_ROWS, 4 * k, 2 * data.values.shape[1]),
        )
        # Columns can be set aside unless the user has said something of their spread.
        stated = fixed, ridge, prior and prior.covariance
        plain = all(part is None for part in stated)
        distinct = len(sample.x)
        if distinct < k and not (sample.whole or needs_starts):
            distinct = len(sampling.draw(data, sample_size(data, k)).x)
        if distinct < k and prior is None and ridge is None:
            among = "the data" if sample.whole else "a sample of the data"
            raise ValueError(f"{k} components need {k} distinct rows, but {among} has {distinct}")
        scaled = scaling.choose(data, sample, row, plain)
        tiled = Shape.within(row, k, len(scaled.scale)).may_skip(len(data.values))
        ground = Ground(data, sample, scaled, choose_precision(data, dtype), tiled)
        return cls(ground, k, family, prior, fixed, ridge)

    @cached_property
    def family(self) -> Family:
        row = family_named(self.family_name)
        return row.generalised() if self.general else row

    @property
    def dims(self) -> int:
        return len(self.ground.scaling.scale)

    @cached_property
    def shape(self) -> Shape:
        shape = Shape.within(self.family, self.slots or self.k, self.dims)
        return shape._replace(spherical=False) if self.general else shape

    @cached_property
    def parameters(self) -> int:
        return options.parameter_count(self.family, self.k, self.dims, self.fixed)

    @property
    def variational(self) -> bool:
        return self.prior is not None and self.prior.variational

    @property
    def bounded(self) -> bool:
        """A prior or a ridge bounds the likelihood, and what is fixed is the user's choice."""
        held = self.fixed is not None and self.fixed.covariances.all()
        return bool(self.prior or self.ridge or held)

    @precision()
    def starts(
        self,
        init: Any,
        seed: int,
        runs: range,
        rows: int = 0,
        rounds: int = 10,
        tries: int = starts.TRIES,
    ) -> Params:
        """A start for each run: of a kind in `starts.KINDS`, from at most about ``rows`` rows."""
        ground, layout = self.ground, self.family.layout
        z, weights, labels = ground.scaling.z, ground.sample.weights, ground.sample.labels
        known = None
        if labels is not None:
            members = (labels == np.arange(self.k)[:, None]) * weights
            with np.errstate(invalid="ignore"):
                known = members @ z / members.sum(1, keepdims=True)
            if init == "random-responsibilities":
                raise ValueError("known labels need kmeans++ or random-rows starts")
        rows = max(rows or 2**14, 16 * self.k, 2 * self.k * self.dims)
        z, weights = sampling.thinned(z, weights, rows, far=True)

        def copies(a: Any, count: int) -> Any:
            return None if a is None else np.broadcast_to(a, (count, *a.shape))

        # Missing cells stand at the mean, which would make a mostly empty column look narrow.
        empty = 1 - ground.data.observed[ground.scaling.kept] / ground.data.total
        floor = ground.scaling.floor + np.maximum(2 * empty - 1, 0) / 4
        shape, rounds = (self.k, layout, floor), rounds if known is None else 0
        batch, made = max(2**19 // (len(z) * max(self.k, self.dims)), 1), []
        for first in range(0, len(runs), batch):
            some = runs[first : first + batch]
            zs, ws, centres = (copies(a, len(some)) for a in (z, weights, known))
            random = starts.streams(seed, some)
            made.append(
                starts.make(init, zs, ws, *shape, random, known=centres, rounds=rounds, tries=tries)
            )
        return stack(made)

    def given(self, init: Any) -> Params:
        """The user's starting parameters, one or a list, standardised and stacked."""
        init = [init] if isinstance(init, Params) else list(init)
        expected = (self.k, self.ground.data.values.shape[1])
        if wrong := {params.means.shape for params in init} - {expected}:
            raise ValueError(f"init has means of shape {wrong.pop()}, but k and x need {expected}")
        points = []
        for _, alike in groupby(init, lambda params: params.scales.shape):
            stacked = jax.tree.map(
                lambda *a: np.stack(a), *(replace(p, family=None) for p in alike)
            )
            with np.errstate(all="ignore"):
                points.append(self.ground.scaling.standardise(stacked, self.family.layout))
        point = stack(points)
        finite = all(np.isfinite(a).all() for a in (point.weights, point.means, point.scales))
        if not (finite and point.widths.all()):
            raise ValueError("init must be finite, with positive definite covariances")
        if self.fixed is not None and self.fixed.covariances.any():
            self._check_can_hold(init, point, self.fixed.covariances)
        return point

    @precision()
    def _check_can_hold(self, init: list[Params], points: Params, held: np.ndarray) -> None:
        """A start is moved into its family, which changes the volume of any that lay outside."""
        with placed():
            inside = jax.device_get(_projected(points, self.family))
        volumes = np.log(inside.widths * self.ground.scaling.scale).sum(-1)
        for params, volume in zip(init, volumes, strict=True):
            if (
                held & (abs(np.log(np.asarray(params.widths, float)).sum(-1) - volume) > 1e-5)
            ).any():
                raise ValueError(
                    f"the covariances of init are not in the family {self.family_name}, so they "
                    "cannot be fixed. Give some that are, or use the full family."
                )

    def tasks(
        self,
        solver: Any,
        points: Params,
        budget: Budget,
        seed: int = 0,
        first: int = 0,
        on_sample: bool = False,
        rough: bool = False,
    ) -> Task:
        """A task for each of the stacked ``points``, numbered from ``first``."""
        ground, family, present = (
            self.ground,
            self.family,
            np.arange(self.shape.components) < self.k,
        )
        data, scaled = ground.data, ground.scaling
        rows, unit = data.total, min(1.0, data.total / data.rows)
        if on_sample and not ground.sample.whole:
            rows, unit = ground.sample.weights.sum(), 1.0
        if self.prior is None:
            penalty = options.guard(scaled, present, unit)
        else:
            penalty = options.conjugate(self.prior, scaled, ground.sample.weights, family, present)
        ridge = None if self.ridge is None else self.ridge / scaled.scale**2
        model = (VariationalModel if self.variational else Model)(
            points, family, penalty, float(rows), self.fixed, ridge
        )
        floor = scaled.floor * (1 if self.fixed is None else ~self.fixed.covariances[:, None])
        fewest = 0 if self.bounded else fewest_rows(family, self.dims)
        rules = budget.rules(floor, fewest, lightest_row(ground.sample.weights.min(), unit))
        # The kernel for spheres cannot score a start of another shape.
        rough &= family.constrained and not self.shape.spherical
        rules = replace(rules, rough_start=rough)
        points = with_spare_slots(points, self.shape)
        return build_tasks(model, solver, rules, points, seed, first)

    def unpadded(self, params: Params) -> Params:
        """Stacked parameters without the spare slots."""
        return jax.tree.map(lambda a: a[:, : self.k], params)

    def schedule(self, runs: int, work: Work = Work.runs) -> Schedule:
        """A search or a grid runs on the sample."""
        ground = self.ground
        source = ground.source if work is Work.runs else ground.sample_source
        gaps = bool(ground.data.absent.any())
        return Schedule.choose(self.shape, len(source), ground.precision, runs, work, gaps)

    def solve(
        self,
        solver: Any,
        points: Params,
        budget: Budget,
        seed: int = 0,
        first: int = 0,
        watch: Watch | None = None,
        schedule: Schedule | None = None,
    ) -> Outcome:
        """Run ``solver`` from each of ``points`` on all the rows."""
        self.check_solver(solver)
        tasks = self.tasks(solver, points, budget, seed, first)
        outcome = drive(
            self.ground.source, tasks, schedule or self.schedule(len(tasks.seed)), watch
        )
        return outcome._replace(params=self.unpadded(outcome.params))

    def check_solver(self, solver: Any) -> None:
        name = getattr(solver, "name", None)
        if self.ridge is not None and name != "em":
            raise ValueError("ridge= changes the M step alone, so it needs solver em")
        if self.variational and not getattr(solver, "follows_em", False):
            able = [name for name, one in SOLVERS.items() if hasattr(one, "follows_em")]
            raise ValueError(f"variational Bayes needs one of the solvers {', '.join(able)}")

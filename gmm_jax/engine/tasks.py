"""Budgets, and the stacked tasks that the driver runs."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from gmm_jax.core.families import Family
from gmm_jax.core.kernels import NEVER
from gmm_jax.core.model import Model
from gmm_jax.core.params import Params
from gmm_jax.core.planning import Shape
from gmm_jax.data import limits
from gmm_jax.engine.monitor import Rules, Task
from gmm_jax.engine.runtime import widest
from gmm_jax.solvers import QN2

# On few rows, the default solver's history would cost more than its pass.
SHORT_MEMORY = QN2(memory=4)


@dataclass(frozen=True)
class Budget:
    """A run ends after ``max_passes``, or when 1,000 EM steps would gain under ``tol`` a row.

    `Rules` explains the rest.
    """

    max_passes: int = 2000
    tol: float = 1e-6
    stop_on_collapse: bool = True
    rival: float = -np.inf
    patience: float = 30.0
    brisk: float = 0.0

    def __post_init__(self) -> None:
        limits.count("max_passes", self.max_passes, "passes", least=0)
        limits.number("tol", self.tol)

    def rules(self, floor: np.ndarray, fewest: float, lightest: Any) -> Rules:
        stops = self.stop_on_collapse and self.tol > 0
        numbers = self.max_passes, self.tol, fewest, self.rival, self.patience, self.brisk
        passes, tol, fewest, rival, patience, brisk = map(float, numbers)
        return Rules(passes, tol, floor, fewest, lightest, stops, rival, patience, brisk)


def fewest_rows(family: Family, dims: int) -> int:
    """How many rows a component needs for the parts of its covariance that are its own."""
    if family.layout == "full" and not family.equal_axes:
        return dims + 1
    return 1 if family.equal_volume and family.equal_shape else 2


def lightest_row(least: Any, average: Any) -> Any:
    """The weight that a component's rows are counted in. A small peak's bins are light."""
    return np.clip(least, 1e-3 * average, 1)


def with_spare_slots(points: Params, shape: Shape) -> Params:
    """Stacked mixtures with their spare slots filled by weightless copies of the last component."""
    at, k = np.arange(shape.components), points.logits.shape[1]
    if len(at) == k:
        return points
    filled = jax.tree.map(lambda a: a.take(at, 1, mode="clip"), points)
    scales = points.scales if shape.layout == "shared" else filled.scales
    return Params(np.where(at < k, filled.logits, NEVER), filled.means, scales)


def _classes(structure: Any) -> tuple[Any, ...]:
    node = structure.node_data()
    return node and node[0], *map(_classes, structure.children())


def build_tasks(
    model: Model,
    solver: Any,
    rules: Rules,
    points: Params,
    seed: int,
    first: int = 0,
    own: Any = None,
    stacked: bool = False,
) -> Task:
    """One task for each of ``points``. Unless ``stacked``, they share one model and rules."""
    count, dtype = len(points.logits), widest()

    def cast(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        return array.astype(dtype) if array.dtype != dtype and array.dtype.kind == "f" else array

    def each(leaf: Any) -> np.ndarray:
        return cast(leaf)[None].repeat(count, 0)

    unstarted = replace(model, start=None)  # type: ignore[arg-type]
    model, rules = jax.tree.map(cast if stacked else each, (unstarted, rules))
    points = replace(points, logits=np.maximum(points.logits, NEVER))
    model = replace(model, start=jax.tree.map(cast, points))
    seeds = np.stack([np.full(count, seed % 2**31), first + np.arange(count)], 1)
    classes = type(model), _classes(jax.tree.structure(solver))
    return Task(model, jax.tree.map(each, solver), rules, seeds, own or {}, classes)

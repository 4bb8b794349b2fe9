"""Apply a fitted mixture to new rows, or draw rows from it, in blocks and on every core."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from gmm_jax.core import density
from gmm_jax.core.distribution import sample
from gmm_jax.core.estep import Plan, Rows
from gmm_jax.core.kernels import Gaussians
from gmm_jax.core.params import Params
from gmm_jax.core.planning import Shape
from gmm_jax.data import blocks, limits
from gmm_jax.data.checks import refuse_infinite
from gmm_jax.data.sources import by_gaps, most_gaps, padded
from gmm_jax.data.tables import Table
from gmm_jax.engine.compiling import program
from gmm_jax.engine.placement import placed
from gmm_jax.engine.runtime import cores, precision, spread, widest

BLOCK_CELLS = 2**19


@program(static=2)
def _answer(answer: Callable[..., Any], plan: Plan, params: Params, rows: Rows) -> Any:
    return density.by_row(answer, Gaussians.of(params), rows, plan)


def column_precisions(params: Params) -> Float[np.ndarray, "#components dims"]:
    """`Gaussians.precisions` on the host."""
    scales = np.asarray(params.scales)
    return scales**-2 if scales.ndim == 2 else (np.linalg.inv(scales) ** 2).sum(1)


def _lifted_reach(params: Params) -> float:
    """`Gaussians.reach` on the host, so that choosing a kernel compiles nothing."""
    return (column_precisions(params) * (np.abs(params.means) + params.widths) ** 2).sum(-1).max()


@precision()
def score(answer: Callable[..., Any], params: Params, table: Table) -> np.ndarray:
    """One of the functions of `density`, for every row of the table."""
    seconds = Shape.of(params).seconds(len(table.values)) / cores()
    with placed(seconds):
        return _score(answer, params, table)


def _score(answer: Callable[..., Any], params: Params, table: Table) -> np.ndarray:
    values, shape, dtype = table.values, Shape.of(params), widest()
    width = {
        density.probabilities: shape.components,
        density.expected_cells: shape.dims,
        density.certainty: 2,
    }.get(answer)
    limits.need_memory(8 * len(values) * (width or 1), "the result", "Score the rows in batches.")
    size = (len(values),) if width is None else (len(values), width)
    out = np.empty(size, np.int64 if answer is density.labels else np.float64)

    middle = params.weights @ params.means
    params = replace(params, means=params.means - middle, family=None)
    length = 1 << max((BLOCK_CELLS // max(shape.dims, width or 1)).bit_length() - 1, 10)
    length = min(length, 2**16)
    plan = shape.plan(True, dtype.name, length)
    if not plan.trusts(_lifted_reach(params)):
        plan = shape.plan(False, dtype.name, length)
    if len(values) <= 1024:
        plan = plan._replace(chunk=64)

    def answers(x: np.ndarray, gaps: int) -> np.ndarray:
        if answer is density.expected_cells and not gaps:
            return x
        seen, shift = (x - middle, 0 * middle) if x.itemsize > dtype.itemsize else (x, middle)
        rows = Rows(padded(seen), 0, len(x), shift, np.ones_like(middle), gaps=gaps)
        found = np.asarray(_answer(answer, plan, params, rows))[: len(x)]
        return (
            np.where(np.isnan(x), found + middle, x) if answer is density.expected_cells else found
        )

    def fill(span: slice) -> None:
        x = np.asarray(values[span])
        if np.isfinite(x).all():
            out[span] = answers(x, 0)
        else:
            refuse_infinite(table, span, x)
            for some in by_gaps(absent := np.isnan(x)):
                out[span][some] = answers(x[some], most_gaps(absent[some]))
        blocks.advise(values, span, "MADV_DONTNEED")

    spread(fill, blocks.spans(range(len(values)), length), cores())
    return out


@program(static=1)
def _draw(size: int, params: Params, seed: Any, block: Any) -> Any:
    return sample(params, jax.random.fold_in(jax.random.key(seed), block), size)


@precision()
def draw(params: Params, n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """``n`` points and their components. Blocks of one size mean that no ``n`` compiles again."""
    dims, middle = params.means.shape[1], params.weights @ params.means
    limits.need_memory(8 * n * (dims + 1), f"{n:,} samples", "Draw fewer at a time.")
    points, labels = np.empty((n, dims)), np.empty(n, int)
    params, size = replace(params, means=params.means - middle, family=None), max(2**15 // dims, 64)

    def fill(span: slice) -> None:
        drawn, which = jax.device_get(_draw(size, params, seed % 2**31, span.start // size))
        count = span.stop - span.start
        points[span], labels[span] = drawn[:count] + middle, which[:count]

    with placed():
        spread(fill, blocks.spans(range(n), size), cores())
    return points, labels

"""The E step: one pass over the rows, in chunks, for the likelihood and the statistics."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gmm_jax.core import factors, kernels
from gmm_jax.core.device import on_cpu
from gmm_jax.core.door import public
from gmm_jax.core.factors import Factors, Vectors
from gmm_jax.core.kernels import Chunk, Gaussians, Kernel, Scores, Some, down
from gmm_jax.core.lifted import lifted, spherical
from gmm_jax.core.missing import marginalising
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import choose, pytree, static
from gmm_jax.core.skipping import among_near


@pytree
class Stats:
    """What a pass at ``params`` found. With γ the responsibilities and d = x − μₖ, the sums
    over rows are ``counts`` = Σ γ, ``first`` = Σ γ d and ``second`` = Σ γ ddᵀ.

    Statistics of different rows add with ``+``, about the means of the first.
    """

    params: Params
    log_likelihood: Float[Array, ""]
    counts: Float[Array, " components"]
    first: Vectors
    second: Factors

    @classmethod
    def implied(cls, params: Params, counts: Float[Array, " components"]) -> "Stats":
        """The statistics of ``counts`` rows that have exactly the moments of ``params``."""
        scales = params.scales
        second = factors.each(factors.pool(counts, scales), scales) * factors.square(scales)
        return cls(params, jnp.zeros_like(counts[0]), counts, jnp.zeros_like(params.means), second)

    @property
    def sums(self) -> tuple[Array, Array, Array, Array]:
        return self.log_likelihood, self.counts, self.first, self.second

    def scatter_about(self, means: Vectors) -> Factors:
        """Σ γ (x − mean)(x − mean)ᵀ, from the sums about the old means."""
        shift, first, second = means - self.params.means, self.first, self.second
        rest = first - self.counts[:, None] * shift
        return second - factors.outer(first, shift, second) - factors.outer(shift, rest, second)

    def recentred(self, params: Params) -> "Stats":
        """The same responsibilities, summed about the means of ``params``."""
        first = self.first - self.counts[:, None] * (params.means - self.params.means)
        return replace(self, params=params, first=first, second=self.scatter_about(params.means))

    def __add__(self, other: "Stats") -> "Stats":
        if other.params is self.params:
            return Stats(self.params, *jax.tree.map(operator.add, self.sums, other.sums))
        return jax.vmap(operator.add)(self, other) if self.counts.ndim > 1 else _joined(self, other)

    def __radd__(self, zero: int) -> "Stats":
        """For `sum`."""
        return self if zero == 0 else NotImplemented


@public
def _joined(stats: Stats, other: Stats) -> Stats:
    # A running total may begin as all zeros, its parameters too.
    theirs = replace(other.params, family=stats.params.family)
    params = choose(stats.counts.sum() > 0, stats.params, theirs)
    return stats.recentred(params) + other.recentred(params)


@pytree
class Rows:
    """Rows ``start`` to ``stop`` of ``x``, seen as (x − shift) ÷ scale. The rest weigh nothing.

    A label of −1 is unknown. ``gaps`` is the most NaN cells that any row has. If ``turned``, ``x``
    is stored a column at a time, as chunks are.
    """

    x: Float[Any, "rows dims"] | Float[Any, "dims rows"]
    start: Int[Any, ""] | int
    stop: Int[Any, ""] | int
    shift: Float[Any, " dims"]
    scale: Float[Any, " dims"]
    weights: Float[Any, " rows"] | None = None
    labels: Int[Any, " rows"] | None = None
    gaps: int = static(0)
    turned: bool = static(False)

    @property
    def length(self) -> int:
        return self.x.shape[self.turned]

    def chunk(
        self, begin: Any, size: int, plan: "Plan", reread: bool
    ) -> tuple[Chunk, Bool[Array, " size"]]:
        """``size`` rows, and which of them count. Near the end they begin before ``begin``."""
        index = jnp.minimum(begin, self.length - size)
        index += jnp.arange(size, dtype=index.dtype)
        dims, dtype = len(self.shift), plan.dtype
        shift, scale = self.shift.astype(dtype)[:, None], self.scale.astype(dtype)[:, None]

        def read() -> Chunk:
            x = lax.dynamic_slice_in_dim(self.x, begin, size, int(self.turned)).astype(dtype)
            if self.turned:
                return x
            return jnp.stack(jnp.unstack(x, axis=1)) if plan.unrolled else x.T

        def seen(x: Chunk) -> Chunk:
            return jnp.where(index < self.stop, (x - shift) / scale, 0)

        # XLA would redo all this in each use of the chunk, but it cannot cross a branch. A plain
        # transposition is quick only if it comes before the branch. An accelerator would wait for
        # the host at a branch, and heeds a barrier. A vector has only one layout to cross it in.
        some = begin < self.stop
        if not on_cpu():
            x = lax.optimization_barrier(seen(read()).ravel()).reshape(dims, size)
        elif not (plan.unrolled or (reread and dims >= 12)):
            x = seen(read())
        elif plan.unrolled or self.turned:
            x = lax.cond(some, lambda: seen(read()), lambda: jnp.zeros((dims, size), dtype))
        else:
            x = lax.cond(some, seen, lambda x: 0 * x, read())
        return x, (index >= begin) & (index < self.stop)


class Plan(NamedTuple):
    """How a pass is computed. It changes the result by rounding only."""

    lifted: bool
    dtype: str
    chunk: int
    lanes: int = 1
    skips: bool = False
    unrolled: bool = False
    spherical: bool = False

    def kernel(self, g: Gaussians, gaps: int = 0, summing: bool = False) -> Kernel:
        if gaps:
            return marginalising(g, gaps)
        if self.spherical and len(g.centres) > 1:
            return spherical(g, self.dtype, self.lanes)
        if self.lifted:
            return lifted(g, self.dtype, self.lanes, summing)
        return kernels.centred(g, self.dtype, self.unrolled)

    def chunk_of(self, rows: Rows) -> int:
        # Rows with gaps hold a gaps × gaps matrix for each component.
        return min(max(self.chunk // (1 + rows.gaps), 16), rows.length)

    @property
    def reach(self) -> float:
        """The largest `Gaussians.reach` at which this plan is accurate."""
        limit = 1e4 if self.dtype == "float32" else 1e7
        return limit if self.lifted else limit**2 / 10 if self.dtype == "float32" else float("inf")

    def trusts(self, reach: Any) -> Any:
        """For a caller that has no second chance, with a margin."""
        return reach <= self.reach / 10


def normalise(scores: Scores) -> tuple[Float[Array, " rows"], Scores, Float[Array, " rows"]]:
    """``top``, ``shares`` and ``total``, such that the responsibilities are shares ÷ total, and
    log Σₖ exp(scoreₖ) is top + log total."""
    top = down(jnp.maximum, lax.stop_gradient(scores))
    shares = jnp.exp(scores - top)
    return top, shares, down(jnp.add, shares)


def sweep(g: Gaussians, rows: Rows, plan: Plan) -> tuple[Array, Array, Array, Array]:
    """The sums of `Stats`, in the dtype of ``g``. Nothing the size of rows × K is ever held."""
    kernel = plan.kernel(g, rows.gaps, summing=True)
    size, wide = plan.chunk_of(rows), g.centres.dtype

    def terms(begin: Any, x: Chunk, counted: Array, *some: Some) -> Any:
        scores, sums = kernel.score(x, *some)
        weights = counted.astype(scores.dtype)
        if rows.weights is not None:
            weights *= lax.dynamic_slice_in_dim(rows.weights, begin, size).astype(scores.dtype)
        if rows.labels is not None:
            labels = lax.dynamic_slice_in_dim(rows.labels, begin, size)
            possible = (labels < 0) | (labels == jnp.arange(len(scores))[:, None])
            scores = jnp.where(possible, scores, kernels.NEVER)
        top, shares, total = normalise(scores)
        if rows.weights is None and size % 8 == 0 and on_cpu():
            # Logarithms are slow, and totals lie between 1 and K, so eight can share one.
            logs = jnp.log(jnp.where(counted, total, 1).reshape(8, -1).prod(0))
            log_p = jnp.where(counted, top, 0).reshape(8, -1).sum(0) + logs
        else:
            log_p = weights * (top + jnp.log(total))
        return log_p, sums(shares * (weights / total))

    @jax.jit
    def chunk_sums(i: Any) -> Any:
        begin = rows.start + i * size
        x, counted = rows.chunk(begin, size, plan, kernel.rereads)
        work = partial(terms, begin, x, counted)
        skips = plan.skips and not rows.gaps and rows.labels is None
        found = among_near(g, x, counted, work) if skips else work()
        return jax.tree.map(lambda a: a.astype(wide), found)

    def add(i: Any, carry: Any) -> Any:
        totals, lost = carry
        if lost is None:
            return jax.tree.map(operator.add, totals, chunk_sums(i)), None
        # Kahan's compensated sum, for devices and callers without float64.
        owed = jax.tree.map(operator.sub, chunk_sums(i), lost)
        new = jax.tree.map(operator.add, totals, owed)
        return new, jax.tree.map(lambda n, old, term: (n - old) - term, new, totals, owed)

    if size == rows.length and not on_cpu():
        # An accelerator waits for the host at each turn of a loop.
        log_p, totals = chunk_sums(0)
    else:
        zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, wide), chunk_sums.eval_shape(0))
        chunks = (rows.stop - rows.start + size - 1) // size
        start = zeros, None if wide == jnp.float64 else zeros
        (log_p, totals), _ = lax.fori_loop(0, chunks, add, start)
    return log_p.sum() + kernel.omitted(totals), *kernel.finish(totals)

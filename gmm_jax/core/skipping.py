"""Leave out, for each chunk, the components whose responsibilities there are zero to rounding.

The bounds come from the chunk's own box, so the result never depends on the order of the rows.
Only the saving does.
"""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gmm_jax.core import factors
from gmm_jax.core.kernels import Chunk, Gaussians, Some, whiten


def score_range(
    g: Gaussians, low: Float[Array, " dims"], high: Float[Array, " dims"]
) -> tuple[Float[Array, " components"], Float[Array, " components"]]:
    """Bounds on each component's score anywhere in the box from ``low`` to ``high``."""
    away = (low + high) / 2 - g.centres
    middle = jnp.abs(whiten(g.whitening, away[..., None])[..., 0])
    slack = factors.apply(jnp.abs(g.whitening), ((high - low) / 2)[None])
    farthest, nearest = middle + slack, jnp.maximum(middle - slack, 0)
    return g.constants - (farthest**2).sum(1) / 2, g.constants - (nearest**2).sum(1) / 2


def among_near[T](
    g: Gaussians, x: Chunk, counted: Bool[Array, " rows"], work: Callable[[Some], T]
) -> T:
    """``work`` on components that leave less than one rounding error of any row to the rest."""
    k = len(g.constants)
    low, high = (side * jnp.where(counted, side * x, -jnp.inf).max(1) for side in (-1, 1))
    least, most = score_range(g, low, high)
    # Written so that NaN counts as near.
    near = k - (most < least.max() + math.log(jnp.finfo(x.dtype).eps / k)).sum()
    # Shapes are fixed, so there are a few sizes to choose from.
    sizes = [size for size in (max(k // 32, 8), max(k // 8, 24)) if 2 * size <= k]

    def nearest(size: int) -> T:
        return work(lax.top_k((most - least.max()).astype(jnp.float32), size)[1])

    branches = [*(partial(nearest, size) for size in sizes), partial(work, None)]
    return lax.switch((near > jnp.array(sizes)).sum(), branches)

"""Units and starts for many small groups at once."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from gmm_jax.core.families import Family
from gmm_jax.core.params import Params
from gmm_jax.data.scaling import Scaling
from gmm_jax.data.stack import Numbers, Stack
from gmm_jax.data.survey import survey
from gmm_jax.fitting import starts
from gmm_jax.fitting.runtime import pick, stack

Means = Float[np.ndarray, "groups components dims"]
# Each run's group, the fields of its `Scaling`, and its start.
Runs = tuple[Numbers, tuple[Any, ...], Params]
KINDS = ("kmeans++", "rescaled", "sphered", "random-rows")
# In widths. Two k-means starts whose means all lie this close are one start.
SAME_PLACE = 0.5


def make_runs(
    rows: Stack, groups: Numbers, family: Family, seed: int, tries: range, first_means: Means
) -> Runs | None:
    """Leaves out repeated starts, and groups with a direction that has no variance.

    Each group's very first start is noted in ``first_means``.
    """
    k = first_means.shape[1]
    x, weights = rows.padded(groups)
    with np.errstate(all="ignore"):
        seen = survey(x, weights)
        usable = (np.isfinite(seen.grain) & (seen.std > 1e-140) & (seen.std < 1e140)).all(-1)
        seen.z[~usable] = 0
        free = seen.unexplained(family.layout != "diagonal")
        usable &= (free > 1e-6).all(-1)
    if not usable.any():
        return None
    observed = (
        (weights[:, None] @ ~np.isnan(x))[:, 0] if rows.source.gaps else rows.totals[groups, None]
    )
    if not usable.all():
        seen, free, observed, weights, groups = pick(
            (seen, free, observed, weights, groups), usable
        )
    s = Scaling.of(seen, family, observed, free)

    made: list[Params] = []
    fresh, earlier = np.ones((len(tries), len(groups)), bool), [first_means[groups]]
    for i, run in enumerate(tries):
        # All groups draw the same numbers, so that none depends on which others there are.
        stream = starts.streams(seed, range(run, run + 1))
        random: Any = lambda *shape, one=stream: one(*shape).repeat(len(groups), 0)  # noqa: E731
        kind = KINDS[run % len(KINDS)]
        start = starts.make(kind, s.z, weights, k, family.layout, s.floor, random, rounds=2)
        made.append(start)
        if not run:
            first_means[groups] = start.means
        elif kind != "random-rows":
            fresh[i] = ~np.any([_same_place(start, means) for means in earlier], 0)
        earlier.append(start.means)
    if not len(which := np.nonzero(fresh)[1]):
        return None
    scaling = s.shift, s.scale, s.guard, s.floor, s.z[:, :0], s.offset
    return groups[which], pick(scaling, which), pick(stack(made), fresh.ravel())


def _same_place(start: Params, means: Means) -> Bool[np.ndarray, " groups"]:
    gaps = (start.means[:, :, None] - means[:, None]) / start.widths[:, :, None]
    return ((gaps**2).sum(-1).min(2) < SAME_PLACE**2).all(1)

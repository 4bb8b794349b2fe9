"""Starting points, made in NumPy from standardised rows so that nothing is compiled.

Every function takes a stack of data sets, or of copies of one, and makes one start from each.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int

from gmm_jax.core.params import Params
from gmm_jax.fitting.whitening import widths_apart

type Points = Float[np.ndarray, "sets rows dims"]
type Extended = Float[np.ndarray, "sets dims+2 rows"]
type Labels = Int[np.ndarray, "sets rows"]
type Weights = Float[np.ndarray, "sets rows"]
# Uniform numbers of the given shape for each set, from that set's own stream.
type Random = Callable[..., np.ndarray]
KINDS = ("kmeans++", "random-rows", "random-responsibilities")
PURSUITS = 4
# As in scikit-learn.
TRIES = 2
# In widths.
SAME_PLACE = 0.5


def streams(seed: int, runs: range) -> Random:
    """Run i draws from the stream (seed, i), whatever other runs there are."""
    generators = [np.random.default_rng([seed, run]) for run in runs]
    return lambda *shape: np.stack([generator.random(shape) for generator in generators])


def _extended(z: Points) -> Extended:
    """Rows as columns, over a one and their squared length: a product then gives distances."""
    out = np.empty((len(z), z.shape[2] + 2, z.shape[1]))
    out[:, :-2], out[:, -2] = z.mT, 1
    np.einsum("sdn,sdn->sn", out[:, :-2], out[:, :-2], out=out[:, -1])
    return out


def _distances(x: Extended, centres: Points) -> Float[np.ndarray, "sets centres rows"]:
    """Squared, and to rounding, so perhaps a little under zero."""
    lengths = np.einsum("skd,skd->sk", centres, centres)[..., None]
    return np.concatenate([-2 * centres, lengths, np.ones_like(lengths)], -1) @ x


def draw(
    x: Float[np.ndarray, "sets dims rows"], mass: Weights, uniform: Float[np.ndarray, "sets draws"]
) -> Points:
    """Rows drawn in proportion to ``mass``."""
    running = np.cumsum(mass, -1)
    at = (running[:, None] > (uniform * running[:, -1:])[..., None]).argmax(-1)
    return x[np.arange(len(x))[:, None], :, at]


def _nearest(x: Extended, centres: Points) -> Labels:
    # Two plain reductions vectorise, where argmin does not.
    distances, k = _distances(x, centres), centres.shape[1]
    numbers = np.arange(k, dtype=np.min_scalar_type(k))[:, None]
    return ((distances == distances.min(1, keepdims=True)) * numbers).max(1)


def _seed_centres(
    x: Extended, w: Weights, k: int, random: Random, tries: int, known: Points | None
) -> Points:
    """Greedy k-means++ (Arthur and Vassilvitskii 2007), which keeps the best of ``tries`` + log K
    rows for each centre. Without tries, distinct rows at random.

    Rows of ``known`` that are not NaN are centres already.
    """
    uniform, sets = random(k, tries + int(np.log(k)) if tries else 1), np.arange(len(x))
    centres = np.full((len(x), k, x.shape[1] - 2), np.nan) if known is None else known.copy()
    given = ~np.isnan(centres[0, :, 0])
    closest = _distances(x, centres[:, given]).min(1) if given.any() else None
    for j in np.flatnonzero(~given):
        if closest is None:
            tried = draw(x[:, :-2], w, uniform[:, j, :1])
        else:
            odds = np.maximum(closest, 0) if tries else closest > 1e-14 * x[:, -1]
            tried = draw(x[:, :-2], w * odds, uniform[:, j])
        after = _distances(x, tried)
        after = after if closest is None else np.minimum(after, closest[:, None], out=after)
        best = (after @ w[..., None])[..., 0].argmin(-1)
        centres[:, j], closest = tried[sets, best], after[sets, best]
        del after
    return centres


def _members(labels: Labels, w: Weights, k: int) -> Float[np.ndarray, "sets components rows"]:
    return (labels[:, None] == np.arange(k, dtype=labels.dtype)[:, None]) * w[:, None]


def _centres(x: Extended, w: Weights, labels: Labels, old: Points) -> Points:
    """Each group's mean, or its ``old`` centre if it is empty."""
    sums = _members(labels, w, old.shape[1]) @ x[:, :-1].mT
    counts = sums[..., -1:]
    return np.where(counts > 0, sums[..., :-1] / np.maximum(counts, 1e-300), old)


def _lloyd(x: Extended, w: Weights, centres: Points, rounds: int) -> Labels:
    labels = _nearest(x, centres)
    for _ in range(rounds):
        centres = _centres(x, w, labels, centres)
        labels, before = _nearest(x, centres), labels
        if (labels == before).all():
            break
    return labels


def _scatter(
    d: Float[np.ndarray, "sets dims rows"], members: Float[np.ndarray, "sets components rows"]
) -> Float[np.ndarray, "sets components dims dims"]:
    """Σ members ddᵀ, in a loop over whichever is fewer: components or columns."""
    if members.shape[1] <= d.shape[1]:
        return np.stack([(d * m[:, None]) @ d.mT for m in members.swapaxes(0, 1)], 1)
    return np.stack([members @ (d * column[:, None]).mT for column in d.swapaxes(0, 1)], -1)


def moments(
    z: Points, members: np.ndarray, layout: str, floor: np.ndarray, hard: bool = False
) -> Params:
    """The mixture with each component's weighted moments. Each borrows one row's worth of the
    pooled covariance, and is kept well above the collapse ``floor``."""
    counts, weights = members.sum(-1), members.sum(1, keepdims=True)
    total = counts.sum(1, keepdims=True)
    unit = total / np.maximum(np.count_nonzero(weights, -1), 1)
    means = members @ z / np.maximum(counts, 1e-300)[..., None]
    # Hard groups are summed about their own means, which keeps far, narrow ones exact.
    d = z.mT
    if hard:
        own = means.mT @ (members > 0).astype(float)
        d = np.subtract(d, own, out=own)
    first = means * (not hard)
    if layout == "diagonal":
        scatter = members @ (d**2).mT - counts[..., None] * first**2
        pooled = scatter.sum(1, keepdims=True) / total[..., None]
        scales = np.sqrt(
            (scatter + unit[..., None] * pooled) / (counts + unit)[..., None]
            + 4 * floor[..., None, :]
        )
    else:
        shared = layout == "shared"
        scatter = _scatter(d, weights if shared else members)
        if not hard:
            correction = (counts[..., None] * first)[..., None] * first[..., None, :]
            scatter -= correction.sum(1, keepdims=True) if shared else correction
        pooled = scatter.sum(1, keepdims=True) / total[..., None, None]
        rows = ((total if shared else counts) + unit)[..., None, None]
        covariances = (scatter + unit[..., None, None] * pooled) / rows
        ridge = 4 * floor[..., None, :] + 1e-12 * covariances.diagonal(axis1=-2, axis2=-1)
        scales = np.linalg.cholesky(covariances + ridge[..., None] * np.eye(z.shape[-1]))
    return Params(np.log(np.maximum(counts, unit) / total), means, scales)


def _pursue(z: Points, w: Weights, k: int, random: Random, rounds: int) -> Labels:
    """Groups among sphered rows, where no direction has more variance than another. They are
    first sought along the directions of least kurtosis (Peña and Prieto 2001), and of skew."""
    x = _extended(z)
    pull = x[:, :-2] * (w * (x[:, -1] - z.shape[2]))[:, None]
    skew = pull.sum(-1, keepdims=True)
    skew /= np.linalg.norm(skew, axis=1, keepdims=True) + 1e-300
    few = _extended(z @ np.concatenate([np.linalg.eigh(pull @ z)[1][..., : k + 1], skew], -1))
    tries, between = [], []
    for _ in range(PURSUITS):
        labels = _lloyd(few, w, _seed_centres(few, w, k, random, TRIES, None), 3)
        tries.append(_lloyd(x, w, _centres(x, w, labels, np.zeros_like(z[:, :k])), rounds))
        centres = _centres(x, w, tries[-1], np.zeros_like(z[:, :k]))
        between.append(((centres**2).sum(-1) * _members(tries[-1], w, k).sum(-1)).sum(1))
    return np.array(tries)[np.argmax(between, 0), np.arange(len(z))]


def _of_labels(
    z: Points, w: Weights, labels: Labels, k: int, layout: str, floor: np.ndarray
) -> Params:
    return moments(z, _members(labels, w, k), layout, floor, hard=True)


def repeats(start: Params, earlier: list[Params]) -> Bool[np.ndarray, " sets"]:
    """Whether a k-means start has all its means where one of ``earlier`` has."""
    sets, k = start.logits.shape
    apart = widths_apart(start, np.concatenate([other.means for other in earlier], 1))
    return (apart.reshape(sets, k, len(earlier), k).min(3) < SAME_PLACE).all(1).any(1)


def around(z: Points, w: Weights, centres: Points, layout: str, floor: np.ndarray) -> Params:
    """The moments of the rows nearest each centre."""
    return _of_labels(z, w, _nearest(_extended(z), centres), centres.shape[1], layout, floor)


def make(
    kind: str, z: Points, w: Weights, k: int, layout: str, floor: np.ndarray, random: Random,
    *, known: Points | None = None, units: np.ndarray | None = None, rounds: int = 10,
    tries: int = TRIES,
) -> Params:  # fmt: skip
    """One of `KINDS`, or k-means in other units. "sphered" whitens, which finds long parallel
    groups, and "pursuit" does that in many columns. "rescaled" divides the columns by ``units``."""
    if kind == "random-responsibilities":
        shares = random(k, z.shape[1])
        return moments(z, shares / shares.sum(1, keepdims=True) * w[:, None], layout, floor)
    if kind == "random-rows":
        centres = _seed_centres(_extended(z), w, k, random, 0, known)
        scales = moments(z, w[:, None], layout, floor).scales.repeat(
            1 if layout == "shared" else k, 1
        )
        return Params(np.zeros(centres.shape[:2]), centres, scales)

    space = z / units if kind == "rescaled" else z
    if kind in ("sphered", "pursuit"):
        overall = moments(z, w[:, None], "shared", floor)
        space = (np.linalg.inv(overall.scales[:, 0]) @ (z - overall.means).mT).mT
    if kind == "pursuit":
        return _of_labels(z, w, _pursue(space, w, k, random, rounds), k, layout, floor)
    x = _extended(space)
    labels = _lloyd(x, w, _seed_centres(x, w, k, random, tries, known), rounds)
    return _of_labels(x[:, :-2].mT if space is z else z, w, labels, k, layout, floor)

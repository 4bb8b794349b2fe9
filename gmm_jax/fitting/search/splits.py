"""Find where each component of a mixture would best be cut in two."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gmm_jax.core.params import Params

# In nats for each of a component's own rows.
CHANCE_GAIN = 0.12


class Splits(NamedTuple):
    """For each component and way to halve it: the estimated gain a row, and the two halves."""

    gain: Float[np.ndarray, "components ways"]
    shares: Float[np.ndarray, "components ways 2"]
    directions: Float[np.ndarray, "components ways dims"]
    centres: Float[np.ndarray, "components ways 2"]
    variances: Float[np.ndarray, "components ways 2"]


def find_splits(
    params: Params,
    white: Float[np.ndarray, "components dims rows"],
    counts: np.ndarray,
    rng: np.random.Generator,
) -> Splits:
    """Cut each component's whitened rows across a few telling directions, at the best place."""
    k, dims, n = white.shape
    scales, radius = np.asarray(params.scales), (white**2).sum(1, keepdims=True)
    # Two equal groups show as low kurtosis, and unequal ones as skew or heavy tails.
    kurtosis = np.linalg.eigh((white * radius) @ white.mT)[1] if dims <= 64 else None
    longest = (
        np.eye(dims)[scales.argmax(1)]
        if scales.ndim == 2
        else np.linalg.eigh(scales.mT @ scales)[1][..., -1]
    )
    ways = [
        np.broadcast_to(longest, (k, dims)),
        (white * radius).sum(-1),
        rng.normal(size=(k, dims)),
    ]
    ways += [] if kurtosis is None else [kurtosis[..., 0], kurtosis[..., -1]]
    directions = np.stack(ways, 1) + 1e-12
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)

    along = np.sort(directions @ white, -1)
    left = np.arange(n // 16, n - n // 16 + 1)
    share = np.stack([left, n - left])[:, None, None] / n

    def averages(a: np.ndarray) -> Float[np.ndarray, "2 components ways cuts"]:
        sums = np.cumsum(a / n, -1)
        below = sums[..., left[0] - 1 : left[-1]]
        return np.stack([below, sums[..., -1:] - below]) / share

    centres = averages(along)
    variances = np.maximum(averages(along**2) - centres**2, 0)
    # A half with few distinct rows looks narrower than it is.
    doubt = 2 / np.maximum(counts[:, None, None] * share, 1e-9)
    variances = (variances + doubt) / (1 + doubt)
    gain = (share * np.log(share**2 / variances)).sum(0) / 2
    # A hard cut through one Gaussian loses about this much, and EM wins it back.
    gain += np.log(along.var(-1, keepdims=True) + 1e-12) / 2 + 0.4 * np.sqrt(share.prod(0))
    cut = gain.argmax(-1)
    at = np.arange(k)[:, None], np.arange(len(ways)), cut
    # The best of many cuts gains a little by chance, which must not let a heavy, sound
    # component outrank a light one that is clearly two.
    gain = np.maximum(gain[at] - CHANCE_GAIN, np.maximum(gain[at], 0.01) / 50)
    gain *= params.weights[:, None]
    centres, variances = (np.moveaxis(a, 0, -1)[at] for a in (centres, variances))
    return Splits(gain, share[:, 0, 0].T[cut], directions, centres, variances)

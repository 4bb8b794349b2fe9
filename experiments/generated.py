"""Data drawn from known mixtures."""

import numpy as np
from jaxtyping import Float
from scipy.spatial.distance import pdist
from scipy.stats import ortho_group

Rows = Float[np.ndarray, "rows dims"]
# Rows, K and D of every quick run: one shape compiles once.
TINY = 300, 3, 2


def three_groups(seed: int) -> Rows:
    rng = np.random.default_rng(seed)
    groups = [
        ([2, 2], [[1, 0], [0, 1]], 80),
        ([10, 8], [[1, 0], [0, 4]], 100),
        ([4, 13], [[2, 1], [1, 3]], 120),
    ]
    return np.concatenate([rng.multivariate_normal(*group) for group in groups])


def separated(
    rows: int, k: int, dims: int, separation: float, eccentricity: float, seed: int
) -> Rows:
    """Equal clusters with a mean variance of 1, each turned at random.

    The closest two means are ``separation`` apart, and a cluster's longest axis is
    ``eccentricity`` times its shortest.
    """
    rng = np.random.default_rng(seed)
    # The most even of many layouts, so that one close pair does not set the scale for the rest.
    layouts = rng.uniform(size=(500, k, dims))
    means = max(layouts, key=lambda m: pdist(m).min() / pdist(m).mean())
    means *= separation / pdist(means).min()
    widths = np.geomspace(1, eccentricity, dims)
    widths /= np.sqrt(np.mean(widths**2))
    scales = ortho_group.rvs(dims, k, rng) * widths
    labels = np.arange(rows) % k
    return means[labels] + np.einsum("nij,nj->ni", scales[labels], rng.normal(size=(rows, dims)))

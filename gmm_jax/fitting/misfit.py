"""Judge on the host whether a mixture's components look Gaussian. Leading axes are data sets."""

import numpy as np
from jaxtyping import Float

from gmm_jax.core.params import Params

White = Float[np.ndarray, "*sets components dims rows"]
ByRow = Float[np.ndarray, "*sets components rows"]


def whitened(params: Params, x: Float[np.ndarray, "*sets #components dims rows"]) -> White:
    """Rows as each component sees them."""
    scales, means = np.asarray(params.scales), params.means[..., None]
    if scales.ndim < means.ndim:
        return (x - means) / scales[..., None]
    whitening = np.broadcast_to(np.linalg.inv(scales), (*means.shape[:-1], means.shape[-2]))
    white = whitening @ x
    white -= whitening @ means
    return white


def lengths(white: White) -> ByRow:
    return np.einsum("...dn,...dn->...n", white, white)


def gaps(
    params: Params, points: Float[np.ndarray, "*sets points dims"]
) -> Float[np.ndarray, "*sets components points"]:
    """How far each point lies from each component, in that component's widths."""
    return np.sqrt(lengths(whitened(params, points.mT[..., None, :, :])))


def responsibilities(
    params: Params, squares: ByRow
) -> tuple[ByRow, ByRow, Float[np.ndarray, "*sets 1 rows"]]:
    """From `lengths`. Also gives the scores and log-densities, less a constant."""
    scores = (params.log_weights - np.log(params.widths).sum(-1))[..., None] - squares / 2
    top = scores.max(-2, keepdims=True)
    gamma = np.exp(np.maximum(scores - top, -200))
    total = gamma.sum(-2, keepdims=True)
    return gamma / total, scores, top + np.log(total)


def log_density(params: Params, z: Float[np.ndarray, "rows dims"]) -> Float[np.ndarray, " rows"]:
    """Less a constant."""
    return responsibilities(params, lengths(whitened(params, z.mT[None])))[2][0]


def moment_count(dims: int) -> int:
    """How many numbers `misfit` tests in each component."""
    return (dims + 1) * (dims + 2) // 2


def misfit(
    params: Params,
    z: Float[np.ndarray, "*sets rows dims"],
    weights: Float[np.ndarray, "*sets rows"],
) -> Float[np.ndarray, "*sets components"]:
    """About standard normal for a Gaussian component, and large for one that is two, or askew.

    It is a χ² test of the first two moments within a Gaussian window, given those of the whole.
    A hole or a peak shows there on few rows, where skew and kurtosis would be lost in noise.
    """
    squares = lengths(white := whitened(params, np.ascontiguousarray(z.mT)[..., None, :, :]))
    members = responsibilities(params, squares)[0] * weights[..., None, :]
    dims = white.shape[-2]
    rate = dims**-0.5
    window, once, twice = np.exp(-rate / 2 * squares), 1 / (1 + rate), 1 / (1 + 2 * rate)
    # Each moment is taken less its regression on those of the whole.
    slopes = once ** (dims / 2 + np.arange(3))
    variances = twice ** (dims / 2 + np.arange(3)) - slopes**2
    variances[0] -= dims / 2 * (rate * slopes[1]) ** 2
    mass = (members * (window - slopes[0] + rate / 2 * slopes[1] * (squares - dims))).sum(-1)
    first = white @ (members * (window - slopes[1]))[..., None]
    second = (white * (members * (window - slopes[2]))[..., None, :]) @ white.mT
    uneven = (second**2).sum((-2, -1)) - np.trace(second, 0, -2, -1) ** 2 / dims
    total = np.stack([mass**2, (first**2).sum((-2, -1)), uneven / 2], -1) @ (1 / variances)
    freedom, rows = moment_count(dims) - 1, (members**2).sum(-1) + 1e-300
    # Wilson and Hilferty's cube root.
    return (np.cbrt(total / rows / freedom) - 1 + 2 / (9 * freedom)) * np.sqrt(4.5 * freedom)

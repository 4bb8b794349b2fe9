"""Judge on the host whether a mixture's components look Gaussian. Leading axes are data sets."""

import numpy as np
from jaxtyping import Float

from gmm_jax.core.params import Params
from gmm_jax.fitting.whitening import ByRow, White, lengths, responsibilities, whitened


def moment_count(dims: int) -> int:
    """How many numbers `misfit` tests in each component."""
    return (dims + 1) * (dims + 2) // 2


def misfit(
    params: Params,
    z: Float[np.ndarray, "*sets rows dims"],
    weights: Float[np.ndarray, "*sets rows"],
) -> Float[np.ndarray, "*sets components"]:
    """`white_misfit` of each component, on its share of these rows."""
    squares = lengths(white := whitened(params, np.ascontiguousarray(z.mT)[..., None, :, :]))
    return white_misfit(
        white, squares, responsibilities(params, squares)[0] * weights[..., None, :]
    )


def white_misfit(
    white: White, squares: ByRow, members: ByRow
) -> Float[np.ndarray, "*sets components"]:
    """About standard normal for a Gaussian component, and large for one that is two, or askew.

    It is a χ² test of the first two moments within a Gaussian window, given those of the whole.
    A hole or a peak shows there on few rows, where skew and kurtosis would be lost in noise.
    """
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

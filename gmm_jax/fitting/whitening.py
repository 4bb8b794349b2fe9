"""Rows as a mixture's components see them, on the host. Leading axes are data sets."""

import numpy as np
from jaxtyping import Float

from gmm_jax.core.params import Params

type White = Float[np.ndarray, "*sets components dims rows"]
type ByRow = Float[np.ndarray, "*sets components rows"]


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


def widths_apart(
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

"""Take from a column most of what others determine of it, where that is nearly all.

Of an end time beside a start time, a covariance in float64 would round the duration away.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gmm_jax.core.params import Params


def triangular(a: Float[np.ndarray, "*stack dims more"]) -> Float[np.ndarray, "*stack dims dims"]:
    """The Cholesky factor of a aᵀ, without forming it."""
    lower = np.asarray(np.linalg.qr(a.mT, mode="r")).mT
    return lower * np.sign(lower.diagonal(0, -2, -1))[..., None, :]


class Shear(NamedTuple):
    """x − slopes (x − mean), which keeps volumes. A missing cell stays so, and spreads to none."""

    mean: Float[np.ndarray, " dims"]
    slopes: Float[np.ndarray, "dims dims"]

    def rows(self, x: Float[np.ndarray, "*rows dims"]) -> Float[np.ndarray, "*rows dims"]:
        return x - np.nan_to_num(x - self.mean) @ self.slopes.T

    def factors(self, scales: Float[np.ndarray, "*stack dims more"]) -> np.ndarray:
        return triangular(scales - self.slopes @ scales)

    def undo(self, params: Params) -> Params:
        """Leading axes are runs."""
        same = np.eye(len(self.mean))
        back = Shear(self.mean, same - np.linalg.inv(same - self.slopes))
        return replace(params, means=back.rows(params.means), scales=back.factors(params.scales))

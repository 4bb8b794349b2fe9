"""Between `Params` and scikit-learn's arrays, whose shapes depend on the family."""

from typing import Any

import numpy as np

from gmm_jax.core.families import Family
from gmm_jax.core.params import Params, checked_scales

SPREADS = ("covariances_", "precisions_cholesky_", "precisions_")


def shape_of(family: Family, k: int, dims: int) -> tuple[int, ...]:
    shapes = {"full": (k, dims, dims), "shared": (dims, dims), "diagonal": (k, dims)}
    return (k,) if family.spherical else shapes[family.layout]


def spreads(params: Params, family: Family) -> dict[str, np.ndarray]:
    """The three attributes that describe the covariances."""
    scales = np.asarray(params.scales)
    if family.layout == "diagonal":
        scales = scales[:, 0] if family.spherical else scales
        return dict(zip(SPREADS, (scales**2, 1 / scales, scales**-2), strict=True))
    scales = scales[0] if family.layout == "shared" else scales
    upper = np.triu(np.linalg.inv(scales.mT))
    return dict(zip(SPREADS, (scales @ scales.mT, upper, upper @ upper.mT), strict=True))


def checked(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(value, float)
    if array.shape != shape:
        raise ValueError(f"{name} should have the shape {shape}, but has {array.shape}")
    return array


def scales_from(name: str, value: Any, family: Family, k: int, dims: int) -> Any:
    """`Params.scales` from one of `SPREADS`, or from ``precisions_init``."""
    array, diagonal = checked(name, value, shape_of(family, k, dims)), family.layout == "diagonal"
    array = array[None] if family.layout == "shared" else array
    if name == "precisions_cholesky_":
        array = array**2 if diagonal else array @ array.mT
    try:
        with np.errstate(divide="ignore"):
            if name != "covariances_":
                array = 1 / array if diagonal else np.linalg.inv(array)
        return checked_scales(array.reshape(k, -1) * np.ones(dims) if diagonal else array)
    except ValueError:
        raise ValueError(f"{name} must be finite, symmetric and positive definite") from None


def assemble(weights: Any, means: np.ndarray, scales: Any) -> Params:
    plain = Params.from_moments(weights, means, np.ones(len(means)))
    return Params(plain.logits, plain.means, scales)

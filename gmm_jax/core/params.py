"""The parameters of a mixture."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gmm_jax.core import factors
from gmm_jax.core.promotion import usual_promotion
from gmm_jax.core.pytree import pytree, static


def namespace(*arrays: Any) -> Any:
    """NumPy unless some array is JAX's, which would cut float64 short while x64 is off."""
    if all(type(a) is np.ndarray for a in arrays):
        return np
    return jnp if any(isinstance(a, jax.Array) for a in jax.tree.leaves(arrays)) else np


@pytree
class Params:
    """p(x) = Σₖ πₖ N(x; μₖ, Σₖ), with π = softmax(logits) and Σₖ = scalesₖ scalesₖᵀ.

    ``scales`` holds Cholesky factors, or standard deviations in a diagonal family. Any values
    without a zero on a factor's diagonal are a valid mixture, so optax may move the leaves freely.
    The arrays are JAX's or NumPy's.
    """

    logits: Float[Any, " components"]
    means: Float[Any, "components dims"]
    scales: Float[Any, "#components dims *dims"]
    family: str | None = static(None)

    @classmethod
    @usual_promotion()
    def from_moments(cls, weights: Any, means: Any, covariances: Any) -> "Params":
        """Build from weights (K,), means (K, D) and covariances.

        Covariances are (K, D, D), one shared (1, D, D), diagonals (K, D), or variances (K,).
        In one dimension the means may be (K,).
        """
        xp = namespace(weights, means, covariances)
        arrays = [xp.asarray(a) for a in (weights, means, covariances)]
        dtype = xp.result_type(*arrays[1:], xp.float32)
        weights, means, covariances = (a.astype(dtype) for a in arrays)
        means = means[:, None] if means.ndim == 1 else means
        k, dims = weights.size, means.shape[-1] if means.ndim else 0
        layouts = [(k,), (k, dims), (k, dims, dims), (1, dims, dims)]
        if weights.ndim != 1 or means.shape != (k, dims) or covariances.shape not in layouts:
            raise ValueError(
                "expected weights (K,), means (K, D) and covariances (K, D, D), (1, D, D), (K, D) "
                f"or (K,), but the shapes are {', '.join(str(a.shape) for a in arrays)}"
            )
        family = "spherical" if covariances.ndim == 1 and dims > 1 else None
        if xp is np:
            _check_moments(weights, means, covariances)
        if covariances.ndim == 1:
            covariances = xp.broadcast_to(covariances[:, None], means.shape)
        # A weight that has underflowed to 0 must not turn every gradient into NaN.
        logits = xp.where(weights == 0, -np.inf, xp.log(xp.where(weights == 0, 1, weights)))
        root = checked_scales if xp is np else factors.root
        return cls(logits, means, root(covariances), family)

    @property
    def log_weights(self) -> Float[Any, " components"]:
        xp = namespace(self.logits)
        shifted = self.logits - self.logits.max(-1, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))

    @property
    def weights(self) -> Float[Any, " components"]:
        return namespace(self.logits).exp(self.log_weights)

    @property
    def variances(self) -> Float[Any, "#components dims"]:
        """The diagonals of the covariances."""
        if self.scales.ndim == self.means.ndim:
            return self.scales**2
        return (namespace(self.scales).tril(self.scales) ** 2).sum(-1)

    @property
    def widths(self) -> Float[Any, "#components dims"]:
        """Each column's standard deviation given the earlier columns: the factors' diagonals."""
        diagonal = self.scales.ndim == self.means.ndim
        return abs(self.scales if diagonal else self.scales.diagonal(0, -2, -1))

    @property
    @usual_promotion()
    def covariances(self) -> Float[Any, "components dims dims"]:
        xp, dims = namespace(self.scales), self.means.shape[-1]
        if self.scales.ndim == self.means.ndim:
            return self.scales[..., None] ** 2 * xp.eye(dims, dtype=self.scales.dtype)
        lower = xp.tril(self.scales)
        square = lower @ lower.mT if xp is np else factors.square(lower)
        return xp.broadcast_to(square, (*self.means.shape, dims)).copy()


def _check_moments(weights: np.ndarray, means: np.ndarray, covariances: np.ndarray) -> None:
    if not all(np.isfinite(a).all() for a in (weights, means, covariances)):
        raise ValueError("weights, means and covariances must be finite")
    if weights.min() < 0 or weights.sum() == 0:
        raise ValueError("weights must not be negative, nor all zero")
    square = covariances.shape == 2 * means.shape[1:] and covariances.size > 1
    if square and np.allclose(covariances, covariances.T, atol=0) and _is_definite(covariances):
        raise ValueError(
            "with K = D, these covariances could be one shared matrix or K diagonals. For a shared "
            "one, pass covariances[None]. For diagonals, use Params(log weights, means, standard "
            "deviations)."
        )


def _is_definite(matrix: np.ndarray) -> bool:
    widths = np.sqrt(np.maximum(matrix.diagonal(), 0))
    return widths.all() and np.linalg.eigvalsh(matrix / widths / widths[:, None])[0] > 1e-6


def checked_scales(covariances: np.ndarray) -> Any:
    """The factors of (K, D) variances or of a stack of matrices, on the host."""
    if not np.isfinite(covariances).all():
        raise ValueError("covariances must be finite")
    if covariances.ndim == 2:
        if covariances.min() <= 0:
            raise ValueError("variances must be positive")
        return np.sqrt(covariances)
    try:
        scales = np.linalg.cholesky(covariances)
    except np.linalg.LinAlgError:
        raise ValueError("covariances must be positive definite") from None
    widths = np.linalg.norm(scales, axis=-1)
    if (np.abs(covariances - covariances.mT) > 1e-4 * widths[..., None] * widths[:, None]).any():
        raise ValueError("covariances must be symmetric")
    return scales

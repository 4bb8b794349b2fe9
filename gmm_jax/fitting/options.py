"""A user's priors and fixed parameters, checked and put into standardised units."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmm_jax.core.families import Family
from gmm_jax.core.mstep import Fixed
from gmm_jax.core.penalty import Penalty
from gmm_jax.data import limits
from gmm_jax.data.scaling import Scaling

PARTS = ("weights", "means", "covariances")


@dataclass(frozen=True)
class Prior:
    """A conjugate prior, in the data's units. What is left as None follows the data.

    Weights are Dirichlet(``concentration``). Each covariance is inverse-Wishart with ``dof``
    degrees of freedom and scale ``covariance`` (a matrix, a diagonal or a number). Each mean is
    normal about ``mean``, with its covariance over ``mean_strength``.

    The fit is the posterior's mode, or with ``variational`` a variational posterior's centre.
    """

    concentration: float | None = None
    mean: Any = None
    mean_strength: float | None = None
    covariance: Any = None
    dof: float | None = None
    variational: bool = False

    def check_order(self, columns: tuple[str, ...]) -> None:
        """Its parts go with the columns by position, so a pandas object must not say otherwise."""
        for name in ("mean", "covariance"):
            for axis in getattr(getattr(self, name), "axes", ()):
                if (names := tuple(map(str, axis))) != columns and set(names) == set(columns):
                    raise ValueError(
                        f"the prior's {name} has the data's columns in another order. Reorder it."
                    )


def guard(scaling: Scaling, present: np.ndarray, unit: Any) -> Penalty:
    """The faint penalty of a plain fit. It keeps a collapsing covariance invertible."""
    zero: Any = np.zeros(scaling.guard.shape[:-1])
    scatter: Any = (scaling.guard * np.asarray(unit)[..., None])[..., None, :]
    return Penalty(present + zero[..., None], scatter, zero, 0 * scaling.guard, zero, zero)


def conjugate(
    prior: Prior, scaling: Scaling, weights: np.ndarray, family: Family, present: np.ndarray
) -> Penalty:
    """Defaults follow mclust for the mode, and scikit-learn for variational Bayes."""
    k, dims, scale, layout = present.sum(), len(scaling.scale), scaling.scale, family.layout
    variational, diagonal = prior.variational, layout == "diagonal"
    tied_parts = family.equal_volume or family.equal_shape
    if variational and family.constrained and (tied_parts or not diagonal):
        raise ValueError("variational Bayes needs the full, tied or diag family")

    def given(name: str, default: float, least: float, strictly: bool) -> float:
        value = default if getattr(prior, name) is None else getattr(prior, name)
        return limits.number(f"the prior's {name}", value, least, strictly)

    alpha = given("concentration", 1 / k if variational else 1, not variational, variational)
    strength = given("mean_strength", 1 if variational else 0.01, 0, True)
    dof = given("dof", dims if variational else dims + 2, 0 if diagonal else dims - 1, True)

    mean = np.zeros(dims) if prior.mean is None else _given_mean(prior.mean, scaling)
    if prior.covariance is None:
        z, rows = scaling.z, max(weights.sum(), len(weights), 2)
        weighted = z * (weights / weights.sum() * rows / (rows - 1))[:, None]
        scatter = (weighted * z).sum(0) if diagonal else weighted.T @ z
        if len(z) <= dims and not diagonal:
            scatter = np.diag(scatter.diagonal())  # As in mclust: so few rows leave it singular.
        scatter = scatter / (1 if variational else k ** (2 / dims))
        scatter = (scatter + (scaling.guard if diagonal else np.diag(scaling.guard)))[None]
    else:
        matrix = np.asarray(prior.covariance, float)
        matrix = matrix * np.eye(dims) if matrix.shape in [(), (dims,)] else matrix
        sound = matrix.shape == (dims, dims) and np.isfinite(matrix).all()
        matrix = matrix / np.outer(scale, scale) if sound else matrix
        if not sound or not np.allclose(matrix, matrix.T) or np.linalg.eigvalsh(matrix)[0] <= 0:
            raise ValueError(f"the prior's covariance must be positive definite, {dims} × {dims}")
        scatter = (matrix.diagonal() if diagonal else matrix)[None]

    if not variational:
        # The mode's exponents: the inverse-Wishart's, and one for each mean that it scales.
        alpha, dof = (
            alpha - 1,
            dof + (2 if diagonal else dims + 1) + (k if layout == "shared" else 1),
        )
    fields = present, scatter, dof, mean, strength, alpha
    return Penalty(*(np.asarray(a, float) for a in fields))


def _given_mean(mean: Any, scaling: Scaling) -> np.ndarray:
    """In standardised units."""
    mean, dims = np.asarray(mean, float), len(scaling.flat.mean if scaling.flat else scaling.scale)
    if mean.shape not in [(), (dims,)] or not np.isfinite(mean).all():
        raise ValueError(f"the prior's mean must be {dims} finite numbers")
    return scaling.locate(np.broadcast_to(mean, dims))


def fixed_parts(fixed: Any, k: int, family: Family) -> Fixed:
    """From a part's name, component numbers, a list of either, or {part: component numbers}.

    A mask may stand for the numbers.
    """
    masks = {part: np.zeros(k, bool) for part in PARTS}
    pairs: list[tuple[str, Any]]
    if isinstance(fixed, Mapping):
        pairs = list(fixed.items())
    else:
        items = [fixed] if isinstance(fixed, str | numbers.Integral) else list(fixed)
        pairs = [(item, True) for item in items if isinstance(item, str)]
        whole = [item for item in items if not isinstance(item, str)]
        pairs += [(part, whole) for part in PARTS]
    for part, which in pairs:
        if part not in PARTS:
            raise ValueError(f"cannot fix {part!r}: choose from {', '.join(PARTS)}")
        if np.asarray(which).dtype == bool:
            if np.shape(which) not in [(), (k,)]:
                raise ValueError(f"a mask of fixed components needs {k} entries, not {which!r}")
            masks[part] |= which
            continue
        if not np.isin(which, np.arange(k)).all():
            raise ValueError(f"fixed components must be numbers from 0 to {k - 1}, not {which!r}")
        masks[part][np.asarray(which, int)] = True
    held = masks["covariances"]
    tied = family.equal_volume or (family.equal_shape and not family.spherical) or family.rotates
    if tied and held.any() and not held.all():
        raise ValueError(
            "this family ties the covariances together, so all or none can be fixed; "
            "to fix some, use full, diag or spherical"
        )
    held = held[:1] if family.layout == "shared" else held
    return Fixed(masks["weights"], masks["means"], held)


def parameter_count(family: Family, k: int, dims: int, fixed: Fixed | None = None) -> int:
    """The free parameters of a mixture."""
    if fixed is None:
        return k - 1 + k * dims + family.parameters(k, dims)
    weights, means = (int((~np.asarray(mask)).sum()) for mask in (fixed.weights, fixed.means))
    held = np.asarray(fixed.covariances)
    covariances = 0 if held.all() else family.parameters(k - int(held.sum()), dims)
    return max(weights - 1, 0) + means * dims + covariances

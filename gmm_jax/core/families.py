"""The covariance families, and their maximum-likelihood estimates.

With Σₖ = λₖ Dₖ Aₖ Dₖᵀ, mclust's three letters say whether the volume λ, the shape A and the
orientation D are Equal across components, Variable, or the Identity (Celeux and Govaert 1995).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gmm_jax.core import factors, linalg
from gmm_jax.core.factors import Factors, each
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import pytree, static

type Counts = Float[Array, " #components"]
ALTERNATIONS = 2


def _free(family: "Family", counts: Counts, scatter: Factors, previous: Params) -> Factors:
    """No constraint beyond the layout: each covariance is its scatter over its count."""
    return factors.root(scatter / each(counts, scatter))


def _volume_and_shape(
    family: "Family", counts: Counts, scatter: Factors, previous: Params
) -> Factors:
    """A component's own shape is its scatter's. A common shape and the volumes alternate, each
    the best for the other."""
    dims = scatter.shape[-1]

    def width(scales: Factors) -> Counts:
        return jnp.exp(factors.log_det(scales) / dims)

    def sized(shapes: Factors, spread: Counts) -> Factors:
        volumes = jnp.where(family.equal_volume, spread.sum() / counts.sum(), spread / counts)
        return shapes * each(jnp.sqrt(volumes), shapes)

    def alternate(_: Any, scales: Factors) -> Factors:
        shape = factors.root((scatter / each(width(scales) ** 2, scatter)).sum(0, keepdims=True))
        shape = jnp.where(family.spherical, factors.identity(shape), shape)
        shape /= width(shape)
        return sized(shape, factors.white_trace(factors.invert(shape), scatter) / dims)

    start = previous.scales
    if factors.is_diagonal(scatter):
        start = jnp.abs(factors.diagonal(start))
    own = factors.root(scatter)
    own = sized(own / each(width(own), own), width(own) ** 2)
    return jnp.where(family.equal_shape, lax.fori_loop(0, ALTERNATIONS, alternate, start), own)


def _own_axes(family: "Family", counts: Counts, scatter: Factors, previous: Params) -> Factors:
    """Each component keeps the axes of its scatter, shortest first."""
    values, axes = linalg.eigh(scatter)
    values = jnp.maximum(values, values[:, -1:] * jnp.finfo(values.dtype).eps)
    return from_axes(axes, _volume_and_shape(family, counts, values, previous))


def _common_axes(family: "Family", counts: Counts, scatter: Factors, previous: Params) -> Factors:
    """Improve the shared axes by plane rotations, each the best for the current widths."""
    dims = scatter.shape[-1]
    index = jnp.arange(dims)

    def widths(turned: Float[Array, "dims dims components"]) -> Factors:
        return _volume_and_shape(family, counts, turned[index, index].T, previous)

    def best_turn(turn: Any, turned: Array) -> Float[Array, "2 dims 1"]:
        # Pairing i with (turn − i) mod D gives disjoint planes, and all planes in D turns.
        partner, along = (turn - index) % dims, turned[index, index]
        contrast = precision[partner] - precision
        across = (2 * contrast * turned[index, partner]).sum(1)
        within = (contrast * (along - along[partner])).sum(1)
        # At the origin, any angle will do and its derivative would be NaN.
        angle = jnp.arctan2(across, jnp.where((across == 0) & (within == 0), 1, within))
        angle = jnp.where(index < partner, angle, -angle[partner]) * (index != partner) / 2
        return jnp.stack([jnp.cos(angle), jnp.sin(angle)])[..., None]

    # The next turn is carried, or XLA would compute each sine again for every entry it multiplies.
    def rotate(turn: Any, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (axes, turned, (cos, sin)), partner = carry, (turn - index) % dims
        turned = turned * cos[:, None] + turned[partner] * sin[:, None]
        turned = turned * cos + turned[:, partner] * sin
        return axes * cos + axes[partner] * sin, turned, best_turn(turn + 1, turned)

    axes = axes_of(family, previous)[0]
    # Components go last, and axes are rows, so that a rotation moves whole stretches of memory.
    turned = jnp.moveaxis(linalg.product(linalg.product(axes.T, scatter), axes), 0, -1)
    precision = widths(turned).T ** -2
    still = jnp.zeros((2, dims, 1), turned.dtype).at[0].set(1)
    axes, turned, _ = lax.fori_loop(-1, dims, rotate, (axes.T, turned, still))
    return from_axes(axes.T, widths(turned))


def axes_of(family: "Family", params: Params) -> Float[Array, "#components dims dims"]:
    """The principal axes of a mixture in a family that constrains them, as columns."""
    covariances = params.covariances
    if family.estimator is _common_axes:
        # Uneven weights, so that mirror-image shapes do not cancel into a sphere.
        mix = params.weights * jnp.sqrt(jnp.arange(2, len(covariances) + 2))
        mix /= linalg.diagonal(covariances).sum(-1)
        covariances = (each(mix, covariances) * covariances).sum(0, keepdims=True)
    return linalg.eigh(covariances.astype(params.scales.dtype))[1]


def from_axes(axes: Factors, widths: Float[Array, "components dims"]) -> Factors:
    return linalg.cholesky(factors.square(axes * widths[:, None, :]))


@pytree
class Family:
    """One row of `FAMILIES`. The flags are data, so families that share an estimator share a
    compiled program, and one batch may mix them."""

    equal_volume: Any
    equal_shape: Any
    spherical: Any
    estimator: Callable[["Family", Counts, Factors, Params], Factors] = static(_free)
    layout: str = static("full")

    @property
    def constrained(self) -> bool:
        return self.estimator is not _free

    @property
    def rotates(self) -> bool:
        """Whether shape and orientation are tied differently, which needs explicit axes."""
        return self.estimator in (_own_axes, _common_axes)

    @property
    def equal_axes(self) -> Any:
        return self.estimator is _common_axes if self.rotates else self.equal_shape

    @property
    def scales_columns(self) -> bool:
        """Whether rescaling one column gives the same model in other units."""
        return not (self.rotates or self.spherical)

    def generalised(self) -> "Family":
        """The same family without its shortcut, to share a program with its neighbours."""
        return (
            self if self.constrained else replace(self, estimator=_volume_and_shape, layout="full")
        )

    def estimate(self, counts: Counts, scatter: Factors, previous: Params) -> Factors:
        """The factors that maximise −½ Σₖ (Nₖ log|Σₖ| + tr(Σₖ⁻¹ Sₖ)), or improve on
        ``previous`` in the families that have no closed form."""
        return self.estimator(self, counts, scatter, previous)

    def parameters(self, k: int, dims: int) -> int:
        """How many numbers the covariances take."""
        shape = 0 if self.spherical else (dims - 1) * (1 if self.equal_shape else k)
        angles = 0 if self.layout == "diagonal" else dims * (dims - 1) // 2
        return (1 if self.equal_volume else k) + shape + angles * (1 if self.equal_axes else k)


def _row(name: str, estimator: Any, layout: str) -> tuple[str, Family]:
    flags = np.array([name[0] == "E", name[1] != "V", name[1] == "I"])
    return name, Family(flags[0], flags[1], flags[2], estimator, layout)


FAMILIES = dict(
    [
        _row("EII", _volume_and_shape, "diagonal"),
        _row("VII", _volume_and_shape, "diagonal"),
        _row("EEI", _volume_and_shape, "diagonal"),
        _row("VEI", _volume_and_shape, "diagonal"),
        _row("EVI", _volume_and_shape, "diagonal"),
        _row("VVI", _volume_and_shape, "diagonal"),
        _row("EEE", _free, "shared"),
        _row("VEE", _volume_and_shape, "full"),
        _row("EVE", _common_axes, "full"),
        _row("VVE", _common_axes, "full"),
        _row("EEV", _own_axes, "full"),
        _row("VEV", _own_axes, "full"),
        _row("EVV", _volume_and_shape, "full"),
        _row("VVV", _free, "full"),
    ]
)
ALIASES = {"full": "VVV", "tied": "EEE", "diag": "VVI", "diagonal": "VVI", "spherical": "VII"}
# What mclust calls the two families of one column.
ALIASES |= {"e": "EII", "v": "VII"}


def family_code(name: str) -> str:
    """The three-letter name of a family given by any of its names."""
    code = ALIASES.get(str(name).lower(), str(name).upper())
    if code not in FAMILIES:
        raise ValueError(
            f"unknown family {name!r}: choose full, tied, diag, spherical, {', '.join(FAMILIES)}"
        )
    return code


def family_named(name: str) -> Family:
    return FAMILIES[family_code(name)]

"""The standardised units that solvers work in, and the way back to the data's own."""

from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Float, Int

from gmm_jax.core.families import Family
from gmm_jax.core.params import Params
from gmm_jax.data.checks import Dataset
from gmm_jax.data.flat import Flat, find_flat
from gmm_jax.data.relations import THIN
from gmm_jax.data.sampling import Sample
from gmm_jax.data.shear import Shear, triangular
from gmm_jax.data.survey import Columns, Survey, clock_step, survey


@dataclass(frozen=True, eq=False)
class Scaling:
    """z = (x − shift) ÷ scale, over the columns that are not flat and after any ``shear``.
    Leading axes are data sets.

    ``guard`` and ``floor`` are `Survey.collapse_scales` in the new units, and ``z`` is the sample
    in them. ``offset`` turns a log-likelihood of z into one of x.
    """

    shift: Columns
    scale: Columns
    guard: Columns
    floor: Columns
    z: Float[np.ndarray, "*sets rows dims"]
    offset: Float[np.ndarray, "*sets"]
    flat: Flat | None = None
    shear: Shear | None = None

    @classmethod
    def of(cls, seen: Survey, family: Family, observed: Columns, free: Columns) -> "Scaling":
        """``free`` is `Survey.unexplained`."""
        scale = seen.std
        if not family.scales_columns:
            scale = np.sqrt((scale**2).mean(-1, keepdims=True)) + 0 * scale
        guard, floor = (a / scale**2 for a in seen.collapse_scales(free))
        if family.spherical:
            # One variance serves all columns, so a coarse column cannot trap it alone.
            guard, floor = (a.min(-1, keepdims=True) + 0 * a for a in (guard, floor))
        z = seen.z if family.scales_columns else seen.z * (seen.std / scale)[..., None, :]
        return cls(seen.mean, scale, guard, floor, z, -(observed * np.log(scale)).sum(-1))

    @property
    def kept(self) -> np.ndarray | slice:
        return slice(None) if self.flat is None else self.flat.kept

    @property
    def columns(self) -> Int[np.ndarray, " dims"]:
        """The table's number for each column of z."""
        return np.arange(self.scale.shape[-1]) if self.flat is None else self.flat.kept

    def locate(self, x: Float[np.ndarray, "*points columns"]) -> Float[np.ndarray, "*points dims"]:
        """Points over all columns, in these units."""
        x = x[..., self.kept]
        return ((x if self.shear is None else self.shear.rows(x)) - self.shift) / self.scale

    def standardise(self, params: Params, layout: str) -> Params:
        """A stack of mixtures over all columns, in these units and with factors in ``layout``."""
        logits, means, scales = (np.asarray(a, float) for a in jax.tree.leaves(params))
        diagonal, logits = scales.ndim == 3, replace(params, logits=logits).log_weights
        scales = (scales if diagonal else np.tril(scales))[:, :, self.kept]
        if self.shear is not None:
            scales = scales[..., None] * np.eye(len(self.scale)) if diagonal else scales
            scales, diagonal = self.shear.factors(scales), False
        scales = scales / (self.scale if diagonal else self.scale[:, None])
        means = self.locate(means)
        if layout == "diagonal":
            scales = np.abs(scales) if diagonal else np.linalg.norm(scales, axis=-1)
            return Params(logits, means, np.broadcast_to(scales, means.shape))
        scales = scales[..., None] * np.eye(len(self.scale)) if diagonal else scales
        if layout == "shared" and scales.shape[1] > 1:
            weighted = scales * np.exp(logits / 2)[..., None, None]
            scales = np.concatenate(list(weighted.swapaxes(0, 1)), -1)[:, None]
        if scales.shape[2] != scales.shape[3]:
            scales = triangular(scales)
        scales = scales * np.sign(scales.diagonal(0, 2, 3))[:, :, None]
        count = 1 if layout == "shared" else means.shape[1]
        return Params(
            logits, means, np.broadcast_to(scales, (len(means), count, *scales.shape[2:]))
        )

    def restore(self, params: Params) -> Params:
        """Back to float64 in the data's units. Leading axes are runs."""
        scale, logits = self.scale[..., None, :], np.asarray(params.logits, float)
        means = params.means * scale + self.shift[..., None, :]
        scales = params.scales * (scale if params.scales.ndim == means.ndim else scale[..., None])
        params = Params(replace(params, logits=logits).log_weights, means, scales)
        params = params if self.shear is None else self.shear.undo(params)
        return params if self.flat is None else self.flat.restore(params)


def choose(data: Dataset, sample: Sample, family: Family, flatten: bool) -> Scaling:
    """The scaling for one table. With ``flatten``, directions with no variance are taken out."""
    with np.errstate(all="ignore"):
        seen = survey(sample.x, sample.weights)
    if (extreme := ~seen.in_range).any():
        raise ValueError(
            f"the variance of column {data.table.listed(np.flatnonzero(extreme))} is outside "
            "the range of float64. Rescale it, or look for a mistyped value."
        )
    correlated = family.layout != "diagonal"
    flat, shear = find_flat(data, sample, seen, family) if flatten else (None, None)
    x = sample.x if flat is None else sample.x[:, flat.kept]
    seen = seen if flat is None else survey(x, sample.weights)
    if shear is not None:
        grain = np.minimum(seen.grain, [*map(clock_step, x.T)])
        sheared = survey(shear.rows(x), sample.weights)._replace(grain=grain)
        # Along a chain of thin columns, as in smooth curves, it can make matters worse.
        helps = sheared.unexplained(correlated).min() > THIN**2
        seen, shear = (sheared, shear) if helps else (seen, None)
    if data.values.dtype == np.float32:
        # A pass in float32 would round the shift, and the way back would not.
        mean = seen.mean.astype(np.float32).astype(float)
        seen = seen._replace(mean=mean, z=seen.z + (seen.mean - mean) / seen.std)
    observed = data.observed if flat is None else data.observed[flat.kept]
    scaling = Scaling.of(seen, family, observed, seen.unexplained(correlated))
    offset = scaling.offset + (flat.log_likelihood if flat else 0)
    return replace(scaling, offset=offset, flat=flat, shear=shear)

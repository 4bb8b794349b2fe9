"""Units and starts for many small groups at once, and which of them deserve more starts."""

from typing import Any

import numpy as np
from jaxtyping import Bool

from gmm_jax.core.families import Family
from gmm_jax.core.params import Params
from gmm_jax.data import blocks
from gmm_jax.data.scaling import Scaling
from gmm_jax.data.stack import Numbers, Stack
from gmm_jax.data.survey import survey
from gmm_jax.engine.runtime import pick, stack
from gmm_jax.fitting import starts
from gmm_jax.fitting.search.misfit import misfit, moment_count
from gmm_jax.fitting.whitening import widths_apart

KINDS = ("kmeans++", "rescaled", "sphered", "random-rows")
# In widths. The two halves of a cluster lie under 3.5 apart.
APART = 4
# A `misfit` that one Gaussian component in ten reaches by chance.
SUSPECT = 1.3
# A poor start costs far more than a careful one: it converges slowly, and then needs others.
SEEDING_TRIES = 5


class Starter:
    """Makes starts for ``groups``, from at most ``most`` rows of each.

    It leaves out the groups in which those rows have a direction with no variance. Its methods
    take and return places among the rest.
    """

    def __init__(
        self, rows: Stack, groups: Numbers, most: int, k: int, family: Family, seed: int
    ) -> None:
        x, weights = rows.padded(groups, most)
        with np.errstate(all="ignore"):
            seen = survey(x, weights)
            usable = (np.isfinite(seen.grain) & seen.in_range).all(-1)
            seen.z[~usable] = 0
            free = seen.unexplained(family.layout != "diagonal")
            usable &= (free > 1e-6).all(-1)
        if not usable.all():
            seen, free, weights, groups = pick((seen, free, weights, groups), usable)
        self.groups, self._weights, self._sizes = groups, weights, rows.sizes[groups]
        self._scaling = Scaling.of(seen, family, rows.observed[groups], free)
        self._k, self._layout, self._seed = k, family.layout, seed

    def scaling(self, places: Numbers) -> Scaling:
        s = self._scaling
        return Scaling(*pick((s.shift, s.scale, s.guard, s.floor, s.z[:, :0], s.offset), places))

    def _rows(self, places: Numbers | slice) -> tuple[np.ndarray, np.ndarray]:
        # Columns stay contiguous.
        return self._scaling.z.mT[places].mT, self._weights[places]

    def _make(self, run: int, places: Numbers | slice, rows: Any, units: Any = None) -> Params:
        # All groups draw the same numbers, so that none depends on which others there are.
        stream, floor = starts.streams(self._seed, range(run, run + 1)), self._scaling.floor[places]

        def random(*shape: int) -> np.ndarray:
            return stream(*shape).repeat(len(floor), 0)

        kind, (z, weights) = KINDS[run % len(KINDS)], rows
        shape = self._k, self._layout, floor
        return starts.make(
            kind, z, weights, *shape, random, units=units, rounds=2, tries=SEEDING_TRIES
        )

    def first(self) -> Params:
        """A start for every group."""
        return self._make(0, slice(None), self._rows(slice(None)))

    def further(self, places: Numbers, first: Params, runs: range) -> tuple[Numbers, Params]:
        """The places and starts of these runs, less those that repeat an earlier start."""
        first, rows = pick(first, places), self._rows(places)
        # By the spread within the first start's groups, columns of mere noise count for less.
        units = np.sqrt((first.weights[..., None] * first.variances).sum(1, keepdims=True))
        made, fresh = [first], np.ones((len(runs), len(places)), bool)
        for i, run in enumerate(runs):
            start = self._make(run, places, rows, units)
            if KINDS[run % len(KINDS)] != "random-rows":
                fresh[i] = ~starts.repeats(start, made)
            made.append(start)
        return places[np.nonzero(fresh)[1]], pick(stack(made[1:]), fresh.ravel())

    def cored(self, places: Numbers, first: Params, count: int) -> tuple[Numbers, Params]:
        """``count`` starts each, with the lightest component moved to some row. It takes the
        shape of the component there, and from all to a hundredth of its volume.
        They may stay sound where all usual starts slide on to a few outliers."""
        (z, weights), each = self._rows(places), np.arange(len(places) * count)
        uniform = starts.streams(self._seed, range(1))(count).repeat(len(places), 0)
        centres = starts.draw(z.mT, weights, uniform).reshape(len(each), -1)
        points = pick(first, places := places.repeat(count))
        host = widths_apart(points, centres[:, None])[..., 0].argmin(1)
        moved = each, points.logits.argmin(1)
        points.logits[moved], points.means[moved] = points.logits[each, host], centres
        if points.scales.shape[1] > 1:
            narrowing = np.resize(np.geomspace(1, 100, count), len(each)) ** (1 / z.shape[2])
            points.scales[moved] = (points.scales[each, host].T / narrowing).T
        return places, points

    def trusted(self, places: Numbers, fits: Params) -> Bool[np.ndarray, " places"]:
        """A poor optimum wastes a component: on very few rows, or on half of a cluster. In the
        second case, some component must also make up for it, and does not look Gaussian."""
        dims, fewest = fits.means.shape[2], fits.weights.min(1) * self._sizes[places]
        apart = (widths_apart(fits, fits.means) + APART * np.eye(self._k) >= APART).all((1, 2))
        trusted = apart & (fewest > 2 * dims + 2)
        close = np.flatnonzero(~apart & (fewest > 1.5 * moment_count(dims)))
        each = self._k * dims * self._weights.shape[1]
        for span in blocks.spans(range(len(close)), max(2**17 // each, 1)):
            some = close[span]
            trusted[some] = misfit(pick(fits, some), *self._rows(places[some])).max(1) < SUSPECT
        return trusted

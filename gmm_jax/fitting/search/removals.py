"""What a mixture would lose without each of its components."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from gmm_jax.core.params import Params
from gmm_jax.data.shear import triangular
from gmm_jax.fitting.whitening import ByRow

type Shares = Float[np.ndarray, " rows"]


class Removals(NamedTuple):
    """``loss`` is in nats a row. Where merging loses less than dropping, a component has a
    partner other than −1, and ``merged`` holds their union."""

    loss: Float[np.ndarray, " components"]
    partners: Int[np.ndarray, " components"]
    merged: Params

    @classmethod
    def of(cls, params: Params, scores: ByRow, gamma: ByRow, share: Shares) -> "Removals":
        dropping = _dropping(params, scores.copy(), gamma.copy(), share)
        partners, merged, merging = _merging(params, gamma, share)
        partners[merging > dropping] = -1
        return cls(np.minimum(dropping, merging), partners, merged)

    def candidates(self) -> Int[np.ndarray, " candidates"]:
        """The least missed first. Two that would merge with each other count once."""
        order, other = np.argsort(self.loss, kind="stable"), self.partners
        place = np.argsort(order)
        second = (other >= 0) & _mutual(other) & (place[other] < place)
        return order[~second[order]] if len(order) > 2 else order

    def without(self, params: Params, component: int) -> Params:
        """The smaller mixture, with a factor for each component."""
        scales = np.broadcast_to(params.scales, self.merged.scales.shape)
        heir = self.partners[component]

        def smaller(part: np.ndarray, union: np.ndarray) -> np.ndarray:
            part = np.array(part)
            if heir >= 0:
                part[heir] = union[component]
            return np.delete(part, component, 0)

        return jax.tree.map(smaller, Params(params.log_weights, params.means, scales), self.merged)


def _mutual(partners: Int[np.ndarray, " components"]) -> Bool[np.ndarray, " components"]:
    return partners[partners] == np.arange(len(partners))


def _dropping(params: Params, scores: ByRow, gamma: ByRow, share: Shares) -> np.ndarray:
    """Without a component, its rows fall to the runner-up and the other weights grow."""
    owned = scores.argmax(0), np.arange(len(share))
    top, certainty = scores[owned], np.log(gamma[owned])
    scores[owned], gamma[owned] = -np.inf, 0
    behind = scores.max(0) - top
    rest = np.maximum(np.log(gamma.sum(0) + 1e-300), behind + certainty)
    rest = np.where(rest < -190, behind, rest)
    loss = gamma @ share - np.bincount(owned[0], share * rest, len(scores))
    return loss + np.log1p(-np.minimum(params.weights, 1 - 1e-12))


def _merging(params: Params, gamma: ByRow, share: Shares) -> tuple[np.ndarray, Params, np.ndarray]:
    """For each component: the one that it overlaps most, their union, and the bound's fall."""
    weights, overlap = params.weights + 1e-300, (gamma * share) @ gamma.T
    np.fill_diagonal(overlap, -1)
    other = overlap.argmax(1)
    both = weights + weights[other]
    own, apart = (weights / both)[:, None], params.means - params.means[other]
    scales = np.broadcast_to(params.scales, (len(both), *params.scales.shape[1:]))
    if scales.ndim == 2:
        scales = np.sqrt(own * scales**2 + (1 - own) * (scales[other] ** 2 + own * apart**2))
    else:
        parts = own[..., None] ** 0.5 * scales, (1 - own[..., None]) ** 0.5 * scales[other]
        stacked = np.concatenate([*parts, (np.sqrt(own * (1 - own)) * apart)[..., None]], -1)
        scales = triangular(stacked)
    merged = Params(np.log(both), params.means[other] + own * apart, scales)

    def x_log_x(a: np.ndarray) -> np.ndarray:
        return a * np.log(a + 1e-300)

    apiece = x_log_x(weights) - weights * np.log(params.widths).sum(1) - x_log_x(gamma) @ share
    together = x_log_x(both) - both * np.log(merged.widths).sum(1)
    together -= x_log_x(gamma + gamma[other]) @ share
    fall = apiece + apiece[other] - together
    # A mutual pair must tie exactly, or rounding, and so the order of the rows, would steer moves.
    return other, merged, np.where(_mutual(other), np.minimum(fall, fall[other]), fall)

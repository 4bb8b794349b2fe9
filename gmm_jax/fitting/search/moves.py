"""Moves out of a local optimum: remove a component that is little missed, and split another."""

from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from gmm_jax.core.params import Params
from gmm_jax.data import blocks
from gmm_jax.data.sampling import thinned
from gmm_jax.fitting.problem import Problem
from gmm_jax.fitting.search.misfit import white_misfit
from gmm_jax.fitting.search.removals import Removals
from gmm_jax.fitting.search.splits import CHANCE_GAIN, Splits, find_splits
from gmm_jax.fitting.whitening import White, lengths, responsibilities, whitened

ROWS_A_COMPONENT = 128
# Neighbourhoods to try for a planted component, and the most columns in which they are local.
SEEDS, LOCAL_DIMS = 96, 8
# In nats for each of a component's own rows.
CLEAR_LOSS = 0.15
# Likewise. Cutting a skewed cluster seldom gains so much.
CLEAR_GAIN = 0.35
FIRST_FEW = 4
# The way to split that keeps a component and adds a narrow core.
CORE = -1


class Move(NamedTuple):
    """A ``removed`` number of K adds a component. ``way`` is one of `Splits`, or `CORE`."""

    removed: int
    split: int
    way: int


class Moves:
    """The moves from one mixture, judged on some of the problem's sample."""

    def __init__(self, problem: Problem, params: Params, rng: np.random.Generator) -> None:
        ground, rows = problem.ground, max(2048, len(params.logits) * max(48, 16 * problem.dims))
        z, weights = thinned(ground.scaling.z, ground.sample.weights, rows, far=True)
        self.params, self.rng = params, rng
        self.diagonal, self.shared = (problem.family.layout == a for a in ("diagonal", "shared"))
        self._rows, columns = (z, weights / weights.sum()), np.ascontiguousarray(z.T)

        def squares(some: slice) -> np.ndarray:
            part = jax.tree.map(lambda a: a[some] if len(a) > 1 else a, params)
            return lengths(whitened(part, columns[None]))

        spans = blocks.spans(range(len(params.means)), max(2**20 // z.size, 1))
        found = responsibilities(params, np.concatenate([*map(squares, spans)]))
        self._gamma, self._scores, self._log_density = found

    @property
    def rows(self) -> Float[np.ndarray, " components"]:
        """How many of those that the moves are judged on each component holds."""
        return self._gamma.sum(1)

    @cached_property
    def _drawn(self) -> tuple[Int[np.ndarray, "components drawn"], White]:
        """Rows for each component, in order and by its responsibilities, and how it sees them."""
        z, share = self._rows
        running = np.cumsum(self._gamma * share, 1)
        count = max(ROWS_A_COMPONENT, min(16 * z.shape[1], 2048))
        grid = (np.arange(count) + self.rng.random()) / count
        drawn = np.stack([np.searchsorted(row, grid * row[-1]) for row in running])
        return drawn, whitened(self.params, z[drawn].mT)

    @cached_property
    def splits(self) -> Splits:
        counts = self.params.weights * len(self._rows[0])
        return find_splits(self.params, self._drawn[1], counts, self.rng)

    @cached_property
    def misfit(self) -> float:
        """Of all components together, and about standard normal if they are Gaussian."""
        drawn, white = self._drawn
        # A row that was drawn several times counts as one heavy row.
        repeats = np.stack([np.searchsorted(a, a, "right") - np.searchsorted(a, a) for a in drawn])
        members = repeats * (np.diff(drawn, prepend=-1) > 0)
        return white_misfit(white, lengths(white), members).sum() / len(white) ** 0.5

    @cached_property
    def removals(self) -> Removals:
        return Removals.of(self.params, self._scores, self._gamma, self._rows[1])

    def halves(self, component: int, way: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Log-weights, means and factors."""
        params, splits = self.params, self.splits
        scale = np.asarray(params.scales[component % len(params.scales)])
        log_weight, mean = params.log_weights[component], params.means[component]
        if way == CORE:
            step = self.rng.normal(size=len(mean))
            core = mean + (scale * step if self.diagonal else scale @ step)
            return (
                log_weight + np.log([0.9, 0.1]),
                np.stack([mean, core]),
                np.stack([scale, scale / 3]),
            )
        u, variances = splits.directions[component, way], splits.variances[component, way]
        axis = scale * u if self.diagonal else scale @ u
        shrink = np.clip(variances, 1e-6, 4) - 1
        if self.diagonal:
            scales = np.sqrt(scale**2 + shrink[:, None] * axis**2)
        else:
            scales = scale @ np.linalg.cholesky(
                np.eye(len(u)) + shrink[:, None, None] * np.outer(u, u)
            )
        means = mean + splits.centres[component, way][:, None] * axis
        return log_weight + np.log(splits.shares[component, way]), means, scales

    def apply(self, moves: list[Move]) -> Params:
        params, shared = self.params, self.shared
        at = np.arange(max(len(params.logits), *(move.removed + 1 for move in moves)))
        logits, means = (
            params.log_weights.take(at, mode="clip"),
            params.means.take(at, 0, mode="clip"),
        )
        scales = np.array(params.scales) if shared else params.scales.take(at, 0, mode="clip")
        touched = {component for move in moves for component in move[:2]}
        for removed, split, way in moves:
            if (
                removed < len(params.logits)
                and (heir := self.removals.partners[removed]) >= 0
                and heir not in touched
            ):
                logits[heir], means[heir] = (
                    self.removals.merged.logits[removed],
                    self.removals.merged.means[removed],
                )
                if not shared:
                    scales[heir] = self.removals.merged.scales[removed]
            pair = [split, removed]
            logits[pair], means[pair], halves = self.halves(split, way)
            if not shared:
                scales[pair] = halves
        return Params(logits[None], means[None], scales[None])

    @property
    def hopeless(self) -> bool:
        """Whether every component is plainly needed, and none looks like two."""
        unpromising = self.removals.loss.min() > 4 * self.splits.gain.max()
        return bool(self._all_needed and unpromising and not self.too_few)

    @property
    def too_few(self) -> bool:
        """Whether every component is plainly needed, and yet one is plainly two."""
        return bool(self._all_needed and self.twofold(CLEAR_GAIN).any())

    @property
    def _all_needed(self) -> np.bool_:
        return (self.removals.loss > CLEAR_LOSS * self.params.weights).all()

    def twofold(self, gain: float = CHANCE_GAIN / 2) -> Bool[np.ndarray, " components"]:
        """Which components would gain so much from a split, for each of their own rows."""
        return self.splits.gain.max(1) > gain * self.params.weights

    def grow(self) -> Params:
        """One more component, from the most promising split."""
        split, way = np.unravel_index(self.splits.gain.argmax(), self.splits.gain.shape)
        return self.apply([Move(len(self.params.logits), int(split), int(way))])

    def plant(self, removed: int) -> Params:
        """Move a component to the neighbourhood that the mixture explains worst. That finds a
        small group within a large one, which no cut through the large one would."""
        z, share = self._rows
        dims = z.shape[1]
        size, seeds = min(2 * dims + 6, len(z) - 1), z[self.rng.integers(len(z), size=SEEDS)]
        distances = (z**2).sum(1) - 2 * seeds @ z.T
        near = z[np.argpartition(distances, size, 1)[:, :size]]
        means = near.mean(1)
        d = near - means[:, None]
        spread = 2 * d.mT @ d / size
        spread += (1e-4 * spread.diagonal(0, 1, 2)[..., None] + 1e-12) * np.eye(dims)
        scales = np.linalg.cholesky(spread * np.eye(dims) if self.diagonal else spread)
        # Scores are a quadratic form in [z, 1], so one product gives them for every seed.
        white = np.linalg.inv(scales)
        white = np.concatenate([white, -white @ means[..., None]], -1)
        i, j = np.triu_indices(dims + 1)
        rows = np.vstack([z.T, np.ones(len(z))])
        scores = (white.mT @ white)[:, i, j] / ((i == j) + 1) @ -(rows[i] * rows[j])
        scores -= self._log_density
        weight = size / len(z) / 2
        scores += np.log(weight) - np.log(scales.diagonal(0, 1, 2)).sum(1, keepdims=True)
        odds = np.exp(np.clip(scores, -50, 50, out=scores).astype(np.float32))
        best = (np.log1p(odds, out=odds) @ share.astype(np.float32)).argmax()

        planted = self.apply([Move(removed, removed, CORE)])
        planted.logits[0, removed], planted.means[0, removed] = np.log(weight), means[best]
        planted.scales[0, removed] = scales[best].diagonal() if self.diagonal else scales[best]
        return planted

    def propose(self, count: int, tried: int, doomed: np.ndarray | None = None) -> list[Params]:
        """``count`` moves, the most promising first, leaving out the ``tried`` before them."""
        loss, dims = self.removals.loss.copy(), self.params.means.shape[1]
        if doomed is not None:
            loss[doomed] = -np.inf
        cheap = self.removals._replace(loss=loss).candidates()
        plans = [[move] for move in self._ranked(loss, cheap)]
        if doomed is None and (several := self._together(cheap)):
            plans.insert(0, several)
        chosen = []
        for turn in range(tried, tried + count):
            # After the first few, every other move is left to chance.
            rank = min(turn, (turn + FIRST_FEW) // 2)
            by_chance = (turn > FIRST_FEW and turn % 2) or rank >= len(plans)
            chosen.append([self._at_random(cheap)] if by_chance else plans[rank])
        if tried and not self.shared and dims <= LOCAL_DIMS:
            return [*map(self.apply, chosen[:-1]), self.plant(cheap[0])]
        return [self.apply(plan) for plan in chosen]

    @cached_property
    def _best_splits(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each component's best gain and its way, and the components from most gain to least."""
        gain = self.splits.gain.max(1)
        return gain, self.splits.gain.argmax(1), np.argsort(-gain)

    def _ranked(self, loss: np.ndarray, cheap: np.ndarray) -> list[Move]:
        """The estimates are rough, so this takes turns at trusting their sizes and their order."""
        gain, ways, rich = self._best_splits
        ranks = sorted(np.ndindex(len(cheap[:12]), len(rich[:12])), key=sum)
        by_rank = [Move(cheap[i], int(rich[j]), int(ways[rich[j]])) for i, j in ranks]
        by_size = sorted(by_rank, key=lambda move: loss[move.removed] - gain[move.split])
        moves = dict.fromkeys(move for two in zip(by_size, by_rank, strict=True) for move in two)
        return [move for move in moves if move.removed != move.split]

    def _together(self, cheap: np.ndarray) -> list[Move]:
        """Where several splits stand out, several are probably needed: make them at once."""
        _, ways, rich = self._best_splits
        clear = rich[self.twofold()[rich]][: len(rich) // 4]
        spare: list[int] = []
        for c in cheap if len(clear) > 1 else ():
            if c not in clear and self.removals.partners[c] not in spare:
                spare.append(c)
        return [Move(out, split, ways[split]) for out, split in zip(spare, clear, strict=False)]

    def _at_random(self, cheap: np.ndarray) -> Move:
        rng, (k, ways) = self.rng, self.splits.gain.shape
        out = cheap[min(rng.geometric(0.4), len(cheap)) - 1]
        odds = (self.params.weights + 1e-12) * (np.arange(k) != out)
        split = rng.choice(k, p=odds / odds.sum())
        return Move(out, split, CORE if rng.random() < 0.3 else int(rng.integers(ways)))

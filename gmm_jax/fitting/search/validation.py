"""Cross-validate a grid of models."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float

from gmm_jax.core import density
from gmm_jax.core.planning import Shape
from gmm_jax.data.checks import Dataset, part_of
from gmm_jax.data.output import plural
from gmm_jax.data.sampling import Sample
from gmm_jax.data.tables import Table
from gmm_jax.engine.runtime import pick
from gmm_jax.engine.tasks import with_spare_slots
from gmm_jax.fitting.result import Fit
from gmm_jax.fitting.scoring import score

type Refit = Callable[[Dataset], list[Fit]]
FOLDS = 5


class Folds:
    """The sample, dealt into folds copy by copy. ``scored`` weighs the rows that are held out."""

    def __init__(
        self, sample: Sample, table: Table, scored: Float[np.ndarray, " rows"], k: int, seed: int
    ) -> None:
        if len(sample.x) < (needed := max(2 * FOLDS, math.ceil(k * FOLDS / (FOLDS - 1)))):
            raise ValueError(f"cross-validation needs at least {needed} distinct rows")
        rng, copies = np.random.default_rng(seed), np.minimum(sample.copies, 2**53).astype(int)
        first = rng.permutation(len(copies)) % FOLDS == np.arange(FOLDS)[:, None]
        self._shares = (first + rng.multinomial(copies - 1, np.full(FOLDS, 1 / FOLDS)).T) / copies
        self._table, self._weights, self._scored = table, sample.weights, scored
        self._seen = self._parts(np.ones(len(copies), bool))

    def _parts(self, used: Bool[np.ndarray, " rows"]) -> list[Dataset]:
        """What each fold's models are fitted to."""
        left = (1 - self._shares) * self._weights * used
        try:
            return [part_of(self._table, weights > 0, weights[weights > 0]) for weights in left]
        except ValueError as error:
            raise ValueError(
                f"in one fold of cross-validation, {str(error).rstrip('.')}. Leave the column out, "
                "or use another criterion."
            ) from None

    def _held_out(
        self, fits: list[Fit], refit: Refit, parts: list[Dataset]
    ) -> Float[np.ndarray, "models rows"]:
        """Each row's log-density, as a mean over its copies. −∞ if a fold lacks the model."""
        scores, slots = np.zeros((len(fits), len(self._scored))), max(fit.k for fit in fits)
        for share, part in zip(self._shares, parts, strict=True):
            found = {(fit.family, fit.k): fit for fit in refit(part)}
            if any(fit.status == "interrupted" for fit in found.values()):
                raise KeyboardInterrupt
            unseen = replace(self._table, values=self._table.values[out := share > 0])
            for row, model in zip(scores, fits, strict=True):
                fit = found.get((model.family, model.k))
                row[out] += share[out] * (row_scores(fit, unseen, slots)[:, 0] if fit else -np.inf)
        return scores

    def judge(self, fits: list[Fit], refit: Refit) -> tuple[list[float], list[str]]:
        """−2 × each model's held-out log-likelihood, and a note if rows were left out."""
        scores, notes = self._held_out(fits, refit, self._seen), []
        if (wild := _unforeseen(np.fmax.reduce(scores), len(self._table.columns))).any():
            scores = self._held_out(fits, refit, self._parts(~wild))
            count = plural(wild.sum(), "outlier")
            notes.append(f"Cross-validation left out {count} that no model foresaw.")
        return (-2 * scores[:, ~wild] @ self._scored[~wild]).tolist(), notes


def _unforeseen(best: Float[np.ndarray, " rows"], dims: int) -> Bool[np.ndarray, " rows"]:
    """The few rows whose ``best`` log-density is far below any that chance gives. One of them
    would outweigh all the rest, and choose whichever model happens to be widest towards it."""
    low = np.sort(best)[max(3, len(best) // 100)]
    return best < low - (10 + np.log(len(best))) * max(1, dims / 8) ** 0.5


def row_scores(fit: Fit, table: Table, slots: int) -> np.ndarray:
    """`density.certainty`, with the components padded so that one program serves every K."""
    if not np.isfinite(fit.log_likelihood):
        return np.full((len(table.values), 2), np.nan)
    layout = "diagonal" if fit.params.scales.ndim == 2 else "full"
    params = with_spare_slots(pick(fit.params, None), Shape(slots, len(fit.columns), layout))
    return score(density.certainty, pick(params, 0), table)
